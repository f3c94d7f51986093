"""NVML's controls, and which of them carry out each setting."""

from __future__ import annotations

import contextlib
import functools

from gpuhooks.hardware.backend import Control, ControlValue, SettingValue, Writer
from gpuhooks.hardware.device import MAX_MEM_MHZ, MAX_POWER_W, MAX_SM_MHZ, ClockRange
from gpuhooks.hardware.errors import NotSupported
from gpuhooks.hardware.nvidia.nvml import GRAPHICS_CLOCK, MEMORY_CLOCK, Handle, number, optional
from gpuhooks.system.deadline import Deadline

COMPUTE_MODES = {"default": 0, "exclusive": 3}
_PERSISTENCE, _POWER_LIMIT, _COMPUTE_MODE = "persistence_mode", "power_limit", "compute_mode"
_GPU_LOCK, _MEMORY_LOCK = "gpu_locked_clocks", "memory_locked_clocks"
_APPLICATION_CLOCKS = "application_clocks"
_SETTLE_S = 1  # a change of clock takes up to half of that


def of(gpu: Handle) -> dict[str, Control]:
    """Persistence mode is undone last: without it the driver may unload under the others."""
    return {
        _GPU_LOCK: Control(("clock",), functools.partial(_lock, gpu, "GpuLockedClocks")),
        _MEMORY_LOCK: Control(("mem_clock",), functools.partial(_lock, gpu, "MemoryLockedClocks")),
        _APPLICATION_CLOCKS: Control(
            ("clock", "mem_clock"),
            write=functools.partial(_set_application_clocks, gpu),
            read=lambda: _application_clocks(gpu),
            default=lambda: _application_clocks(gpu, default=True),
        ),
        _POWER_LIMIT: Control(
            ("power",),
            write=lambda value: gpu.call("SetPowerManagementLimit", round(value[0] * 1000)),
            read=lambda: [power_limit_w(gpu)],
            default=lambda: [power_limit_w(gpu, "PowerManagementDefaultLimit")],
        ),
        _COMPUTE_MODE: Control(
            ("compute_mode",),
            write=lambda value: gpu.call("SetComputeMode", int(value[0])),
            read=lambda: [gpu.need("ComputeMode", 0, 3)],
            default=lambda: [COMPUTE_MODES["default"]],
        ),
        _PERSISTENCE: Control(
            ("persistence",),
            write=lambda value: gpu.call("SetPersistenceMode", int(value[0])),
            read=lambda: [gpu.need("PersistenceMode", 0, 1)],
            default=None,
            unreadable_after=[0],  # turning it off can void the handle
        ),
    }


def apply(
    gpu: Handle, setting: str, value: SettingValue, writer: Writer
) -> tuple[SettingValue, str]:
    # Without persistence mode, a setting would vanish with NVML's last client.
    if writer.in_use(_PERSISTENCE) is None:
        with contextlib.suppress(NotSupported):
            writer.put(_PERSISTENCE, [1])
    if isinstance(value, ClockRange):
        lock = _GPU_LOCK if setting == "clock" else _MEMORY_LOCK
        try:
            writer.put(lock, [value.min_mhz, value.max_mhz])
        except NotSupported:
            return _apply_application_clock(gpu, setting, value.max_mhz, writer)
        return value, lock
    if isinstance(value, str):
        writer.put(_COMPUTE_MODE, [COMPUTE_MODES[value]])
        return value, _COMPUTE_MODE
    writer.put(_POWER_LIMIT, [round(value, 3)])
    return value, _POWER_LIMIT


def _apply_application_clock(
    gpu: Handle, setting: str, mhz: int, writer: Writer
) -> tuple[ClockRange, str]:
    """Application clocks come as a pair, and take no range."""
    pair = writer.in_use(_APPLICATION_CLOCKS) or writer.before(_APPLICATION_CLOCKS)
    pair = pair or _application_clocks(gpu)
    mem_mhz, sm_mhz = map(int, pair)
    if setting == "clock":
        sm_mhz = mhz
    else:
        mem_mhz = mhz
        sm_mhz = min(sm_clocks(gpu, mem_mhz) or [sm_mhz], key=lambda near: abs(near - sm_mhz))
    writer.put(_APPLICATION_CLOCKS, [mem_mhz, sm_mhz])
    if setting == "mem_clock" and not Deadline(_SETTLE_S).poll(lambda: _obeys(gpu, mhz), 0.05):
        writer.put(_APPLICATION_CLOCKS, pair)
        raise NotSupported(
            f"the driver accepts a memory clock of {mhz} MHz, but the GPU ignores it"
        )
    return ClockRange(mhz, mhz), _APPLICATION_CLOCKS


def _obeys(gpu: Handle, mem_mhz: int) -> bool:
    """An idle GPU may go below its application clock, but not above."""
    return (number(gpu.get("ClockInfo", MEMORY_CLOCK), 0, MAX_MEM_MHZ) or 0) <= mem_mhz * 1.02


def power_limit_w(gpu: Handle, getter: str = "PowerManagementLimit") -> float:
    """A limit that the setter would not take could never be put back."""
    low, high = gpu.power_range_w() or (0, 0)
    low, high = (low, high) if low < high else (1, MAX_POWER_W)
    return gpu.need(getter, round(low * 1000), round(high * 1000)) / 1000


def mem_clocks(gpu: Handle) -> list[int]:
    return sorted({mhz for mhz in gpu.get("SupportedMemoryClocks") or () if 0 < mhz <= MAX_MEM_MHZ})


def sm_clocks(gpu: Handle, mem_mhz: int) -> list[int]:
    listed = gpu.get("SupportedGraphicsClocks", mem_mhz) or ()
    return sorted({mhz for mhz in listed if 0 < mhz <= MAX_SM_MHZ})


def _lock(gpu: Handle, what: str, value: ControlValue) -> None:
    """NVML has no call that reads a lock back."""
    if value:
        gpu.call("Set" + what, *map(int, value))
    else:
        gpu.call("Reset" + what)


def _application_clocks(gpu: Handle, *, default: bool = False) -> ControlValue:
    """Memory first, as the setter takes them."""
    name = "DefaultApplicationsClock" if default else "ApplicationsClock"
    return [
        gpu.need(name, 1, MAX_MEM_MHZ, MEMORY_CLOCK),
        gpu.need(name, 1, MAX_SM_MHZ, GRAPHICS_CLOCK),
    ]


def _set_application_clocks(gpu: Handle, value: ControlValue) -> None:
    # Setting the default pair would leave auto boost off, where a reset turns it back on.
    if value == optional(lambda: _application_clocks(gpu, default=True)):
        gpu.call("ResetApplicationsClocks")
    else:
        gpu.call("SetApplicationsClocks", *map(int, value))
