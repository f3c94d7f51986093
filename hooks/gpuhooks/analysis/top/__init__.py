"""Running jobs, as `gpuhooks top` shows them."""
