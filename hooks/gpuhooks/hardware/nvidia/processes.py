"""The processes on one GPU at this moment."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gpuhooks.hardware.errors import NotFound, Rejected
from gpuhooks.hardware.nvidia.nvml import Handle, mib, number, optional

if TYPE_CHECKING:
    from gpuhooks.hardware.backend import ProcessUse
    from gpuhooks.hardware.readings import Memory

KINDS = ("Compute", "Graphics", "MPSCompute")
# The driver samples one process every 200 ms, so a short window often misses one.
_UTIL_WINDOW_S = 3
_LAST_PID = 2**22  # Linux has no higher one


def listed(get: Callable[[str], Any], kind: str, total_mib: int | None) -> Memory | None:
    """`get` is that of a handle. None if the list is not to be had, or is all garbage."""
    rows = get(f"{kind}RunningProcesses_v3")
    if rows is None and (rows := get(f"{kind}RunningProcesses_v2")) is None:
        return None
    found = {r.pid: mib(r.usedGpuMemory, total_mib) for r in rows if number(r.pid, 1, _LAST_PID)}
    return None if rows and not found else found


def merged(compute: Memory | None, *others: Memory | None) -> Memory | None:
    """An MPS client is in two. With no compute list, empty others don't show an empty GPU."""
    found = {pid: used for each in (*others, compute) for pid, used in (each or {}).items()}
    return found or compute


def on(gpu: Handle, kinds: Sequence[str] = KINDS) -> Memory | None:
    total_mib = gpu.memory_total_mib()
    return merged(*(listed(gpu.get, kind, total_mib) for kind in kinds))


def use(gpu: Handle) -> ProcessUse:
    is_sliced, slices = optional(gpu.mig) or (None, [])
    parts = [on(part) for part in (gpu, *slices)]  # only root gets the list of the whole GPU
    if all(part is None for part in parts):
        # No list would pass for an empty GPU, so raise why, unless this GPU never has one.
        with contextlib.suppress(Rejected):
            gpu.call("GetComputeRunningProcesses_v3")
    memory = {pid: used for part in parts for pid, used in (part or {}).items()}
    busy = _utilization(gpu) if memory and not is_sliced else None
    if busy is None:
        return {pid: (used, None) for pid, used in memory.items()}
    clients = on(gpu, ("MPSCompute",)) or {}  # their work is put down to the server
    return {
        pid: (used, None if pid in clients else busy.get(pid, 0)) for pid, used in memory.items()
    }


def samples_since(gpu: Handle, since_us: int) -> list[Any]:
    try:
        return [sample for sample in gpu.call("GetProcessUtilization", since_us) if sample.pid]
    except NotFound:
        return []


def utilization(samples: Sequence[Any], gpu_was_idle: bool) -> dict[int, int] | None:
    """An idle process has no sample, so one that is lost would make a busy process look idle.

    Some drivers never have any, and only the GPU's own idleness tells that from rest.
    """
    if not all(sample.pid <= _LAST_PID and sample.smUtil <= 100 for sample in samples):
        return None
    return {s.pid: s.smUtil for s in samples} if samples or gpu_was_idle else None


def _utilization(gpu: Handle) -> dict[int, int] | None:
    samples = optional(lambda: samples_since(gpu, int((time.time() - _UTIL_WINDOW_S) * 1e6)))
    rates = gpu.get("UtilizationRates")
    return None if samples is None else utilization(samples, bool(rates) and rates.gpu == 0)
