"""NVML's controls, each with a way to read it, write it and find its default."""

from __future__ import annotations

from collections.abc import Callable

from gpuhooks.hardware.device import ClockRange
from gpuhooks.hardware.nvidia.nvml import Device
from gpuhooks.system.data import dataclass

Value = list[float]
COMPUTE_MODES = {"default": 0, "exclusive": 3}
PERSISTENCE, POWER_LIMIT, COMPUTE_MODE = "persistence_mode", "power_limit", "compute_mode"
GPU_LOCK, MEMORY_LOCK = "gpu_locked_clocks", "memory_locked_clocks"
APPLICATION_CLOCKS = "application_clocks"


@dataclass(frozen=True)
class Control:
    serves: tuple[str, ...]  # the fields of Settings that it can carry out
    write: Callable[[Device, Value], None]
    read: Callable[[Device], Value] | None = None
    default: Callable[[Device], Value] = lambda device: []


def _lock(setting: str) -> Control:
    """The empty value unlocks."""

    def write(device: Device, value: Value) -> None:
        clocks = ClockRange(*map(int, value)) if value else None
        device.lock_clocks(memory=setting == "mem_clock", clocks=clocks)

    return Control((setting,), write)


# In the order of undoing: without persistence the driver may unload under the others.
CONTROLS = {
    GPU_LOCK: _lock("clock"),
    MEMORY_LOCK: _lock("mem_clock"),
    APPLICATION_CLOCKS: Control(
        ("clock", "mem_clock"),
        write=lambda device, value: device.set_application_clocks(*map(int, value)),
        read=lambda device: [*device.application_clocks()],
        default=lambda device: [*device.application_clocks(default=True)],
    ),
    POWER_LIMIT: Control(
        ("power",),
        write=lambda device, value: device.set_power_limit(value[0]),
        read=lambda device: [device.power_limit_w()],
        default=lambda device: [device.call("GetPowerManagementDefaultLimit") / 1000],
    ),
    COMPUTE_MODE: Control(
        ("compute_mode",),
        write=lambda device, value: device.call("SetComputeMode", int(value[0])),
        read=lambda device: [device.call("GetComputeMode")],
        default=lambda device: [COMPUTE_MODES["default"]],
    ),
    PERSISTENCE: Control(
        ("persistence",),
        write=lambda device, value: device.call("SetPersistenceMode", int(value[0])),
        read=lambda device: [device.call("GetPersistenceMode")],
        default=lambda device: [device.call("GetPersistenceMode")],  # the site's, unknown to us
    ),
}
