"""The names, addresses and device files of a simulated node's GPUs."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from gpuhooks.hardware.device import Simulation, amd_key
from gpuhooks.hardware.simulator.models import parse_spec

_FIRST_RENDER_MINOR = 128


@functools.cache
def _sha256() -> Any:
    """hashlib loads OpenSSL, which would count against every simulated hook's time."""
    for name in ("_sha256", "_sha2"):
        with contextlib.suppress(ImportError):
            return __import__(name).sha256
    return __import__("hashlib").sha256


def bus_id(index: int) -> str:
    return f"0000:{index:02x}:06.0"


class Identity:
    def __init__(self, simulation: Simulation) -> None:
        self.simulation, self.folder = simulation, simulation.folder
        self.cards = parse_spec(simulation.gpus)
        self.is_amd, indices = simulation.vendor == "amd", range(len(self.cards))
        self.minors = simulation.minors or list(indices)
        self.uuids = [self.uuid("GPU", index) for index in indices]
        if self.is_amd:
            self.minors = self._render_minors()
            self.uuids = [
                amd_key(self.unique_id(n), self.address(n), self.cards[n].partition)
                for n in indices
            ]
        self.proc = f"{self.folder}/proc"  # stands for /proc/driver/nvidia

    def uuid(self, kind: str, *numbers: int) -> str:
        digits = _sha256()(repr((self.simulation.node, numbers)).encode()).hexdigest()
        parts = (digits[a:b] for a, b in ((0, 8), (8, 12), (12, 16), (16, 20), (20, 32)))
        return "-".join((kind, *parts))

    def _render_minors(self) -> list[int]:
        """An MI300 takes eight, however many partitions it has."""
        if given := self.simulation.minors:
            return [n if n >= _FIRST_RENDER_MINOR else n + _FIRST_RENDER_MINOR for n in given]
        minors, free = [], _FIRST_RENDER_MINOR
        for card in self.cards:
            minors.append(free + card.partition)
            free += 1 if card.model.chiplets == 1 else 8 * (card.part == card.parts - 1)
        return minors

    def package(self, index: int) -> range:
        """The GPUs behind the same meter."""
        card = self.cards[index]
        return range(index - card.part, index - card.part + card.parts)

    def address(self, index: int) -> str:
        """Of an AMD GPU's PCI device. Those of MI300As differ only in their domain."""
        card = self.cards[index]
        first = index - card.partition
        return f"{first:04x}:01:00.0" if card.model.cpu_w else f"0000:{0x11 + 3 * first:02x}:00.0"

    def unique_id(self, index: int) -> int:
        """A socket's partitions all have the same."""
        digits = self.uuid("GPU", index - self.cards[index].partition).replace("-", "")
        return int(digits[-16:], 16)

    def device_file(self, index: int) -> str:
        """For gres.conf."""
        return f"{self.folder}/{'dri/renderD' if self.is_amd else 'nvidia'}{self.minors[index]}"

    def index_of(self, uuid: str) -> int | None:
        """The NVML index of a GPU, or of a MIG device's parent."""
        for index, card in enumerate(self.cards):
            slices = (self.uuid("MIG", index, 1 + n) for n in range(len(card.mig_profiles)))
            if uuid in (self.uuids[index], *slices):
                return index
        return None

    def mig_of(self, uuid: str) -> int | None:
        """The number of a MIG device on its GPU, from 1."""
        index = self.index_of(uuid)
        numbers = () if index is None else range(1, 1 + len(self.cards[index].mig_profiles))
        return next((n for n in numbers if uuid == self.uuid("MIG", index or 0, n)), None)
