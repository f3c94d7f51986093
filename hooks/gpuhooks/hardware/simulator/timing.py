"""Where the simulated driver makes its clients wait: getters, its one lock, and a cold attach."""

from __future__ import annotations

import fcntl
import time

from gpuhooks.hardware.simulator.node import Node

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
    "RemappedRows": 73, "PcieReplayCounter": 374,
    # These were not recorded. They are priced like the others that ask the GPU's firmware.
    "NvLinkState": 75, "GpuFabricInfo": 75, "PcieLink": 75, "SramEcc": 75, "epair": 75,
}  # fmt: skip
_OTHERS_US = 7


def is_setter(function: str) -> bool:
    return function.startswith(("nvmlDeviceSet", "nvmlDeviceReset"))


def recorded_s(function: str) -> float:
    """What a function that is neither an init nor a setter takes."""
    return next((us for part, us in _GETTERS_US.items() if part in function), _OTHERS_US) / 1e6


def spend(node: Node, seconds: float) -> None:
    """Take this long over an init, an attach or a setter."""
    if not seconds:
        return
    if not node.timing().serial:
        time.sleep(seconds)
        return
    with open(node.open("driver.lock")) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        time.sleep(seconds)
        fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile shares the lock


def open_gpu(node: Node, index: int) -> int:
    """With no client and no persistence mode it was unloaded, and has to start afresh."""
    fd = node.open(f"nvidia{node.minors[index]}")
    if not node.state(index).persistence and _is_alone(fd) and not _is_kept_up(node, index):
        spend(node, node.timing().attach_s)
        if node.privileged:
            node.unload(index)
            node.log("attaches", index)
            node.publish(index, is_known=True)
    fcntl.flock(fd, fcntl.LOCK_SH)
    return fd


def _is_kept_up(node: Node, index: int) -> bool:
    # One look at a time, or two that meet would each take the other for a monitor.
    with open(node.open("node.json")) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        with open(node.open("clients")) as monitors:
            return bool(node.running(index)) or not _is_alone(monitors.fileno())


def _is_alone(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
