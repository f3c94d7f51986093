"""How long each of the simulated driver's getters takes."""

from __future__ import annotations

# Microseconds on an idle H100, by a part of the function's name. The first that fits counts.
_GETTERS_US = {
    "TotalEnergyConsumption": 3444, "ProcessUtilization": 2670, "MaxClockInfo": 1740,
    "ApplicationsClock": 1220, "FanSpeed": 511, "MaxMigDeviceCount": 469, "MigMode": 390,
    "PowerManagementLimitConstraints": 7, "PowerManagementLimit": 362, "SampleGet": 300,
    "MPSComputeRunningProcesses": 141, "ComputeRunningProcesses": 164,
    "GraphicsRunningProcesses": 136, "SupportedMemoryClocks": 110, "Reasons": 78,
    "PersistenceMode": 76, "JpgUtilization": 75, "OfaUtilization": 67, "DecoderUtilization": 54,
    "GetName": 52, "PowerUsage": 39, "ComputeMode": 25, "SupportedGraphicsClocks": 19,
    "EncoderUtilization": 17, "MemoryInfo": 14, "FieldValues": 13,
}  # fmt: skip
_OTHERS_US = 7


def is_setter(function: str) -> bool:
    return function.startswith(("nvmlDeviceSet", "nvmlDeviceReset"))


def recorded_s(function: str) -> float:
    """What a function that is neither an init nor a setter takes."""
    return next((us for part, us in _GETTERS_US.items() if part in function), _OTHERS_US) / 1e6
