"""The processes on one GPU at this moment."""

from __future__ import annotations

import time
from typing import Any

from gpuhooks.hardware.nvidia.nvml import (
    FUNCTION_NOT_FOUND,
    MIB,
    NOT_FOUND,
    Device,
    DriverError,
    optional,
)

# The driver samples one process every 200 ms, so a short window often misses one.
_UTIL_WINDOW_S = 3


def memory_mib(
    device: Device, kinds: tuple[str, ...] = ("Compute", "Graphics", "MPSCompute")
) -> dict[int, int | None]:
    """By PID. An MPS client is in two lists, and counts once."""
    found: dict[int, int | None] = {}
    for kind in kinds:
        for process in optional(lambda kind=kind: _running(device, kind)) or ():  # type: ignore[misc]
            used = process.usedGpuMemory
            found.setdefault(process.pid, None if used is None else used // MIB)
    return found


def _running(device: Device, kind: str) -> Any:
    try:
        return device.call(f"Get{kind}RunningProcesses_v3")
    except DriverError as error:
        if error.code != FUNCTION_NOT_FOUND:
            raise
    return device.call(f"Get{kind}RunningProcesses_v2")


def use(device: Device) -> dict[int, tuple[int | None, int | None]]:
    """By PID, the MiB held and the estimated utilisation of the last few seconds."""
    memory = memory_mib(device)
    if sliced := (device.get("MigMode") or [0])[0]:  # only root gets the list of the whole GPU
        for slot in range(device.get("MaxMigDeviceCount") or 0):
            if handle := device.get("MigDeviceHandleByIndex", slot):
                memory.update(memory_mib(Device(handle)))
    busy = _utilization(device) if memory and not sliced else None
    if busy is None:
        return {pid: (mib, None) for pid, mib in memory.items()}
    clients = memory_mib(device, ("MPSCompute",))  # their work is all put down to the server
    return {pid: (mib, None if pid in clients else busy.get(pid, 0)) for pid, mib in memory.items()}


def _utilization(device: Device) -> dict[int, int] | None:
    try:
        samples = device.call("GetProcessUtilization", int((time.time() - _UTIL_WINDOW_S) * 1e6))
    except DriverError as error:
        return {} if error.code == NOT_FOUND else None  # the first: every process was idle
    return {sample.pid: sample.smUtil for sample in samples if sample.smUtil <= 100}
