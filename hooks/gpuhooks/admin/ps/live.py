"""The node's jobs and GPU processes at this moment. It needs no sampler and no root."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import psutil

from gpuhooks.admin.processes import OUT_OF_SIGHT, real_uid
from gpuhooks.hardware.survey import Use
from gpuhooks.node.control.public import PublicClaim
from gpuhooks.node.hold.terms import terms_in
from gpuhooks.slurm import cgroup
from gpuhooks.slurm.membership import HOLD_NAME, MPS_NAME, Snapshot
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.proc import read_argv

_TICKS = os.sysconf("SC_CLK_TCK")


@dataclass
class Process:
    """All but the PID is unknown for one that the driver lists and /proc does not."""

    pid: int
    kind: str = "stray"  # job | hold | mps | stray
    job_id: str | None = None
    step: str | None = None
    uid: int | None = None
    name: str | None = None
    command: str | None = None
    cpu_pct: float | None = None
    rss_kib: int | None = None
    uses: list[Use] = field(default_factory=list)


class Watcher:
    """%CPU is over a process's life, as for ps(1), and from the second look on since the last."""

    def __init__(self, node: str | None, is_mps_server: Callable[[int], bool]) -> None:
        """`node` tells jobs apart where several slurmd share a host."""
        self._node, self._is_mps_server = node, is_mps_server
        # The CPU seconds and when they were read, by PID and start time.
        self._cpu: dict[tuple[int, int], tuple[float, float]] = {}
        self._earlier: dict[tuple[int, int], tuple[float, float]] = {}
        self._snapshot = Snapshot({})

    def in_jobs(self, claims: Mapping[str, PublicClaim], job_id: str | None) -> list[Process]:
        """Begin a look. Return the processes of one job, or of all."""
        self._earlier, self._cpu = self._cpu, {}
        runners = {claim.runner_pid: name for name, claim in claims.items() if claim.runner_pid}
        self._snapshot = snapshot = Snapshot(runners)
        owners = {pid: owner for pid in psutil.pids() if (owner := snapshot.owner(pid))}
        ids = snapshot.ids_of_sluids()
        ids |= {claim.sluid: name for name, claim in claims.items() if claim.sluid}
        found = []
        for pid, owner in owners.items():
            name = ids.get(owner.job, owner.job)
            here = self._node is None or owner.node in (None, self._node)
            if here and job_id in (None, name, owner.job) and not self._is_our_child(pid):
                with contextlib.suppress(*OUT_OF_SIGHT):
                    found.append(self._read(Process(pid, "job", name, owner.step)))
        return found

    def add_gpus(self, processes: list[Process], uses: Sequence[Use], strays: bool) -> None:
        by_pid = {process.pid: process for process in processes}
        for use in uses:
            if use.pid not in by_pid and strays:
                processes.append(by_pid.setdefault(use.pid, Process(use.pid)))
                with contextlib.suppress(*OUT_OF_SIGHT):
                    self._read(by_pid[use.pid])
            if use.pid in by_pid:
                by_pid[use.pid].uses.append(use)

    def _is_our_child(self, pid: int) -> bool:
        return self._snapshot.stat(pid).parent == os.getpid()

    def _read(self, process: Process) -> Process:
        stat = self._snapshot.stat(process.pid)
        if stat.zombie:
            raise psutil.ZombieProcess(process.pid)
        running = psutil.Process(process.pid)
        process.uid, process.rss_kib = real_uid(running), running.memory_info().rss >> 10
        process.name = stat.name
        if stat.name == HOLD_NAME:
            process.kind = "hold"
        elif stat.name == MPS_NAME and self._is_mps_server(process.pid):
            process.kind = "mps"
        process.command = _command(process)
        process.cpu_pct = self._cpu_pct(running, stat.start_ticks)
        return process

    def _cpu_pct(self, running: psutil.Process, start_ticks: int) -> float:
        """psutil's start time is on the wall clock and up to a second off, so we go by ticks."""
        key, times = (running.pid, start_ticks), running.cpu_times()
        cpu_s, now = self._cpu[key] = times.user + times.system, boot_time()
        earlier_s, since = self._earlier.get(key, (0, start_ticks / _TICKS))
        return round(100 * max(0.0, cpu_s - earlier_s) / max(1 / _TICKS, now - since), 1)


def _command(process: Process) -> str:
    # psutil's `cmdline` changes carriage returns, and fails once the first thread has ended.
    argv = read_argv(process.pid)
    if process.kind == "hold" and (terms := terms_in(argv)):
        until = time.strftime("%Y-%m-%d %H:%M", time.localtime(terms.until))
        return f"gpuhooks hold: {terms.memory_mib:,} MiB until {until}"
    return " ".join(argv) or f"[{process.name}]"


def job_memory_bytes(processes: Sequence[Process]) -> dict[str, int | None]:
    """By job id. The first process may have ended by now, or not yet be in the job's cgroup."""
    found: dict[str, int | None] = {}
    tries: dict[str, int] = {}
    for process in processes:
        if (job := process.job_id) and found.get(job) is None and tries.setdefault(job, 0) < 3:
            tries[job] += 1
            found[job] = cgroup.memory_bytes(process.pid)
    return found
