"""What every meter provides. Any read may raise Failure or OSError, and a BMC's may hang."""

from __future__ import annotations

from typing import Protocol

from gpuhooks.system.data import dataclass
from gpuhooks.system.errors import Failure

Values = dict[str, float]  # raw, so for root's eyes only
# What a meter leaves to be counted as the host's, where the GPUs are taken off.
NODE, CPUS_AND_MEMORY, CPUS = "node", "cpus+memory", "cpus"
# Whether the site says that a node's ACPI meter has its GPUs in it.
WITH_GPUS, WITHOUT_GPUS = "with_gpus", "without_gpus"
MAX_NODE_W = 200_000


@dataclass(frozen=True)
class Kind:
    source: str  # cray | acpi | grace | rapl
    covers: str
    has_gpus: bool = False  # so the counters of all the node's GPUs must be taken off
    has_cpus: bool = True  # which a module's own counter has too, unless that is taken off
    is_secret: bool = False  # fine readings can reveal the keys that a CPU works on
    every_s: float = 1.0


class Meter(Protocol):
    kind: Kind

    def read(self) -> Values: ...

    def joules(self, before: Values, after: Values, seconds: float) -> float | None:
        """Between two readings. None: it has not moved on yet. Raise Failure if nobody can know."""


def text_of(path: str) -> str:
    with open(path, "rb", buffering=0) as file:  # a text file takes three times as long to open
        return file.read(4096).decode(errors="replace").strip()


def number_in(path: str) -> int:
    """The first word. Messages never quote it, since users see them."""
    word = text_of(path).partition(" ")[0]
    if not (word.isascii() and word.isdecimal() and len(word) < 20):
        raise Failure(f"the meter's {path.rpartition('/')[2]} holds no number")
    return int(word)
