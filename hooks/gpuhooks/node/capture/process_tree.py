"""A job's CPU time and memory from its processes, where no cgroup counts them."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Collection, Mapping

from gpuhooks.node.capture.owners import CLOCK_TICKS
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.proc import read_text

_PAGE_KIB = os.sysconf("SC_PAGE_SIZE") >> 10
# The kernel walks every page for PSS. These are the parts of one CPU that this may take, while the
# job's resident memory changes and while it does not. Copy-on-write leaves that unchanged.
_CHANGING_PART, _STEADY_PART = 0.02, 0.0005
_STEADY_S, _CHANGE = 60.0, 0.03
_MAX_PAUSE_S = 600.0
_SMALL_KIB = 32 * 1024


class _Counts:
    __slots__ = ("own", "reaped", "rss_kib", "start")

    def __init__(self, pid: int) -> None:
        """Raise OSError if the process has gone. A zombie has not: its time is still its own."""
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            fields = os.read(fd, 1024).rpartition(b")")[2].split(None, 22)
        finally:
            os.close(fd)
        if len(fields) < 22:
            raise ProcessLookupError(pid)
        self.own = int(fields[11]) + int(fields[12])
        self.reaped = int(fields[13]) + int(fields[14])  # that of its ended children
        self.start, self.rss_kib = int(fields[19]), int(fields[21]) * _PAGE_KIB


class ProcessTree:
    """An ended process's time passes to whichever one waits for it, so short lives count too."""

    def __init__(self) -> None:
        self._seen: dict[int, _Counts] = {}
        self._starters: set[int] = set()
        self._owed = 0  # ticks that are counted, and that a parent may yet show as its children's

    def read(self, pids: Collection[int], starters: Collection[int]) -> float:
        """Return the CPU seconds since the last call.

        `starters` are no part of the job, but wait for its tasks: a slurmstepd, or `gpuhooks run`.
        """
        before, now = self._seen, {}
        self._starters.update(starters)
        # Parents go first. One that was read after its child might show that child's time again.
        known = sorted(before, key=lambda pid: (before[pid].start, pid))
        for pid in dict.fromkeys([*starters, *known, *sorted(pids)]):
            try:
                counts = _Counts(pid)
            except OSError:
                continue
            if pid in self._starters:
                counts.own = counts.rss_kib = 0
            if pid not in before or before[pid].start == counts.start:
                now[pid] = counts
        own = sum(counts.own for counts in now.values())
        reaped, ended = sum(counts.reaped for counts in now.values()), 0
        for pid, counts in before.items():
            if pid in now:
                own, reaped = own - counts.own, reaped - counts.reaped
            elif pid not in self._starters:
                ended += counts.own + counts.reaped
        # An orphan's time goes to init, so what is not shown by the next reading never will be.
        unseen = reaped - self._owed - ended
        self._seen, self._owed = now, min(ended, max(0, -unseen))
        self._starters.intersection_update(now)
        return (own + max(0, unseen)) / CLOCK_TICKS

    @property
    def counter_s(self) -> float:
        """What a first `read` would have returned, had it come at the time of the last one."""
        return sum(counts.own + counts.reaped for counts in self._seen.values()) / CLOCK_TICKS

    def reaped_s(self, pid: int) -> float:
        return self._seen[pid].reaped / CLOCK_TICKS if pid in self._seen else 0

    @property
    def resident_kib(self) -> dict[int, int]:
        return {pid: counts.rss_kib for pid, counts in self._seen.items() if counts.rss_kib}


class SharedMemory:
    """PSS, in which a page that N processes share counts 1/N for each. A thread reads it."""

    def __init__(self) -> None:
        self._call: Call[tuple[int | None, float]] | None = None
        self._began_s = self._cost_s = 0.0
        self._resident_kib, self._cpu_s = 0, 0.0

    def take(self) -> int | None:
        """The KiB of a reading that has come in since the last call."""
        if not (call := self._call) or not call.done():
            return None
        self._call = None
        kib, self._cost_s = call.result(Deadline(0)) if call.succeeded() else (None, 0)
        if kib is None:
            self._resident_kib = 0
        return kib

    def ask(self, resident_kib: Mapping[int, int], cpu_s: float, elapsed_s: float) -> None:
        """Begin a reading, if one is due."""
        total = sum(resident_kib.values())
        if abs(total - self._resident_kib) > _CHANGE * total:
            pause_s = self._cost_s / _CHANGING_PART
        elif cpu_s == self._cpu_s:  # so nothing has written to a page
            return
        else:
            pause_s = min(elapsed_s / 4, max(_STEADY_S, self._cost_s / _STEADY_PART))
            pause_s = max(min(pause_s, _MAX_PAUSE_S), self._cost_s / _CHANGING_PART)
        if total and not self._call and elapsed_s >= self._began_s + pause_s:
            self._began_s, self._resident_kib, self._cpu_s = elapsed_s, total, cpu_s
            self._call = Call(lambda: (_pss_kib(resident_kib), time.thread_time()))


def _pss_kib(resident_kib: Mapping[int, int]) -> int | None:
    """None if a large process has ended or called exec meanwhile: the others' parts then grew."""
    parts: dict[int, int] = {}
    for pid in resident_kib:
        found = _sizes(pid, "smaps_rollup")
        if "Pss_Anon" in found:
            parts[pid] = found["Pss_Anon"] + found.get("Pss_Shmem", 0)
        elif "Pss" in found:  # before Linux 5.3, mapped files can't be told apart
            parts[pid] = min(found["Pss"], own_kib(pid))
    total = sum(parts.values())
    large = (pid for pid, kib in resident_kib.items() if kib > max(total / 20, _SMALL_KIB))
    is_steady = all(own_kib(pid) > parts.get(pid, 0) / 2 for pid in large)
    return total if parts and is_steady else None


def own_kib(pid: int) -> int:
    """Cheap, and no more than the job needs."""
    found = _sizes(pid, "status")
    return found.get("RssAnon", 0) + found.get("RssShmem", 0)


def _sizes(pid: int, name: str) -> dict[str, int]:
    try:
        text = read_text(pid, name)
    except OSError:  # it has ended, or is another user's
        return {}
    return {key: int(kib) for key, kib in re.findall(r"\n([PR]ss\w*):\s+(\d+) kB", text)}
