"""What `gpuhooks simulate load` does: this process works on its task's simulated GPUs."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

from gpuhooks.hardware.simulator import mps_client
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.physics import WORK, Load, readings
from gpuhooks.system.errors import InputError

_STEP_S = 0.25


@dataclass(frozen=True)
class Workload:
    work: str  # one of physics.WORK
    memory_mib: int
    seconds: float  # at the top clock
    follows_clock: bool  # it is a fixed amount of work, which takes longer at a lower clock


def tasks_gpus(node: Node, env: Mapping[str, str], only: int | None) -> dict[int, str]:
    """UUIDs by NVML index. `only` picks the task's Nth GPU."""
    uuids = [uuid for uuid in env.get("GPUHOOKS_GPUS", "").split(",") if uuid]
    if only is not None:
        uuids = uuids[only : only + 1]
    gpus = {index: uuid for uuid in uuids if (index := node.index_of(uuid)) is not None}
    if not gpus:
        raise InputError("this task has no such simulated GPU")
    return gpus


def carry_out(node: Node, gpus: Mapping[int, str], workload: Workload) -> None:
    """Return when each GPU has done the work."""
    client = mps_client.connect(os.environ)  # it is one for as long as this is kept
    start = time.monotonic()
    loads = {index: Load(os.getpid(), workload.work, workload.memory_mib, start) for index in gpus}
    for index, load in loads.items():
        load.mig = node.mig_of(gpus[index])
        load.mps_server = client.server if client else None
    left = dict.fromkeys(gpus, workload.seconds)
    try:
        while left:
            for index in left:
                node.save_load(index, loads[index])
            speeds = {index: _speed(node, index, workload) for index in left}
            step = min(_STEP_S, *(left[index] / speeds[index] for index in left))
            time.sleep(max(0, start + step - time.monotonic()))
            before, start = start, time.monotonic()
            for index, speed in speeds.items():
                left[index] -= (start - before) * speed
                if left[index] <= 0:
                    del left[index]
                    _end(node, index, loads[index])
    finally:
        for index in left:
            _end(node, index, loads[index])


def _speed(node: Node, index: int, workload: Workload) -> float:
    """As a part of that at the top clock. Work that waits for memory does not follow the SMs."""
    if not workload.follows_clock or not WORK[workload.work].follows_clock:
        return 1
    model = node.cards[index].model
    shown = readings(model, node.state(index), node.running(index), time.monotonic())
    return shown["sm_mhz"] / model.sm_clocks[-1]


def _end(node: Node, index: int, load: Load) -> None:
    load.end = time.monotonic()
    node.save_load(index, load)
