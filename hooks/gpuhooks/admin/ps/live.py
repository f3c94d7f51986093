"""The node's jobs and GPU processes at this moment, from /proc. It needs no sampler and no root."""

from __future__ import annotations

import contextlib
import functools
import os
import pwd
import time
from collections.abc import Mapping, Sequence

from gpuhooks.hardware.survey import Use
from gpuhooks.node.control.public import PublicClaim
from gpuhooks.node.hold import holds
from gpuhooks.slurm import cgroup
from gpuhooks.slurm.membership import HOLD_NAME, MPS_NAME, Snapshot
from gpuhooks.system import proc
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import boot_time

_TICKS = os.sysconf("SC_CLK_TCK")
_KINDS = {HOLD_NAME: "hold", MPS_NAME: "mps"}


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

    def __init__(self, node: str | None) -> None:
        """`node` tells jobs apart where several slurmd share a host."""
        self._node = node
        self._cpu: dict[tuple[int, int], tuple[int, float]] = {}
        self._earlier: dict[tuple[int, int], tuple[int, float]] = {}
        self._snapshot = Snapshot({})

    def in_jobs(self, claims: Mapping[str, PublicClaim], job_id: str | None) -> list[Process]:
        """Begin a look. Return the processes of one job, or of all."""
        self._earlier, self._cpu = self._cpu, {}
        runners = {claim.runner_pid: name for name, claim in claims.items() if claim.runner_pid}
        self._snapshot = snapshot = Snapshot(runners)
        owners = {pid: owner for pid in proc.all_pids() if (owner := snapshot.owner(pid))}
        ids = snapshot.ids_of_sluids()
        ids |= {claim.sluid: name for name, claim in claims.items() if claim.sluid}
        found = []
        for pid, owner in owners.items():
            name = ids.get(owner.job, owner.job)
            here = self._node is None or owner.node in (None, self._node)
            if here and job_id in (None, name, owner.job) and not self._is_our_child(pid):
                with contextlib.suppress(OSError):
                    found.append(self._read(Process(pid, "job", name, owner.step)))
        return found

    def add_gpus(self, processes: list[Process], uses: Sequence[Use], strays: bool) -> None:
        by_pid = {process.pid: process for process in processes}
        for use in uses:
            if use.pid not in by_pid and strays:
                processes.append(by_pid.setdefault(use.pid, Process(use.pid)))
                with contextlib.suppress(OSError):
                    self._read(by_pid[use.pid])
            if use.pid in by_pid:
                by_pid[use.pid].uses.append(use)

    def _is_our_child(self, pid: int) -> bool:
        return self._snapshot.stat(pid).parent == os.getpid()

    def _read(self, process: Process) -> Process:
        pid, now = process.pid, boot_time()
        stat = self._snapshot.stat(pid)
        if stat.zombie:
            raise ProcessLookupError(pid)
        process.uid, process.rss_kib = proc.read_status(pid)
        process.name, process.kind = stat.name, _KINDS.get(stat.name, process.kind)
        argv = proc.read_argv(pid)
        process.command = " ".join(argv) or f"[{stat.name}]"
        if process.kind == "hold" and (terms := holds.terms_in(argv)):
            until = time.strftime("%Y-%m-%d %H:%M", time.localtime(terms.until))
            process.command = f"gpuhooks hold: {terms.memory_mib:,} MiB until {until}"
        key = pid, stat.start_ticks
        ticks, since = self._earlier.get(key, (0, stat.start_ticks / _TICKS))
        self._cpu[key] = stat.cpu_ticks, now
        process.cpu_pct = round(100 * (stat.cpu_ticks - ticks) / max(1, (now - since) * _TICKS), 1)
        return process


def job_memory_bytes(processes: Sequence[Process]) -> dict[str, int | None]:
    """By job id. The first process may have ended by now, or not yet be in the job's cgroup."""
    found: dict[str, int | None] = {}
    tries: dict[str, int] = {}
    for process in processes:
        if (job := process.job_id) and found.get(job) is None and tries.setdefault(job, 0) < 3:
            tries[job] += 1
            found[job] = cgroup.memory_bytes(process.pid)
    return found


@functools.cache
def user_name(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)
