"""Where `gpuhooks top` gets its figures, and its live screen."""
