"""NVIDIA's GPUs, through NVML, libcuda and the MPS daemon."""
