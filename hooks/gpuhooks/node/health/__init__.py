"""Which GPUs are sick, and keeping jobs off them."""
