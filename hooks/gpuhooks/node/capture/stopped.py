"""Whether a job's processes are all stopped, as `scontrol suspend` leaves them.

proctrack/linuxproc sends them SIGSTOP, and proctrack/cgroup freezes each step's cgroup. A job can
do the first to itself, so this is no word of Slurm's.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable

from gpuhooks.slurm.membership import cgroup_folder, cgroups_of
from gpuhooks.system.proc import read_text

# By controller: a file, and what it says of a frozen cgroup. The empty name is cgroup v2's.
_FROZEN = {"freezer": ("freezer.state", b"FROZEN"), "": ("cgroup.events", b"frozen 1")}


def are_stopped(pids: Iterable[int]) -> bool:
    """False if there are none. For a job that runs, the first process settles it."""
    found = False
    for pid in pids:
        try:
            state = read_text(pid, "stat").rpartition(")")[2][1:2]
            if state in "ZX":
                continue
            if state != "T" and (state == "R" or not _is_frozen(pid)):
                return False
        except OSError:  # it has ended
            continue
        found = True
    return found


def _is_frozen(pid: int) -> bool:
    for controller, path in cgroups_of(pid).items():
        if controller in _FROZEN and path != "/" and (folder := _folder(controller, path)):
            name, frozen = _FROZEN[controller]
            # Its step may just have ended, and the root of a tree has no such file.
            with contextlib.suppress(OSError), open(f"{folder}/{name}", "rb") as file:
                if frozen in file.read():
                    return True
    return False


@functools.lru_cache(256)
def _folder(controller: str, path: str) -> str | None:
    return cgroup_folder(controller, path, read_text(os.getpid(), "mountinfo"))
