"""The CPUs' own counters, on Intel and AMD. They have 32 bits, and wrap within minutes."""

from __future__ import annotations

import re

from gpuhooks.hardware.meters.meter import CPUS, CPUS_AND_MEMORY, Kind, Values, number_in, text_of
from gpuhooks.system import files
from gpuhooks.system.errors import Failure

FOLDER = "sys/class/powercap"
_PACKAGE, _DRAM = re.compile(r"package-\d+(-die-\d+)?"), "dram"
_PACKAGE_W, _DRAM_W = 800, 400  # more than any draws


class Rapl:
    def __init__(self, names: dict[str, str]) -> None:
        """Raise PermissionError for anyone but root."""
        self._most_w = {zone: _DRAM_W if n == _DRAM else _PACKAGE_W for zone, n in names.items()}
        self._range_j = {zone: number_in(f"{zone}/max_energy_range_uj") / 1e6 for zone in names}
        self.kind = Kind(
            "rapl", CPUS_AND_MEMORY if _DRAM in names.values() else CPUS, is_secret=True
        )
        self.read()

    def read(self) -> Values:
        return {zone: number_in(f"{zone}/energy_uj") / 1e6 for zone in self._most_w}

    def joules(self, before: Values, after: Values, seconds: float) -> float:
        total = 0.0
        for zone, most_w in self._most_w.items():
            if most_w * seconds >= self._range_j[zone]:
                raise Failure(f"RAPL went unread for {seconds:,.0f} s, and may have wrapped unseen")
            rise = (after[zone] - before[zone]) % self._range_j[zone]
            if rise > most_w * (seconds + 1):
                raise Failure("a RAPL counter jumped, or began anew")
            total += rise
        if not total:  # as in a virtual machine
            raise Failure("RAPL's counters stood still")
        return total


def find(root: str) -> Rapl | None:
    """Every subzone is listed at the top too. `core` and `uncore` are in their package, which is
    in `psys`, and `intel-rapl-mmio` shows a package again."""
    top = f"{root}/{FOLDER}"
    zones = [f"{top}/{name}" for name in files.names_in(top) if name.startswith("intel-rapl:")]
    names = {zone: text_of(f"{zone}/name") for zone in zones}
    if not any(map(_PACKAGE.fullmatch, names.values())):
        return None
    return Rapl({zone: n for zone, n in names.items() if n == _DRAM or _PACKAGE.fullmatch(n)})
