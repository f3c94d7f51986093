"""A job's memory, as its cgroup counts it."""

from __future__ import annotations

import errno
import os
import re

from gpuhooks.slurm.membership import job_cgroups
from gpuhooks.system.proc import GONE, read_text

# By controller: the file system's type, and the counter. The empty name is cgroup v2's.
_COUNTERS = {"memory": ("cgroup", "memory.usage_in_bytes"), "": ("cgroup2", "memory.current")}


def memory_bytes(pid: int) -> int | None:
    """For the whole job that this process is in, page cache included."""
    try:
        cgroups, mountinfo = job_cgroups(pid), read_text(os.getpid(), "mountinfo")
    except GONE:
        return None
    return memory_in(cgroups, mountinfo)


def memory_in(cgroups: dict[str, str], mountinfo: str) -> int | None:
    for line in mountinfo.split("\n"):
        mount, _, source = line.partition(" - ")
        for controller, (kind, counter) in _COUNTERS.items():
            options = ("", *source.rpartition(" ")[2].split(","))
            if controller in cgroups and source.startswith(kind + " ") and controller in options:
                # In a container only a branch of the tree is mounted.
                branch, point = map(_unescaped, mount.split(" ")[3:5])
                below = os.path.relpath(cgroups[controller], branch)
                is_mounted = not below.startswith("..")
                if is_mounted and (used := _count(f"{point}/{below}/{counter}")) is not None:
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


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
