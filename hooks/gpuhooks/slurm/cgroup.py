"""A job's CPU time and memory, as its cgroup counts them. Under v1 each has a tree of its own."""

from __future__ import annotations

import contextlib
import errno
import os
import re

from gpuhooks.slurm.job import Job
from gpuhooks.slurm.membership import cgroup_folder, job_cgroups, owner_in_cgroups
from gpuhooks.system.proc import GONE, read_text

# A job's counters are known by a file's path, whose name tells the version.
CPU, MEMORY, CPUSET = "cpu", "memory", "cpuset"
_V2_CPU, _V2_MEMORY = "cpu.stat", "memory.current"
# By controller. The empty name is cgroup v2's.
_FILES = {
    CPU: {"cpuacct": "cpuacct.usage", "": _V2_CPU},
    MEMORY: {"memory": "memory.usage_in_bytes", "": _V2_MEMORY},
    CPUSET: {"cpuset": "cpuset.cpus", "": "cpuset.cpus"},
}
_NO_LIMIT = 2**62  # v1 shows none as nearly 2**63
# The controller is off there, or closed to us, or the job has just ended.
_ABSENT = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENODEV)


def files_of(job: Job, pid: int) -> dict[str, str]:
    """Those that the job has, by what they count. The process is only the way to find them."""
    try:
        cgroups = {
            controller: path
            for controller, path in job_cgroups(pid).items()
            if any(controller in names for names in _FILES.values())
            and (owner := owner_in_cgroups(path))
            and owner.is_job(job)
        }
        return files_in(cgroups, read_text(os.getpid(), "mountinfo")) if cgroups else {}
    except OSError:  # it has ended, or a user has made its cgroup's path too long
        return {}


def files_in(cgroups: dict[str, str], mountinfo: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for kind, names in _FILES.items():
        for controller in filter(cgroups.__contains__, names):
            folder = cgroup_folder(controller, cgroups[controller], mountinfo)
            if folder and _read(path := f"{folder}/{names[controller]}"):
                found.setdefault(kind, path)
    return found


def memory_bytes(pid: int) -> int | None:
    """For the whole job that this process is in, page cache included."""
    try:
        cgroups, mountinfo = job_cgroups(pid), read_text(os.getpid(), "mountinfo")
    except GONE:
        return None
    return memory_in(cgroups, mountinfo)


def memory_in(cgroups: dict[str, str], mountinfo: str) -> int | None:
    path = files_in(cgroups, mountinfo).get(MEMORY)
    return count(path) if path else None


def cpu_time(path: str) -> tuple[int, float] | None:
    """The seconds so far, after a number that changes if the cgroup is made anew."""
    if not (found := _read_with_inode(path)):
        return None
    inode, text = found
    return inode, _value(text, b"usage_usec") / 1e6 if path.endswith(_V2_CPU) else int(text) / 1e9


def stepd_times(path: str) -> dict[int, float]:
    """The part of `cpu_time` that is each slurmstepd's, with its TaskEpilogs. v1 has none."""
    folder, _, name = path.rpartition("/")
    steps: list[str] = []
    if name == _V2_CPU:
        with contextlib.suppress(OSError):  # the job has just ended
            steps = [step for step in os.listdir(folder) if step.startswith("step_")]
    return dict(filter(None, (cpu_time(f"{folder}/{step}/slurm/{name}") for step in steps)))


def outlives_steps(path: str) -> bool:
    """Whether a step that lasts as long as the job has kept the cgroup of this file alive."""
    folder = os.path.dirname(path)
    return any(os.path.isdir(f"{folder}/step_{step}") for step in ("batch", "extern"))


def needed_bytes(path: str) -> int | None:
    """What the kernel could not free without swap. tmpfs is filed as cache, and is such."""
    if not (text := _read(_beside(path, "memory.stat"))):
        return None
    if path.endswith(_V2_MEMORY):
        return _value(text, b"anon") + _value(text, b"shmem") + _value(text, b"pagetables")
    on_disk = _value(text, b"total_active_file") + _value(text, b"total_inactive_file")
    return _value(text, b"total_rss") + max(0, _value(text, b"total_cache") - on_disk)


def peak_bytes(path: str) -> int | None:
    """With page cache. Under v2 it came with Linux 5.19."""
    return count(_beside(path, "memory.peak", "memory.max_usage_in_bytes"))


def limit_bytes(path: str) -> int | None:
    limit = count(_beside(path, "memory.max", "memory.limit_in_bytes"))
    return limit if limit and limit < _NO_LIMIT else None


def oom_kills(path: str) -> dict[int, int]:
    """By a number for each cgroup that has had any. v1 counts a kill only in the victim's own."""
    paths = [_beside(path, "memory.events")]
    if not path.endswith(_V2_MEMORY):
        paths = [f"{folder}/memory.oom_control" for folder, _, _ in os.walk(os.path.dirname(path))]
    found = filter(None, map(_read_with_inode, paths))
    return {inode: kills for inode, text in found if (kills := _value(text, b"oom_kill"))}


def cpu_count(path: str) -> int | None:
    """Of a list such as 0-3,8."""
    spans = re.findall(rb"(\d+)(?:-(\d+))?", _read(path))
    return sum(int(high or low) - int(low) + 1 for low, high in spans) or None


def count(path: str) -> int | None:
    return int(text) if (text := _read(path)).isdigit() else None


def _beside(path: str, name: str, in_v1: str | None = None) -> str:
    folder, _, known = path.rpartition("/")
    return f"{folder}/{name if known == _V2_MEMORY else in_v1 or name}"


def _value(text: bytes, key: bytes) -> int:
    """0 where an older kernel lacks the key."""
    return int((b"\n" + text).partition(b"\n%s " % key)[2].partition(b"\n")[0] or 0)


def _read(path: str) -> bytes:
    found = _read_with_inode(path)
    return found[1] if found else b""


def _read_with_inode(path: str) -> tuple[int, bytes] | None:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.fstat(fd).st_ino, os.read(fd, 8192).strip()
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise
