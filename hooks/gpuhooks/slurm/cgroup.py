"""A job's memory, as its cgroup counts it."""

from __future__ import annotations

import errno
import os

from gpuhooks.slurm.membership import cgroup_folder, job_cgroups
from gpuhooks.system.proc import GONE, read_text

# By controller. The empty name is cgroup v2's.
_COUNTERS = {"memory": "memory.usage_in_bytes", "": "memory.current"}


def memory_bytes(pid: int) -> int | None:
    """For the whole job that this process is in, page cache included."""
    try:
        cgroups, mountinfo = job_cgroups(pid), read_text(os.getpid(), "mountinfo")
    except GONE:
        return None
    return memory_in(cgroups, mountinfo)


def memory_in(cgroups: dict[str, str], mountinfo: str) -> int | None:
    for controller, counter in _COUNTERS.items():
        folder = controller in cgroups and cgroup_folder(controller, cgroups[controller], mountinfo)
        if folder and (used := _count(f"{folder}/{counter}")) is not None:
            return used
    return None


def _count(path: str) -> int | None:
    try:
        with open(path) as file:
            return int(file.read())
    except OSError as error:
        # The controller is off there, or closed to us, or the job has just ended.
        if error.errno in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENODEV):
            return None
        raise
