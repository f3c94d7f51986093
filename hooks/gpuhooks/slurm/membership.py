"""Which job a PID belongs to: by its cgroup, else by descent. Never by its environment."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from gpuhooks.slurm.job import Job

_SLUID = r"s[0-9A-Z]{13}"
_STEP = r"(?:/step_(?P<step>[^/]+)|/|$)"
_LAYOUTS = (
    re.compile(rf"/slurm(?:_(?P<node>[^/]+))?/uid_\d+/job_(?P<job>\d+){_STEP}"),
    re.compile(rf"/(?:(?P<node>[^/]+)_)?slurmstepd\.scope/(?:job_)?(?P<job>\d+|{_SLUID}){_STEP}"),
)
_TITLE = re.compile(rf"slurmstepd: \[(?P<job>\d+|{_SLUID})\.(?P<step>[^\] ]+)")


@dataclass(frozen=True)
class Owner:
    job: str  # an id or a SLUID
    node: str | None  # known only where several slurmd can share a host
    step: str | None
    by: str  # cgroup | descent

    def is_job(self, job: Job) -> bool:
        return self.job in (job.id, job.sluid) and self.node in (None, job.node)


@dataclass(frozen=True)
class Stat:
    name: str
    parent: int
    start_ticks: int
    zombie: bool


def read_stat(pid: int) -> Stat:
    """Raise OSError if the process has gone."""
    head, _, tail = _read(pid, "stat").rpartition(")")  # the name may hold anything, ")" too
    if len(fields := tail.split()) < 20:
        raise ProcessLookupError(pid)
    return Stat(head.partition("(")[2], int(fields[1]), int(fields[19]), fields[0] == "Z")


def is_running(pid: int, start_ticks: int) -> bool:
    """Whether this very process is still there, and not another with its number."""
    try:
        stat = read_stat(pid)
    except OSError:
        return False
    return stat.start_ticks == start_ticks and not stat.zombie


def owner_in_cgroups(text: str) -> Owner | None:
    """Read the text of /proc/PID/cgroup."""
    for line in text.splitlines():
        path = line.split(":", 2)[-1]
        matches = [match for layout in _LAYOUTS if (match := layout.search(path))]
        if matches:
            match = min(matches, key=lambda found: found.start())
            # Users name their own cgroups under systemd's user manager.
            if not re.search(r"/user(\.slice|@)", path[: match.start()]):
                return Owner(match["job"], match["node"], match["step"], "cgroup")
    return None


def owner_of(pid: int, runners: Mapping[int, str]) -> Owner | None:
    """`runners` has the job id for the PID of each `gpuhooks run`. Slurm's own have no owner."""
    try:
        stat = read_stat(pid)
        if _is_stepd(pid, stat):
            return None
        by_cgroup = owner_in_cgroups(_read(pid, "cgroup"))
        ancestor = stat.parent
        while ancestor > 2 or ancestor in runners:
            if ancestor in runners:
                return Owner(runners[ancestor], None, None, "descent")
            above = read_stat(ancestor)
            if _is_stepd(ancestor, above):
                owner = by_cgroup or _owner_of_stepd(ancestor)
                is_placeholder = owner and owner.step == "extern" and ancestor == stat.parent
                return None if is_placeholder else owner  # the extern step's `sleep`
            ancestor = above.parent
        return by_cgroup
    except OSError:
        return None


def has_stepd(job: Job) -> bool:
    """Whether a step of the job is running on this node."""
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            owner = _owner_of_stepd(pid) if _is_stepd(pid, read_stat(pid)) else None
            if owner and owner.is_job(job):
                return True
    return False


def _is_stepd(pid: int, stat: Stat) -> bool:
    # Anyone can take the name, but not root's real uid.
    return stat.name == "slurmstepd" and "\nUid:\t0\t" in _read(pid, "status")


def _owner_of_stepd(pid: int) -> Owner | None:
    title = _TITLE.match(_read(pid, "cmdline"))
    if not title:
        return None
    # The title has no node name, but the step's socket is called SPOOL/NODE_JOB.STEP.
    sockets = set()
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                sockets.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    pattern = rf" (\d+) /.*/([^/]+)_{title['job']}\.[\d.]+$"
    named = re.findall(pattern, _read(pid, "net/unix"), re.MULTILINE)
    node = next((node for inode, node in named if f"socket:[{inode}]" in sockets), None)
    return Owner(title["job"], node, title["step"], "descent")


def _read(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read())
