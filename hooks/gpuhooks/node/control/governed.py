"""The clock that a job's governor has chosen. It counts only while that sampler watches it."""

from __future__ import annotations

import os

from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import is_running, read_stat


@dataclass
class Choice:
    FORMAT = 1

    format: int
    clock_mhz: int
    pid: int  # of the sampler
    start_ticks: int
    until_boot_s: float  # A sampler that hangs does not renew it.


def _path(layout: Layout, claim_id: str) -> str:
    return f"{layout.claim_folder(claim_id)}/clock.json"


def choose(layout: Layout, claim_id: str, clock_mhz: int | None, until_boot_s: float) -> None:
    if clock_mhz is None:
        files.remove(_path(layout, claim_id))
        return
    pid = os.getpid()
    choice = Choice(Choice.FORMAT, clock_mhz, pid, read_stat(pid).start_ticks, until_boot_s)
    files.write(_path(layout, claim_id), schema.dumps(choice))


def clock_mhz(layout: Layout, claim_id: str) -> int | None:
    """None is the reference."""
    try:
        choice = schema.read(Choice, _path(layout, claim_id), 2**12)
    except (FileNotFoundError, schema.Unreadable):
        return None
    is_watched = boot_time() < choice.until_boot_s and is_running(choice.pid, choice.start_ticks)
    return choice.clock_mhz if is_watched else None
