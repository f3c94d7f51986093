"""Which job a PID belongs to: by its cgroup, else by descent. Never by its environment."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

from gpuhooks.slurm.job import Job
from gpuhooks.system.data import dataclass
from gpuhooks.system.proc import GONE, Stat, all_pids, read_stat, read_text

_SLUID = r"s[0-9A-Z]{13}"
_STEP = r"(?:/step_(?P<step>[^/]+)|/|$)"
# Left as text: a hook that asks for no owner should not pay for compiling them.
_LAYOUTS = (
    rf"/slurm(?:_(?P<node>[^/]+))?/uid_\d+/job_(?P<job>\d+){_STEP}",
    rf"/(?:(?P<node>[^/]+)_)?slurmstepd\.scope/(?:job_)?(?P<job>\d+|{_SLUID}){_STEP}",
)
_TITLE = rf"slurmstepd: \[(?P<job>\d+|{_SLUID})\.(?P<step>[^\] ]+)"

# The kernel's names for some kinds of process, cut to its 15 characters. Anyone can take them.
HOLD_NAME, MPS_NAME = "gpuhooks-hold", "nvidia-cuda-mps"
RUN_EPILOG_NAME = "gpuhooks-epilog"  # `gpuhooks run` and its forks, once its command has ended


@dataclass(frozen=True)
class Owner:
    job: str  # an id or a SLUID
    node: str | None  # known only where several slurmd can share a host
    step: str | None
    by: str  # cgroup | descent

    def is_job(self, job: Job) -> bool:
        return self.job in (job.id, job.sluid) and self.node in (None, job.node)


def _job_in(path: str) -> re.Match[str] | None:
    if "slurm" not in path:
        return None
    matches = [match for layout in _LAYOUTS if (match := re.search(layout, path))]
    match = min(matches, key=lambda found: found.start(), default=None)
    # Users name their own cgroups under systemd's user manager.
    return None if not match or re.search(r"/user(\.slice|@)", path[: match.start()]) else match


def owner_in_cgroups(text: str) -> Owner | None:
    """Read the text of /proc/PID/cgroup."""
    for line in text.splitlines():
        if match := _job_in(line.split(":", 2)[-1]):
            return Owner(match["job"], match["node"], match["step"], "cgroup")
    return None


def cgroups_of(pid: int) -> dict[str, str]:
    """The path of a process's cgroup, by controller. That of cgroup v2 is under the empty name."""
    lines = (line.partition(":")[2].partition(":") for line in read_text(pid, "cgroup").split("\n"))
    return {name: path for names, _, path in lines if path for name in names.split(",")}


def job_cgroups(pid: int) -> dict[str, str]:
    """Those of the whole job that the process is in."""
    matches = {controller: _job_in(path) for controller, path in cgroups_of(pid).items()}
    return {name: match.string[: match.end("job")] for name, match in matches.items() if match}


def cgroup_folder(controller: str, path: str, mountinfo: str) -> str | None:
    """Where a cgroup's files are. In a container only a branch of the tree is mounted."""
    for line in mountinfo.split("\n"):
        mount, _, source = line.partition(" - ")
        kind, options = source.partition(" ")[0], source.rpartition(" ")[2].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            branch, point = map(_unescaped, mount.split(" ")[3:5])
            if not (below := os.path.relpath(path, branch)).startswith(".."):
                return f"{point}/{below}"
    return None


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


class Snapshot:
    """Looks at each process once, however many descend from it. Slurm's own have no owner."""

    def __init__(self, runners: Mapping[int, str]) -> None:
        """`runners` has the job id for the PID of each `gpuhooks run`."""
        self._runners = runners
        self._stats: dict[int, Stat] = {}
        self._stepds: dict[int, Owner | None] = {}

    def stat(self, pid: int) -> Stat:
        if pid not in self._stats:
            self._stats[pid] = read_stat(pid)
        return self._stats[pid]

    def owner(self, pid: int) -> Owner | None:
        by_cgroup = None
        # An ancestor has ended, hidepid hides it, or a user has made a cgroup's path too long.
        with contextlib.suppress(OSError):
            stat = self.stat(pid)
            if _is_stepd(pid, stat):
                return None
            by_cgroup = owner_in_cgroups(read_text(pid, "cgroup"))
            for ancestor in self.ancestors(pid):
                if ancestor in self._runners:
                    by_descent = Owner(self._runners[ancestor], None, None, "descent")
                    is_epilog = stat.name == RUN_EPILOG_NAME == self.stat(ancestor).name
                    return None if is_epilog else by_descent
                if ancestor in self._stepds or _is_stepd(ancestor, self.stat(ancestor)):
                    owner = by_cgroup or self._stepd(ancestor)
                    is_placeholder = owner and owner.step == "extern" and ancestor == stat.parent
                    return None if is_placeholder else owner  # the extern step's `sleep`
        return by_cgroup

    def ancestors(self, pid: int) -> Iterator[int]:
        seen = set()  # numbers that were reused while we read could make a loop
        while ((pid := self.stat(pid).parent) > 2 or pid in self._runners) and pid not in seen:
            seen.add(pid)
            yield pid

    def ids_of_sluids(self) -> dict[str, str]:
        """Among the processes read so far: a slurmstepd has the id in its title."""
        found = {}
        for pid, stat in self._stats.items():
            with contextlib.suppress(*GONE):
                if _is_stepd(pid, stat) and (titled := self._stepd(pid)):
                    placed = owner_in_cgroups(read_text(pid, "cgroup"))
                    if placed and titled.job.isdecimal() and not placed.job.isdecimal():
                        found[placed.job] = titled.job
        return found

    def _stepd(self, pid: int) -> Owner | None:
        if pid not in self._stepds:
            self._stepds[pid] = _owner_of_stepd(pid)
        return self._stepds[pid]


def has_stepd(job: Job) -> bool:
    """Whether a step of the job is running on this node."""
    for pid in all_pids():
        with contextlib.suppress(*GONE):
            owner = _owner_of_stepd(pid) if _is_stepd(pid, read_stat(pid)) else None
            if owner and owner.is_job(job):
                return True
    return False


def _is_stepd(pid: int, stat: Stat) -> bool:
    # Anyone can take the name, but not root's real uid.
    return stat.name == "slurmstepd" and "\nUid:\t0\t" in read_text(pid, "status")


def _owner_of_stepd(pid: int) -> Owner | None:
    title = re.match(_TITLE, read_text(pid, "cmdline"))
    if not title:
        return None
    # The title has no node name, but the step's socket is called SPOOL/NODE_JOB.STEP.
    sockets = set()
    with contextlib.suppress(*GONE):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(*GONE):
                sockets.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    pattern = rf" (\d+) /.*/([^/]+)_{title['job']}\.[\d.]+$"
    named = re.findall(pattern, read_text(pid, "net/unix"), re.MULTILINE)
    node = next((node for inode, node in named if f"socket:[{inode}]" in sockets), None)
    return Owner(title["job"], node, title["step"], "descent")
