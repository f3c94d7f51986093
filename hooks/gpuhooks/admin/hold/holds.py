"""The holds that there are. A hold's process is its only record.

So holds need no root and no shared folder, and none can be listed that has ended.
"""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass

import psutil

from gpuhooks.admin.processes import OUT_OF_SIGHT, real_uid, user_name
from gpuhooks.node.hold.terms import Terms, terms_in
from gpuhooks.slurm.membership import HOLD_NAME
from gpuhooks.system.text import printable


@dataclass(frozen=True)
class Hold:
    process: psutil.Process
    uid: int
    terms: Terms

    @property
    def user(self) -> str:
        return user_name(self.uid)

    def is_on(self, gpu: str) -> bool:
        return names_gpu(gpu, self.terms.nvml_index, self.terms.uuid)

    def to_dict(self) -> dict[str, object]:
        return {
            "nvml_index": self.terms.nvml_index,
            "uuid": printable(self.terms.uuid),
            "user": self.user,
            "memory_mib": self.terms.memory_mib,
            "until": self.terms.until,
            "pid": self.process.pid,
            "simulated": self.terms.simulator is not None,
        }


def all_holds(simulator: str | None, gpu: str | None = None) -> list[Hold]:
    """Those on the real GPUs, or on one simulated node's. `gpu` leaves out the other GPUs'."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(*OUT_OF_SIGHT):
            terms = terms_in(process.cmdline()) if process.name() == HOLD_NAME else None
            if terms and terms.simulator == simulator:
                found.append(Hold(process, real_uid(process), terms))
    found.sort(key=lambda hold: (hold.terms.nvml_index, hold.process.pid))
    return [hold for hold in found if gpu is None or hold.is_on(gpu)]


def own_holds(simulator: str | None, gpu: str | None = None) -> list[Hold]:
    return [hold for hold in all_holds(simulator, gpu) if hold.uid == os.getuid()]


def names_gpu(name: str, nvml_index: int, uuid: str) -> bool:
    return name.lower() in (str(nvml_index), uuid.lower())


def amount_of(terms: Terms) -> str:
    return f"{terms.memory_mib:,} MiB of GPU {terms.nvml_index}"


def end_of(terms: Terms) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(terms.until))
