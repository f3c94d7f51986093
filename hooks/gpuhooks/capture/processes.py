"""Finds each job's processes, and keeps their totals."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import psutil

from gpuhooks.control.claims import Claim
from gpuhooks.gpu.telemetry import Reading
from gpuhooks.records.totals import ProcessTotals, Totals
from gpuhooks.slurm.membership import Owner, owner_of, read_stat
from gpuhooks.text import printable

_SETTLES_S = 5.0  # a new process may yet be moved into a job, as by pam_slurm_adopt
_MAX_COMMAND_LINE = 1000


@dataclass
class _Known:
    inode: int  # of /proc/PID, which changes when the number is reused
    first_seen: float
    settled: bool = False
    owner: Owner | None = None


class Owners:
    """Who owns each process on the node. A process is looked into only while it is new."""

    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}

    def scan(self, now: float, runners: Mapping[int, str], on_gpus: Collection[int]) -> None:
        with os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdecimal()}
        earlier, self._known = self._known, {}
        for pid, inode in inodes.items():
            known = earlier.get(pid)
            if known is None or known.inode != inode:
                known = _Known(inode, now)
            if known.owner is None and (not known.settled or pid in on_gpus):
                known.owner = owner_of(pid, runners)
                known.settled = now - known.first_seen > _SETTLES_S
            self._known[pid] = known

    def of(self, claim: Claim) -> dict[int, Owner]:
        owners = ((pid, known.owner) for pid, known in self._known.items())
        return {pid: owner for pid, owner in owners if owner and owner.is_job(claim.job)}

    def exists(self, pid: int) -> bool:
        return pid in self._known


class JobProcesses:
    def __init__(self, claim: Claim, totals: Totals) -> None:
        self._claim, self._totals = claim, totals

    def sample(
        self, pids: Collection[int], readings: Mapping[str, Reading], elapsed_s: float
    ) -> list[dict[str, object]]:
        """Update the totals, and return a row for each process and GPU."""
        on_gpu = {pid for r in readings.values() for pid in r.process_memory_mib or ()}
        ordered = sorted(pids, key=lambda pid: (pid not in on_gpu, pid))
        limit = self._claim.site.max_processes
        self._totals.process_limit_reached |= len(ordered) > limit
        rows = []
        for pid in ordered[:limit]:
            # It may end between being listed and being read.
            with contextlib.suppress(OSError, psutil.Error):
                if process := self._update(pid, elapsed_s):
                    rows += self._rows(process, readings)
        self._trim(elapsed_s)
        return rows

    def _update(self, pid: int, elapsed_s: float) -> ProcessTotals | None:
        stat = read_stat(pid)
        if stat.zombie:
            return None
        live = psutil.Process(pid)
        times, rss_mib = live.cpu_times(), live.memory_info().rss >> 20
        key, name = f"{pid}.{stat.start_ticks}", printable(stat.name)
        process = self._totals.processes.get(key)
        if process is None:
            process = ProcessTotals(pid, "", "", elapsed_s, elapsed_s)
        if process.name != name:  # new, or it has called exec
            job, uid = self._claim.job, live.uids().real
            process.name = name
            process.user = job.user if uid == job.uid else "root" if uid == 0 else str(uid)
            if self._claim.site.command_lines:
                process.command_line = printable(" ".join(live.cmdline()), _MAX_COMMAND_LINE)
        cpu_s = round(times.user + times.system, 2)
        if elapsed_s > process.last_s:
            process.cpu_pct = round(100 * (cpu_s - process.cpu_s) / (elapsed_s - process.last_s), 1)
        process.cpu_s, process.last_s, process.rss_mib = cpu_s, elapsed_s, rss_mib
        process.rss_peak_mib = max(process.rss_peak_mib, rss_mib)
        self._totals.processes[key] = process
        return process

    def _rows(
        self, process: ProcessTotals, readings: Mapping[str, Reading]
    ) -> list[dict[str, object]]:
        pid, rows = process.pid, []
        row: dict[str, object] = {
            name: getattr(process, name) for name in ("pid", "user", "name", "cpu_pct", "rss_mib")
        }
        process.gpu_memory_mib, utils = {}, []
        for uuid, reading in readings.items():
            if not reading.process_memory_mib or pid not in reading.process_memory_mib:
                continue
            memory = process.gpu_memory_mib[uuid] = reading.process_memory_mib[pid]
            util = None
            if reading.process_util_pct is not None:  # it leaves out the idle ones
                utils.append(util := reading.process_util_pct.get(pid, 0))
            process.gpus += [] if uuid in process.gpus else [uuid]
            rows.append({**row, "gpu": uuid, "gpu_memory_mib": memory, "gpu_util_pct": util})
        if known := [mib for mib in process.gpu_memory_mib.values() if mib is not None]:
            process.gpu_memory_peak_mib = max(process.gpu_memory_peak_mib or 0, sum(known))
        if utils:
            process.gpu_util_pct = sum(utils) / len(utils)
            since_s = process.first_s if process.gpu_util_s is None else process.gpu_util_s
            process.gpu_util.add(process.gpu_util_pct, max(0.01, process.last_s - since_s))
            process.gpu_util_s = process.last_s
        return rows or [row]

    def _trim(self, elapsed_s: float) -> None:
        """Over the limit, forget the ended processes that did least."""
        processes = self._totals.processes
        if (excess := len(processes) - self._claim.site.max_processes) > 0:
            self._totals.process_limit_reached = True

            def worth(key: str) -> tuple[bool, bool, float]:
                process = processes[key]
                return bool(process.gpus), process.last_s == elapsed_s, process.cpu_s

            for key in sorted(processes, key=worth)[:excess]:
                del processes[key]
