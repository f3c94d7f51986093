"""Who is on the node's GPUs now."""
