"""`gpu-clock=auto`: from readings to a clock. Nothing in this folder does any I/O."""
