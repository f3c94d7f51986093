"""Memory that `gpuhooks hold` keeps. A hold's process is its only record.

So holds need no root and no shared folder, and none can be listed that has ended.
"""

from __future__ import annotations

import contextlib

from gpuhooks.slurm import membership
from gpuhooks.system import proc
from gpuhooks.system.data import dataclass

ROLE = "hold"


@dataclass(frozen=True)
class Terms:
    nvml_index: int
    uuid: str
    memory_mib: int
    until: float  # Unix time
    simulator: str | None  # its folder

    def arguments(self) -> list[str]:
        numbers = (self.nvml_index, self.uuid, self.memory_mib, f"{self.until:.1f}")
        return [*map(str, numbers), self.simulator or ""]

    @classmethod
    def parse(cls, index: str, uuid: str, mib: str, until: str, simulator: str = "") -> Terms:
        if not 0 < float(until) < 2**33:
            raise ValueError(until)
        return cls(int(index), uuid, int(mib), float(until), simulator or None)


@dataclass(frozen=True)
class Holder:
    pid: int
    start_ticks: int
    uid: int
    terms: Terms


def terms_in(argv: list[str]) -> Terms | None:
    """Anyone can give a process this name and these arguments, so they may be nonsense."""
    with contextlib.suppress(ValueError, TypeError):
        return Terms.parse(*argv[argv.index(ROLE) + 1 :])
    return None


def holders(simulator: str | None) -> list[Holder]:
    """Those on the real GPUs, or on one simulated node's."""
    found = []
    for pid in proc.all_pids():
        with contextlib.suppress(OSError):
            stat = proc.read_stat(pid)
            terms = stat.name == membership.HOLD_NAME and terms_in(proc.read_argv(pid))
            if terms and terms.simulator == simulator:
                found.append(Holder(pid, stat.start_ticks, proc.read_status(pid)[0], terms))
    return sorted(found, key=lambda holder: (holder.terms.nvml_index, holder.pid))
