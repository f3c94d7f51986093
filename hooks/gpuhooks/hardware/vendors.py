"""The way in to the vendors' folders and the simulator, none of which is loaded until needed."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuhooks.hardware.backend import Backend, Reserver
    from gpuhooks.hardware.device import Simulation


def open_backend(simulation: Simulation | None) -> Backend:
    from gpuhooks.hardware.nvidia.backend import NvidiaBackend

    return NvidiaBackend(simulation)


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
