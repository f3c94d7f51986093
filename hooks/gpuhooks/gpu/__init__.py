"""What the driver says: NVML, MPS control and the simulator."""
