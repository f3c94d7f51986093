"""A job's memory, as its cgroup counts it."""

from __future__ import annotations

import contextlib
import os
import re

from gpuhooks.slurm.membership import job_cgroups

# By controller: the file system's type, and the counter. The empty name is cgroup v2's.
_COUNTERS = {"memory": ("cgroup", "memory.usage_in_bytes"), "": ("cgroup2", "memory.current")}


def memory_bytes(pid: int) -> int | None:
    """For the whole job that this process is in, page cache included."""
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        return memory_in(job_cgroups(pid), os.fsdecode(mounts.read()))
    return None


def memory_in(cgroups: dict[str, str], mountinfo: str) -> int | None:
    for line in mountinfo.split("\n"):
        mount, _, source = line.partition(" - ")
        for controller, (kind, counter) in _COUNTERS.items():
            options = ("", *source.rpartition(" ")[2].split(","))
            if controller in cgroups and source.startswith(kind + " ") and controller in options:
                # In a container only a branch of the tree is mounted.
                branch, point = map(_unescaped, mount.split(" ")[3:5])
                below = os.path.relpath(cgroups[controller], branch)
                with contextlib.suppress(OSError, ValueError):
                    if not below.startswith(".."):
                        with open(f"{point}/{below}/{counter}") as file:
                            return int(file.read())
    return None


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
