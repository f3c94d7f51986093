"""The GPUs that `devices` and `explain` look at: this node's, simulated ones, or a saved list."""

from __future__ import annotations

import json
import os
import re
import tempfile

from gpuhooks.hardware.device import Gpu, Inventory, Simulation
from gpuhooks.hardware.vendors import has_simulator, open_backend
from gpuhooks.policy.config import Config
from gpuhooks.policy.document import file_label, read_file
from gpuhooks.policy.values import quoted
from gpuhooks.system import schema
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Crashed, Failure, InputError
from gpuhooks.system.layout import Layout

_LEAST_PATIENCE_S = 10


def read_inventory(config: Config, layout: Layout, simulate: str | None) -> Inventory:
    """`simulate` is a text such as `4xh100`, which stands in for the node's own GPUs."""
    # Listing changes nothing, so a throwaway simulator serves users who can't write the node's.
    with tempfile.TemporaryDirectory(prefix="gpuhooks-") as spare:
        simulation = _simulation(config, layout, simulate, spare)
        deadline = Deadline(max(config.deadline_s, _LEAST_PATIENCE_S))
        try:
            return open_backend(simulation).inventory(deadline)
        except Failure as error:
            if simulation or isinstance(error, (InputError, Crashed)):
                raise
            raise Failure(f"{error}; to try without a GPU, add --simulate 4xh100") from None


def _simulation(
    config: Config, layout: Layout, simulate: str | None, spare: str
) -> Simulation | None:
    if simulate:
        return Simulation(spare, layout.node, simulate)
    if not config.simulate:
        return None
    folder = layout.simulator if has_simulator(layout.simulator) and os.geteuid() == 0 else spare
    return config.simulate.at(folder, layout.node)


def read_saved(path: str) -> Inventory:
    """What `gpuhooks devices --json` printed. `-` is standard input."""
    try:
        rows = json.loads(read_file(path))
        if not isinstance(rows, list):
            raise ValueError("expected a list of GPUs")
        gpus = [schema.decode(Gpu, row) for row in rows]
        for gpu in gpus:
            for packed in (gpu.device_id, gpu.subsystem_id):
                if packed is not None and not re.fullmatch("0[xX][0-9A-Fa-f]{1,8}", packed):
                    raise ValueError(f"{quoted(packed)} is not an id such as 0x233010DE")
    except (ValueError, RecursionError) as error:
        label = file_label(path)
        raise InputError(f"{label} is not from `gpuhooks devices --json`: {error}") from None
    return Inventory(gpus, vendor=gpus[0].vendor if gpus else "nvidia")
