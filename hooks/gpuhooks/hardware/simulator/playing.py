"""What `gpuhooks simulate load --table` does: each GPU is a rank that plays a table's program."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping

from gpuhooks.hardware.simulator import curves
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.physics import Load, readings
from gpuhooks.hardware.simulator.programs import Course
from gpuhooks.hardware.simulator.workload import Workload
from gpuhooks.system import files
from gpuhooks.system.data import replace

_STEP_S = 0.1
_GONE_S = 5  # A rank that has said nothing for so long has been killed.


def play(
    node: Node, gpus: Mapping[int, str], workload: Workload, course: Course, sync: str | None
) -> None:
    """All the ranks of this process, and those that share the folder `sync`, keep in step."""
    began = now = time.monotonic()
    loads: dict[int, Load] = {}
    own = sync and f"{files.make_folder(sync)}/{node.simulation.node}.{os.getpid()}"
    try:
        while (course.done_s if workload.follows_clock else now - began) < workload.seconds:
            rows, wander = course.phase.rows, course.wander(time.time())
            times = {
                i: curves.at(rows, _clock(node, i, loads.get(i))).time if rows else 1 for i in gpus
            }
            slowest = _slowest(own, max(times.values())) if own else max(times.values())
            for index, its_time in times.items():
                new = Load(os.getpid(), "matmul", workload.memory_mib, now, wander=wander)
                new.curve = [[*row] for row in rows or [curves.WAITING]]
                new.pace = round(its_time / slowest, 3)
                new.mig = node.mig_of(gpus[index])
                # What it has drawn so far is worked out from the load, so a change begins another.
                if (old := loads.get(index)) and (old.curve, old.pace) == (new.curve, new.pace):
                    new.start = old.start
                elif old:
                    node.save_load(index, replace(old, end=now))
                node.save_load(index, new)
                loads[index] = new
            time.sleep(_STEP_S)
            before, now = now, time.monotonic()
            course.go((now - before) * wander / slowest)
    finally:
        for index, load in loads.items():
            node.save_load(index, replace(load, end=time.monotonic()))
        if own:
            files.remove(own)


def _clock(node: Node, index: int, load: Load | None) -> float:
    model = node.cards[index].model
    shown = readings(model, node.state(index), [load], time.monotonic()) if load else {}
    return shown.get("sm_mhz", model.sm_clocks[-1]) / model.sm_clocks[-1]


def _slowest(own: str, time_taken: float) -> float:
    files.write(own, f"{time_taken} {time.time()}", mode=0o644)
    for name in files.names_in(folder := os.path.dirname(own)):
        with contextlib.suppress(OSError, ValueError):  # that rank has just ended
            theirs, at = map(float, files.read(f"{folder}/{name}", 100).split())
            time_taken = max(time_taken, theirs if time.time() - at < _GONE_S else 0)
    return time_taken
