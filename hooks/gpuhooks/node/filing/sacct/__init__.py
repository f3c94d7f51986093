"""Puts each finished job's summary into its AdminComment."""
