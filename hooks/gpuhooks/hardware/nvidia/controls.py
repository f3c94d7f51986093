"""NVML's controls, and which of them carry out each setting."""

from __future__ import annotations

import contextlib
import functools

from gpuhooks.hardware.backend import Control, ControlValue, SettingValue, Writer
from gpuhooks.hardware.device import ClockRange
from gpuhooks.hardware.errors import NotSupported
from gpuhooks.hardware.nvidia.nvml import GRAPHICS_CLOCK, MEMORY_CLOCK, Handle, optional

COMPUTE_MODES = {"default": 0, "exclusive": 3}
_PERSISTENCE, _POWER_LIMIT, _COMPUTE_MODE = "persistence_mode", "power_limit", "compute_mode"
_GPU_LOCK, _MEMORY_LOCK = "gpu_locked_clocks", "memory_locked_clocks"
_APPLICATION_CLOCKS = "application_clocks"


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
            read=lambda: [gpu.call("GetPowerManagementLimit") / 1000],
            default=lambda: [gpu.call("GetPowerManagementDefaultLimit") / 1000],
        ),
        _COMPUTE_MODE: Control(
            ("compute_mode",),
            write=lambda value: gpu.call("SetComputeMode", int(value[0])),
            read=lambda: [gpu.call("GetComputeMode")],
            default=lambda: [COMPUTE_MODES["default"]],
        ),
        _PERSISTENCE: Control(
            ("persistence",),
            write=lambda value: gpu.call("SetPersistenceMode", int(value[0])),
            read=lambda: [gpu.call("GetPersistenceMode")],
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
    mem_mhz, sm_mhz = map(int, pair or _application_clocks(gpu))
    if setting == "clock":
        sm_mhz = mhz
    else:
        mem_mhz = mhz
        sm_mhz = min(sm_clocks(gpu, mem_mhz) or [sm_mhz], key=lambda near: abs(near - sm_mhz))
    writer.put(_APPLICATION_CLOCKS, [mem_mhz, sm_mhz])
    return ClockRange(mhz, mhz), _APPLICATION_CLOCKS


def sm_clocks(gpu: Handle, mem_mhz: int) -> list[int]:
    return sorted(set(gpu.get("SupportedGraphicsClocks", mem_mhz) or []))


def _lock(gpu: Handle, what: str, value: ControlValue) -> None:
    """NVML has no call that reads a lock back."""
    if value:
        gpu.call("Set" + what, *map(int, value))
    else:
        gpu.call("Reset" + what)


def _application_clocks(gpu: Handle, *, default: bool = False) -> ControlValue:
    """Memory first, as the setter takes them."""
    name = "GetDefaultApplicationsClock" if default else "GetApplicationsClock"
    return [gpu.call(name, MEMORY_CLOCK), gpu.call(name, GRAPHICS_CLOCK)]


def _set_application_clocks(gpu: Handle, value: ControlValue) -> None:
    # Setting the default pair would leave auto boost off, where a reset turns it back on.
    if value == optional(lambda: _application_clocks(gpu, default=True)):
        gpu.call("ResetApplicationsClocks")
    else:
        gpu.call("SetApplicationsClocks", *map(int, value))
