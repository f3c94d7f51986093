"""The node's sampler."""
