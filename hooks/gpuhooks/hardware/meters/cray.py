"""The counters of an HPE Cray blade: one for the whole node, and one for each accelerator."""

from __future__ import annotations

import re

from gpuhooks.hardware.meters.meter import MAX_NODE_W, NODE, Kind, Values, number_in
from gpuhooks.system import files
from gpuhooks.system.errors import Failure

FOLDER = "sys/cray/pm_counters"
_STILL_S = 10.0  # They are renewed ten times a second.


class Cray:
    def __init__(self, folder: str, accelerators: list[str], has_cpus: bool) -> None:
        self._folder, self._accelerators = folder, accelerators
        self.kind = Kind("cray", NODE, has_gpus=not accelerators, has_cpus=has_cpus)

    def read(self) -> Values:
        names = ("startup", "freshness", "energy", *self._accelerators)
        return {name: number_in(f"{self._folder}/{name}") for name in names}

    def joules(self, before: Values, after: Values, seconds: float) -> float | None:
        rises = {name: after[name] - before[name] for name in after}
        if rises.pop("startup") or min(rises.values()) < 0:
            raise Failure("Cray's counters began anew")
        if not all(rises.values()):
            if seconds < _STILL_S:
                return None
            raise Failure("Cray's counters stood still")
        if rises["energy"] > MAX_NODE_W * (seconds + 1):
            raise Failure("Cray's counters rose by more than a node can draw")
        return rises["energy"] - sum(rises[name] for name in self._accelerators)


def find(root: str, has_modules: bool) -> Cray | None:
    names = files.names_in(folder := f"{root}/{FOLDER}")
    if "energy" not in names:
        return None
    accelerators = [name for name in names if re.fullmatch(r"accel\d+_energy", name)]
    has_cpus = any(re.fullmatch(r"cpu\d*_energy", name) for name in names)
    # A module's CPU may then be outside its accelerator's counter, so its own counter must serve.
    if has_modules and has_cpus:
        accelerators = []
    return Cray(folder, accelerators, has_cpus=bool(accelerators) and not has_modules)
