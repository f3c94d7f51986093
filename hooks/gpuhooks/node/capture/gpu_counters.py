"""The energy counters of all the node's GPUs, for a meter that has them in it.

A process that ends at once reads them. The sampler could let go of an idle GPU only with all the
others, and a GPU that is held open can't be reset.
"""

from __future__ import annotations

import json

from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.vendors import open_backend
from gpuhooks.system import schema, spawn
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout

_ANSWER_S = 30.0


def read(layout: Layout, simulation: Simulation | None) -> dict[str, float]:
    """Joules by meter. It hangs with the driver, so that no second process is ever started."""
    argument = schema.dumps(simulation) if simulation else ""
    said, _ = spawn.detached("gpu_counters", layout, argument, piped=True).communicate()
    try:
        joules: dict[str, float] = json.loads(said)
    except ValueError:
        raise Failure(
            "not every GPU's energy counter can be read, to take it off the meter"
        ) from None
    return joules


def serve(simulation: str) -> None:
    backend = open_backend(schema.loads(Simulation, simulation) if simulation else None)
    try:
        inventory = backend.inventory(Deadline(_ANSWER_S))
        counters = {gpu.uuid: backend.device(gpu.uuid).energy_mj() for gpu in inventory.gpus}
    except Failure:
        return
    joules = {key: mj / 1000 for key, mj in counters.items() if mj is not None}
    if (
        joules
        and len(joules) == len(counters)
        and not (inventory.unreadable or backend.hides_gpus())
    ):
        print(json.dumps(joules))
