"""The way in to the vendors' folders and the simulator, none of which is loaded until needed."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuhooks.hardware.backend import Backend, Reserver
    from gpuhooks.hardware.device import Simulation


def open_backend(simulation: Simulation | None) -> Backend:
    if vendor_of(simulation) == "amd":
        from gpuhooks.hardware.amd.backend import AmdBackend
        from gpuhooks.hardware.amd.sysfs import Sysfs

        if not simulation:
            return AmdBackend(None, Sysfs())
        from gpuhooks.hardware.simulator.amdgpu import SimulatedSysfs

        return AmdBackend(simulation, SimulatedSysfs(simulation))
    from gpuhooks.hardware.nvidia.backend import NvidiaBackend

    return NvidiaBackend(simulation)


def vendor_of(simulation: Simulation | None, root: str = "") -> str:
    """A node is served for one vendor: `amd` if most of its GPUs are Instincts, else `nvidia`."""
    if simulation:
        return simulation.vendor
    from gpuhooks.hardware.device import AMDGPU_DEVICES

    if not os.path.isdir(root + AMDGPU_DEVICES):
        return "nvidia"
    from gpuhooks.hardware.amd.models import is_instinct
    from gpuhooks.hardware.amd.sysfs import Sysfs

    sysfs = Sysfs(root)
    instincts = sum(is_instinct(sysfs, name) for name in sysfs.names(AMDGPU_DEVICES) if ":" in name)
    others = sum(":" in name for name in sysfs.names("/sys/bus/pci/drivers/nvidia"))
    return "amd" if instincts > others else "nvidia"


def open_reserver(simulator: str | None, only: str | None = None) -> Reserver:
    """`simulator` is the folder of a simulated node. `only` is the UUID of the GPU to open."""
    from gpuhooks.hardware.nvidia.cuda import Cuda

    return Cuda(simulator, only)


def count_simulated(spec: str) -> int:
    """How many GPUs a text such as `4xh100` stands for. Raise InputError if it is wrong."""
    from gpuhooks.hardware.simulator.models import parse_spec

    return len(parse_spec(spec))


def start_simulator(simulation: Simulation) -> None:
    """Make the simulated node's files, unless they are there."""
    from gpuhooks.hardware.simulator.node import Node

    Node(simulation)


def has_simulator(folder: str) -> bool:
    """Whether one has been started there. Asking loads none of its code."""
    return os.path.exists(f"{folder}/node.json")


def simulation_in(folder: str) -> Simulation | None:
    """None if no simulator has been started there."""
    if not has_simulator(folder):
        return None
    from gpuhooks.hardware.simulator.node import Node

    return Node.at(folder).simulation
