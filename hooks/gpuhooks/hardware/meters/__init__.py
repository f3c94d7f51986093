"""Meters of what a node draws besides its GPUs."""
