"""Simulated GPUs, beneath the unmodified pynvml."""
