"""The processes on one GPU at this moment."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpuhooks.hardware.errors import DriverError, NotFound
from gpuhooks.hardware.nvidia.nvml import Handle, mib

if TYPE_CHECKING:
    from gpuhooks.hardware.backend import ProcessUse
    from gpuhooks.hardware.readings import Memory

KINDS = ("Compute", "Graphics", "MPSCompute")
# The driver samples one process every 200 ms, so a short window often misses one.
_UTIL_WINDOW_S = 3


def memory_mib(get: Callable[[str], Any], kinds: tuple[str, ...] = KINDS) -> Memory | None:
    """`get` is that of a handle. None if no list is to be had. An MPS client is in two."""
    found: Memory | None = None
    for kind in kinds:
        listed = get(f"{kind}RunningProcesses_v3")
        if listed is None and (listed := get(f"{kind}RunningProcesses_v2")) is None:
            continue
        found = found or {}
        for process in listed:
            found.setdefault(process.pid, mib(process.usedGpuMemory))
    return found


def use(gpu: Handle) -> ProcessUse:
    memory = memory_mib(gpu.get) or {}
    slices = gpu.mig_handles()
    for part in slices or ():  # only root gets the list of the whole GPU
        memory.update(memory_mib(part.get) or {})
    busy = _utilization(gpu) if memory and slices is None else None
    if busy is None:
        return {pid: (used, None) for pid, used in memory.items()}
    clients = memory_mib(gpu.get, ("MPSCompute",)) or {}  # their work is put down to the server
    return {
        pid: (used, None if pid in clients else busy.get(pid, 0)) for pid, used in memory.items()
    }


def _utilization(gpu: Handle) -> dict[int, int] | None:
    try:
        samples = gpu.call("GetProcessUtilization", int((time.time() - _UTIL_WINDOW_S) * 1e6))
    except NotFound:  # every process was idle
        return {}
    except DriverError:
        return None
    return {sample.pid: sample.smUtil for sample in samples if sample.smUtil <= 100}
