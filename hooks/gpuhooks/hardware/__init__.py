"""GPUs behind one protocol. Only this package knows a vendor."""
