"""Who owns each process on the node. A process is looked into only while it is new."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping

from gpuhooks.node.capture.reader import Every
from gpuhooks.node.capture.task_ends import TaskEnds
from gpuhooks.node.control.claims import Claim
from gpuhooks.slurm.membership import Owner, Snapshot, owner_in_cgroups
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.proc import GONE, all_pids, read_stat, read_text

_SETTLES_S = 5.0  # a new process may yet be moved into a job, as by pam_slurm_adopt
_FEW = 32  # new numbers, which it is cheaper to try than to list /proc
_STEPD = "slurmstepd"
CLOCK_TICKS = os.sysconf("SC_CLK_TCK")


class Owners:
    def __init__(self) -> None:
        self.version = 0  # goes up whenever a job gains or loses a process
        self._known: dict[int, Owner | None] = {}
        self._by_job: dict[str, dict[int, Owner]] = {}
        self._by_claim: dict[str, dict[int, Owner]] = {}
        self._unsettled: dict[int, float] = {}  # when to look again
        self._stepds: dict[int, Owner | None] = {}  # with the job in whose cgroup each is
        self._tasks: dict[int, int] = {}  # each with its parent: a slurmstepd, or `gpuhooks run`
        self.task_ends = TaskEnds()
        self._runners: Mapping[int, str] = {}
        self._on_gpus: set[int] = set()  # that have been looked into for being there
        self._listing = Every(30)
        self._last_pid = 0
        self._loadavg: int | None = None
        with contextlib.suppress(FileNotFoundError, PermissionError):  # as in some sandboxes
            self._loadavg = os.open("/proc/loadavg", os.O_RDONLY)

    def refresh(self, now: float, runners: Mapping[int, str], on_gpus: set[int]) -> None:
        look = {pid for pid in on_gpus - self._on_gpus if not self._known.get(pid)}
        if runners.keys() - self._runners.keys():
            look.update(self._unsettled)  # its command may have been quicker than its claim
        self._on_gpus |= on_gpus
        self._runners = runners
        is_first, new = not self._known, self._new_pids(now)
        if self._unsettled:
            look.update([pid for pid, at in self._unsettled.items() if at <= now])
        if not (look or new):
            return
        snapshot = Snapshot(runners)
        for pid in sorted({*look, *new}):  # parents first, as a rule
            if pid in look or is_first or self._may_be_a_jobs(pid, now):
                self._look_into(pid, now, snapshot)

    def _new_pids(self, now: float) -> Collection[int]:
        """The kernel says which number it gave out last: while that stands, nothing is new."""
        before, last = self._last_pid, self._read_last_pid()
        self._last_pid = last
        if not self._listing.due(now) and last and 0 <= last - before <= _FEW:
            self._forget_all(range(before + 1, last + 1))
            return range(before + 1, last + 1)
        pids, self._on_gpus = set(all_pids()), set()
        self._forget_all(self._known.keys() - pids)
        if before <= last:  # these numbers have been given out again
            self._forget_all([pid for pid in self._known if before < pid <= last])
        else:
            self._forget_all([pid for pid in self._known if pid > before or pid <= last])
        return pids - self._known.keys()

    def _may_be_a_jobs(self, pid: int, now: float) -> bool:
        """Most new processes are an outsider's, and end before they have to be looked into."""
        try:
            fd = os.open(f"/proc/{pid}/status", os.O_RDONLY)
            try:
                status = os.read(fd, 512)
            finally:
                os.close(fd)
            parent = int(status.partition(b"\nPPid:")[2].split(None, 1)[0])
        except (OSError, IndexError):
            return False
        if b"\nTgid:\t%d\n" % pid not in status:  # threads take numbers too
            return False
        is_outsider = parent > 1 and self._known.get(parent, True) is None
        if (
            not is_outsider
            or parent in self._runners
            or parent in self._stepds
            or (parent in self._unsettled and self._has_become_stepd(parent))
            or _STEPD.encode() in status
        ):
            return True
        self._known[pid], self._unsettled[pid] = None, now + _SETTLES_S
        return False

    def _has_become_stepd(self, pid: int) -> bool:
        """A slurmstepd has slurmd's name until it calls exec, so it may pass for an outsider."""
        try:
            return read_stat(pid).name == _STEPD
        except GONE:
            return False

    def _read_last_pid(self) -> int:
        """0 where the kernel is a sandbox that does not say."""
        try:
            return int(os.pread(self._loadavg or -1, 128, 0).split()[-1])
        except (OSError, ValueError, IndexError):
            return 0

    def _look_into(self, pid: int, now: float, snapshot: Snapshot) -> None:
        self.forget(pid)
        try:
            stat = snapshot.stat(pid)
        except OSError:
            return
        owner = self._known[pid] = snapshot.owner(pid)
        if owner:
            self._by_job.setdefault(owner.job, {})[pid] = owner
            self._changed()
            with contextlib.suppress(OSError):
                if stat.parent in self._runners or snapshot.stat(stat.parent).name == _STEPD:
                    self._tasks[pid] = stat.parent
            return
        if stat.name == _STEPD:
            self._stepds[pid] = None
            with contextlib.suppress(OSError):
                self._stepds[pid] = owner_in_cgroups(read_text(pid, "cgroup"))
        if (left_s := stat.start_ticks / CLOCK_TICKS + _SETTLES_S - boot_time()) > 0:
            # A task has slurmstepd's name until it calls exec.
            self._unsettled[pid] = now + (0 if stat.name == _STEPD else left_s)

    def _forget_all(self, pids: Iterable[int]) -> None:
        for pid in pids:
            self.forget(pid)

    def forget(self, pid: int) -> None:
        self._unsettled.pop(pid, None)
        self._stepds.pop(pid, None)
        self._tasks.pop(pid, None)
        if owner := self._known.pop(pid, None):
            del self._by_job[owner.job][pid]
            if not self._by_job[owner.job]:
                del self._by_job[owner.job]
            self._changed()

    def _changed(self) -> None:
        self.version += 1
        self._by_claim.clear()

    def of(self, claim: Claim) -> dict[int, Owner]:
        if (found := self._by_claim.get(claim.id)) is None:
            job = claim.job
            named = {**self._by_job.get(job.id, {}), **self._by_job.get(job.sluid or "", {})}
            found = self._by_claim[claim.id] = {p: o for p, o in named.items() if o.is_job(job)}
        return found

    def tasks_of(self, claim: Claim) -> dict[int, int]:
        return {pid: self._tasks[pid] for pid in self.of(claim) if pid in self._tasks}

    def stepds_of(self, claim: Claim) -> dict[int, Owner]:
        """Those in its cgroup. An allocation may have no other process."""
        return {pid: its for pid, its in self._stepds.items() if its and its.is_job(claim.job)}

    def owner(self, pid: int) -> Owner | None:
        return self._known.get(pid)
