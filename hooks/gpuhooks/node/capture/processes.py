"""Keeps the totals of a job's processes, and makes their rows."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Mapping

from gpuhooks.hardware.readings import Reading
from gpuhooks.node.capture import ours
from gpuhooks.node.capture.command_lines import argv_of
from gpuhooks.node.capture.owners import CLOCK_TICKS, Owners
from gpuhooks.node.control.claims import Claim
from gpuhooks.records.rows import cell
from gpuhooks.records.totals import FoldedProcesses, ProcessTotals, Totals
from gpuhooks.system.proc import exists, read_uid
from gpuhooks.system.text import printable

_MAX_COMMAND_LINE = 1000
_MAX_FOLDED_NAMES = 100
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# A process that sleeps and has no GPU, as a shell or srun, is read ever less often, up to this.
_MAX_REST_TICKS, _MAX_REST_S = 15, 15.0


class _Followed:
    __slots__ = ("head", "is_ours", "name", "next_tick", "path", "rest", "start", "totals")

    def __init__(self, pid: int) -> None:
        self.path = f"/proc/{pid}/stat"
        self.totals: ProcessTotals | None = None
        self.start = self.name = b""
        self.head = ""  # of its rows
        self.next_tick = self.rest = 0
        self.is_ours = False  # it is then in no row, and not in the job's totals


class JobProcesses:
    def __init__(self, claim: Claim, totals: Totals, interval_s: float) -> None:
        self._claim, self._totals = claim, totals
        self._followed: dict[int, _Followed] = {}
        self._version, self._tick = -1, 0
        self._max_rest = min(_MAX_REST_TICKS, int(_MAX_REST_S / interval_s))
        self.busiest_cpu_pct, self._runnable = 0.0, 0

    def sample(
        self,
        owners: Owners,
        readings: Mapping[str, Reading],
        unnamed: Collection[str],
        elapsed_s: float,
    ) -> list[str]:
        """Update the totals, and return a row, less its time, for each process and GPU.

        `unnamed` has the GPUs with work that the driver puts down to none of their processes.
        """
        on_gpu = {pid for r in readings.values() for pid in r.process_memory_mib or ()}
        if self._version != owners.version or self._totals.process_limit_reached:
            self._choose(owners, on_gpu)
        rows: list[str] = []
        tick = self._tick = self._tick + 1
        self.busiest_cpu_pct, self._runnable = 0.0, 0
        for pid, followed in self._followed.items():
            if followed.next_tick > tick and pid not in on_gpu:
                continue
            try:
                process = self._update(pid, followed, elapsed_s)
            except (OSError, IndexError):  # it has ended
                owners.forget(pid)
                continue
            if process is None:
                continue
            cpu_pct = process.cpu_pct
            followed.rest = min(self._max_rest, 2 * followed.rest + 1) if cpu_pct == 0 else 0
            followed.next_tick = tick + followed.rest
            if followed.is_ours:
                age_s = elapsed_s - process.first_s
                if pid not in on_gpu and ours.is_slight(process.cpu_s, age_s, process.rss_mib):
                    continue
                followed.is_ours = False
                self._totals.processes[f"{pid}.{int(followed.start)}"] = process
            self.busiest_cpu_pct = max(self.busiest_cpu_pct, cpu_pct or 0)
            row = f"{followed.head},{'' if cpu_pct is None else cpu_pct},{process.rss_mib}"
            if pid in on_gpu or process.gpu_memory_mib:
                on_gpus = _on_gpus(process, readings, unnamed)
                rows += [f"{row},{rest}" for rest in on_gpus or [",,"]]
            else:
                rows.append(f"{row},,,")
        if len(self._totals.processes) > self._claim.site.max_processes:
            self._trim()
        if self._totals.host:
            self._totals.host.runnable = self._runnable
        return rows

    def _choose(self, owners: Owners, on_gpu: set[int]) -> None:
        limit = self._claim.site.max_processes
        if len(known := list(owners.of(self._claim))) > limit:
            for pid in itertools.filterfalse(exists, known):  # one that rests may have ended
                owners.forget(pid)
        self._version, pids = owners.version, sorted(owners.of(self._claim))
        if len(pids) > limit:
            self._totals.process_limit_reached = True
            pids = sorted(pids, key=lambda pid: pid not in on_gpu)[:limit]
        self._followed = {pid: self._followed.get(pid) or _Followed(pid) for pid in pids}

    def _update(self, pid: int, followed: _Followed, elapsed_s: float) -> ProcessTotals | None:
        """This runs for each process and tick, so it reads one file and parses what it must."""
        fd = os.open(followed.path, os.O_RDONLY)
        try:
            name, _, tail = os.read(fd, 1024).rpartition(b")")  # the name may hold ")" too
        finally:
            os.close(fd)
        fields = tail.split(None, 22)
        if fields[0] in b"ZX" and fields[17] in (b"0", b"1"):
            return None
        self._runnable += fields[0] == b"R"
        process = followed.totals
        if process is None:
            key = f"{pid}.{int(fields[19])}"
            process = self._totals.processes.get(key) or ProcessTotals(
                pid, "", "", elapsed_s, elapsed_s
            )
            followed.start = fields[19]
            self._name(process, followed, name, int(fields[1]))
            followed.totals = process
        elif followed.start != fields[19]:  # its number is another's by now
            followed.totals = None
            raise ProcessLookupError(pid)
        elif followed.name != name:  # it has called exec
            self._name(process, followed, name, int(fields[1]))
        cpu_s = (int(fields[11]) + int(fields[12])) / CLOCK_TICKS
        if elapsed_s > process.last_s:
            process.cpu_pct = round(100 * (cpu_s - process.cpu_s) / (elapsed_s - process.last_s), 1)
        process.cpu_s, process.last_s = cpu_s, elapsed_s
        process.rss_mib = rss_mib = int(fields[21]) * _PAGE_BYTES >> 20
        if rss_mib > process.rss_peak_mib:
            process.rss_peak_mib = rss_mib
        return process

    def _name(self, process: ProcessTotals, followed: _Followed, name: bytes, parent: int) -> None:
        job, uid = self._claim.job, read_uid(process.pid)
        process.name = printable(os.fsdecode(name.partition(b"(")[2]))
        process.user = job.user if uid == job.uid else "root" if uid == 0 else str(uid)
        if self._claim.site.command_lines and (argv := argv_of(process.pid)) is not None:
            process.command_line = printable(" ".join(argv), _MAX_COMMAND_LINE)
        followed.name = name
        followed.head = f"{process.pid},{cell(process.user)},{cell(process.name)}"
        key, its_parent = f"{process.pid}.{int(followed.start)}", self._followed.get(parent)
        followed.is_ours = not process.gpus and (
            bool(its_parent and its_parent.is_ours)
            or ours.is_ours(process.pid, process.name, job.slurm_conf)
        )
        if followed.is_ours:
            self._totals.processes.pop(key, None)
        else:
            self._totals.processes[key] = process

    def _trim(self) -> None:
        """Over the limit, keep only the sums of the ended processes that did least."""
        totals, processes = self._totals, self._totals.processes

        def worth(key: str) -> tuple[bool, bool, float]:
            process = processes[key]
            followed = self._followed.get(process.pid)
            return bool(process.gpus), bool(followed and followed.totals is process), process.cpu_s

        for key in sorted(processes, key=worth)[: len(processes) - self._claim.site.max_processes]:
            had_gpu, is_alive, _ = worth(key)
            process = processes.pop(key)
            totals.process_limit_reached |= had_gpu or is_alive
            if is_alive:
                self._followed[process.pid].totals = None
                continue
            has_room = process.name in totals.folded or len(totals.folded) < _MAX_FOLDED_NAMES
            folded = totals.folded.setdefault(process.name if has_room else "", FoldedProcesses())
            folded.count, folded.cpu_s = folded.count + 1, round(folded.cpu_s + process.cpu_s, 2)
            folded.rss_peak_mib = max(folded.rss_peak_mib, process.rss_peak_mib)


def _on_gpus(
    process: ProcessTotals, readings: Mapping[str, Reading], unnamed: Collection[str]
) -> list[str]:
    """Add to the process's GPU totals, and return its rows' last three cells."""
    pid, cells, utils, asked = process.pid, [], [], False
    process.gpu_memory_mib = held = {}
    for uuid, reading in readings.items():
        if not reading.process_memory_mib or pid not in reading.process_memory_mib:
            continue
        memory = held[uuid] = reading.process_memory_mib[pid]
        util: float | str = ""
        named = reading.process_util_pct  # It leaves out the idle ones.
        if named is not None and (named.get(pid) or uuid not in unnamed):
            utils.append(util := named.get(pid, 0))
            process.gpu_util_missed &= not any(named.values())
        elif uuid in unnamed:
            process.gpu_util_missed, process.gpu_util_pct = True, None
        asked |= reading.process_util_asked
        if uuid not in process.gpus:
            process.gpus.append(uuid)
        cells.append(f"{uuid},{'' if memory is None else memory},{util}")
    if known := [mib for mib in held.values() if mib is not None]:
        process.gpu_memory_peak_mib = max(process.gpu_memory_peak_mib or 0, sum(known))
    if utils:
        process.gpu_util_pct = sum(utils) / len(utils)
        since_s = process.first_s if process.gpu_util_s is None else process.gpu_util_s
        process.gpu_util.add(process.gpu_util_pct, max(0.01, process.last_s - since_s))
    if asked:
        process.gpu_util_s = process.last_s
    return cells
