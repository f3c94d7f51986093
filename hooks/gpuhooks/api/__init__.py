"""The Python API. It runs inside the user's program, perhaps of another release than the node's."""
