"""GPU memory that `gpuhooks hold` keeps for a user."""
