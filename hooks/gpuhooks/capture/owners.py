"""Who owns each process on the node. A process is looked into only while it is new."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping

from gpuhooks.capture.reader import Every
from gpuhooks.control.claims import Claim
from gpuhooks.deadline import boot_time
from gpuhooks.slurm.membership import Owner, Snapshot, all_pids

_SETTLES_S = 5.0  # a new process may yet be moved into a job, as by pam_slurm_adopt
_FEW = 32  # new numbers, which it is cheaper to try than to list /proc
CLOCK_TICKS = os.sysconf("SC_CLK_TCK")


class Owners:
    def __init__(self) -> None:
        self.version = 0  # goes up whenever a job gains or loses a process
        self._known: dict[int, Owner | None] = {}
        self._by_job: dict[str, dict[int, Owner]] = {}
        self._by_claim: dict[str, dict[int, Owner]] = {}
        self._unsettled: set[int] = set()
        self._on_gpus: set[int] = set()
        self._listing = Every(30)
        self._last_pid = 0
        self._loadavg: int | None = None
        with contextlib.suppress(OSError):
            self._loadavg = os.open("/proc/loadavg", os.O_RDONLY)

    def refresh(self, now: float, runners: Mapping[int, str], on_gpus: set[int]) -> None:
        """The kernel says which number it gave out last: while that stands, nothing is new."""
        before, last = self._last_pid, self._read_last_pid()
        self._last_pid, arrived = last, on_gpus - self._on_gpus
        self._on_gpus |= arrived
        look: set[int] = self._unsettled | {pid for pid in arrived if not self._known.get(pid)}
        if self._listing.due(now) or not (last and 0 <= last - before <= _FEW):
            pids = set(all_pids())
            reused = [pid for pid in pids if _between(before, pid, last)] if before else []
            self._forget_all([*(self._known.keys() - pids), *reused])
            look |= pids - self._known.keys()
            look |= {pid for pid in on_gpus if not self._known.get(pid)}
            self._on_gpus = set(on_gpus)
        elif last > before:
            self._forget_all(range(before + 1, last + 1))
            look.update(filter(_is_process, range(before + 1, last + 1)))
        if look:
            self._look_into(look, Snapshot(runners))

    def _read_last_pid(self) -> int:
        """0 where the kernel is a sandbox that does not say."""
        try:
            return int(os.pread(self._loadavg or -1, 128, 0).split()[-1])
        except (OSError, ValueError, IndexError):
            return 0

    def _look_into(self, pids: Collection[int], snapshot: Snapshot) -> None:
        self._unsettled, born_after = set(), (boot_time() - _SETTLES_S) * CLOCK_TICKS
        for pid in pids:
            try:
                is_young = snapshot.stat(pid).start_ticks > born_after
            except OSError:
                self.forget(pid)
                continue
            owner = self._known[pid] = snapshot.owner(pid)
            if owner:
                self._by_job.setdefault(owner.job, {})[pid] = owner
                self._changed()
            elif is_young:
                self._unsettled.add(pid)

    def _forget_all(self, pids: Iterable[int]) -> None:
        for pid in pids:
            self.forget(pid)

    def forget(self, pid: int) -> None:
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

    def owner(self, pid: int) -> Owner | None:
        return self._known.get(pid)


def _between(before: int, pid: int, last: int) -> bool:
    """Whether this number has been given out since, counting on past the kernel's highest."""
    return before < pid <= last if before <= last else pid > before or pid <= last


def _is_process(pid: int) -> bool:
    """Threads take numbers too, and /proc answers for them."""
    try:
        with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
            return b"\nTgid:\t%d\n" % pid in file.read(512)
    except OSError:
        return False
