"""Keeps the totals of a job's CPUs and host memory: from its cgroup, else from its processes."""

from __future__ import annotations

import itertools
import math
import os
import threading
import time

from gpuhooks.node.capture.owners import Owners
from gpuhooks.node.capture.process_tree import ProcessTree, SharedMemory, own_kib
from gpuhooks.node.control.claims import Claim
from gpuhooks.records.efficiency import host_gap_limit_s
from gpuhooks.records.gpu_totals import SERIES_LENGTH, Series
from gpuhooks.records.summary import Summary
from gpuhooks.records.totals import HostTotals, Totals
from gpuhooks.slurm import cgroup
from gpuhooks.slurm.cgroup import CPU, CPUSET, MEMORY
from gpuhooks.slurm.cpus import cpus_on_node
from gpuhooks.slurm.membership import Owner

_CGROUP, _PROCESSES = "cgroup", "processes"
_EVERY_S, _PROCESSES_EVERY_S = 3.0, 4.0  # A young job is read at each tick.
_SELDOM_S = 10.0  # for the limit, and for what the kernel remembers
_S_A_PROCESS = 0.02  # between readings that go through all the processes
_ALONE = 1.03  # With no more than this times its largest process, a job needs no PSS.
_MAX_TASKS = 16  # whose end is waited for at one time
_MAX_STEPS = 8  # in which the cgroups are looked for


class JobHost:
    def __init__(self, claim: Claim, summary: Summary, totals: Totals) -> None:
        self._claim, self._totals = claim, totals
        self._interval_s, self._prolog_s = summary.interval_s, summary.prolog_s
        self._host = host = totals.host = totals.host or HostTotals()
        host.node_cpus, host.cpus = os.cpu_count(), host.cpus or cpus_on_node(claim.job)
        self._lock = threading.Lock()  # a task's end is read in another thread
        self._tree, self._shared = ProcessTree(), SharedMemory()
        self._tree_is_new = True
        self._pids: dict[int, Owner] = {}
        self._starters: set[int] = set()
        self._watched: set[int] = set()
        self._version = -1
        self._pss_kib = self._largest_kib = 0
        self._largest = 0, 0  # its PID, and its resident KiB
        self._due_s = self._seldom_s = 0.0
        self._busy_from = host.last_s, host.cpu_s or 0.0
        self._began: float | None = None  # the job's start on the monotonic clock

    def sample(self, owners: Owners, elapsed_s: float) -> None:
        is_due = elapsed_s >= self._due_s
        if not is_due and self._version == owners.version:
            return
        with self._lock:
            self._began = time.monotonic() - elapsed_s
            has_changed = self._version != owners.version and self._follow(owners)
            if is_due or (has_changed and CPU not in self._host.cgroups):
                closely = elapsed_s >= self._seldom_s
                if closely or has_changed:
                    self._find_cgroups(owners)
                self._read(elapsed_s, closely=closely)

    def finish(self) -> None:
        self._read_now()
        with self._lock:
            self._began = None

    def _read_now(self) -> None:
        with self._lock:
            if self._began is not None:
                # A task that ends between its parent's reading and its own shows in the next.
                for _ in range(1 if CPU in self._host.cgroups else 2):
                    self._read(round(time.monotonic() - self._began, 3), closely=True)

    def _follow(self, owners: Owners) -> bool:
        """Return whether a task has begun."""
        self._version, self._pids = owners.version, owners.of(self._claim)
        tasks = owners.tasks_of(self._claim)
        self._starters = set(tasks.values()).difference(self._pids)
        self._watched.intersection_update(tasks)
        # The eldest first: a batch script ends last.
        new = [pid for pid in tasks if pid not in self._watched][: _MAX_TASKS - len(self._watched)]
        for pid in new:
            owners.task_ends.watch(pid, self._read_now)
        self._watched.update(new)
        return bool(new)

    def _find_cgroups(self, owners: Owners) -> None:
        """Under v1 a step may be in only some of them. Their paths hold for every later step."""
        host = self._host
        if CPU in host.cgroups and MEMORY in host.cgroups:
            return
        placed = {**owners.stepds_of(self._claim), **self._pids}
        by_step = {owner.step: pid for pid, owner in placed.items() if owner.by == _CGROUP}
        for pid in itertools.islice(by_step.values(), _MAX_STEPS):
            host.cgroups = {**cgroup.files_of(self._claim.job, pid), **host.cgroups}
        if host.cpus is None and CPUSET in host.cgroups:
            host.cpus = cgroup.cpu_count(host.cgroups[CPUSET])

    def _read(self, elapsed_s: float, *, closely: bool) -> None:
        host = self._host
        elapsed_s = max(elapsed_s, host.last_s)
        host.unmeasured_s += self._gap_s(elapsed_s)
        cpu, memory = host.cgroups.get(CPU), host.cgroups.get(MEMORY)
        pause_s = min(_EVERY_S if cpu else _PROCESSES_EVERY_S, elapsed_s / SERIES_LENGTH / 2)
        gained_s = 0.0
        if not (cpu and memory):
            gained_s = self._tree.read(self._pids, self._starters)
            pause_s = min(_SELDOM_S, max(pause_s, _S_A_PROCESS * len(self._pids)))
        if cpu:
            self._add_cgroups_cpu(cpu, elapsed_s)
        else:
            self._add_processes_cpu(gained_s, elapsed_s)
        if not memory:
            self._add_processes_memory(elapsed_s)
        elif self._add_cgroups_memory(memory) and (closely or host.memory_upper_mib is None):
            self._add_kernels_memory(memory)
        self._add_to_series(elapsed_s)
        host.last_s, self._due_s = elapsed_s, elapsed_s + pause_s - self._interval_s / 2
        if closely:
            self._seldom_s = elapsed_s + min(_SELDOM_S, elapsed_s / 4)

    def _add_cgroups_cpu(self, path: str, elapsed_s: float) -> None:
        """Where no step keeps it alive, a job's cgroup ends with each step and starts anew at 0."""
        host = self._host
        inode, counter_s = cgroup.cpu_time(path) or (None, 0.0)
        stepds, before = cgroup.stepd_times(path), host.stepd_counters_s
        own_s = counter_s - sum(stepds.values())
        if host.cpu_source != _CGROUP:
            # A first reading comes late for a job that began under a release without them.
            if not cgroup.outlives_steps(path) and self._has_lost_time(elapsed_s):
                own_s = 0
            host.cpu_source, host.cpu_s = _CGROUP, max(host.cpu_s or 0, round(own_s, 6))
        elif inode and inode == host.cpu_inode and counter_s >= host.cpu_counter_s:
            self._add_cpu(own_s - host.cpu_counter_s + sum(before.get(at, 0) for at in stepds))
        elif not self._has_lost_time(elapsed_s):
            self._add_cpu(own_s)
        host.cpu_inode, host.cpu_counter_s, host.stepd_counters_s = inode, counter_s, stepds

    def _add_processes_cpu(self, gained_s: float, elapsed_s: float) -> None:
        host, runner = self._host, self._claim.job.runner_pid
        if not self._tree_is_new:
            self._add_cpu(gained_s)
        elif host.cpu_source:  # an earlier sampler has counted some of it
            # If they show less than before, a step has ended and has taken its time with it.
            if gained_s >= host.cpu_counter_s or not self._has_lost_time(elapsed_s):
                self._add_cpu(max(0, gained_s - host.cpu_counter_s))
        elif self._pids:
            # What `gpuhooks run` has waited for so far is its Prolog.
            gained_s -= self._tree.reaped_s(runner) if runner else 0
            self._add_cpu(0 if self._has_lost_time(elapsed_s) else gained_s)
        elif runner or elapsed_s < _SELDOM_S or self._has_used_a_gpu():
            return  # it may be too quick for us, or out of our sight
        else:
            self._add_cpu(0)
        self._tree_is_new = False
        host.cpu_source, host.cpu_counter_s = _PROCESSES, self._tree.counter_s

    def _has_used_a_gpu(self) -> bool:
        return any(gpu.worked_s for gpu in self._totals.gpus.values())

    def _add_cpu(self, seconds: float) -> None:
        self._host.cpu_s = round(max(0, (self._host.cpu_s or 0) + seconds), 6)

    def _gap_s(self, elapsed_s: float) -> float:
        seconds = elapsed_s - max(self._host.last_s, self._prolog_s)
        return seconds if seconds > host_gap_limit_s(self._interval_s) else 0

    def _has_lost_time(self, elapsed_s: float) -> bool:
        """For a counter that may have ended. After a gap, nobody knows how far it got."""
        if gap_s := self._gap_s(elapsed_s):
            self._host.cpu_lost_s += gap_s
            self._busy_from = elapsed_s, self._host.cpu_s or 0
        return bool(gap_s)

    def _add_cgroups_memory(self, path: str) -> bool:
        """Return whether the cgroup is there."""
        host = self._host
        if (needed := cgroup.needed_bytes(path)) is None:
            host.memory_mib = 0
            return False
        self._add_memory(needed >> 20, _CGROUP)
        host.memory_readings += 1
        host.memory_with_cache_peak_mib = _higher(
            host.memory_with_cache_peak_mib, cgroup.count(path)
        )
        return True

    def _add_kernels_memory(self, path: str) -> None:
        host = self._host
        host.memory_upper_mib = _higher(host.memory_upper_mib, cgroup.peak_bytes(path))
        if limit := cgroup.limit_bytes(path):
            host.memory_limit_mib = limit >> 20
        if kills := cgroup.oom_kills(path):
            host.oom_kills += sum(
                max(0, n - host.oom_counters.get(at, 0)) for at, n in kills.items()
            )
            host.oom_counters = kills

    def _add_processes_memory(self, elapsed_s: float) -> None:
        host, resident = self._host, self._tree.resident_kib
        if (kib := self._shared.take()) is not None:
            self._pss_kib = kib
            host.memory_readings += 1
            self._add_memory(kib >> 10, _PROCESSES)
        if not resident:
            if host.cpu_source == _PROCESSES or host.memory_source:
                self._add_memory(0, _PROCESSES)
            return
        # Between PSS's readings, the largest process alone shows a rise, and all together a fall.
        largest = max(resident, key=resident.__getitem__)
        if (total_kib := sum(resident.values())) > _ALONE * resident[largest]:
            self._shared.ask(resident, self._tree.counter_s, elapsed_s)
        else:
            self._pss_kib, host.memory_readings = 0, host.memory_readings + 1
        kib = min(self._pss_kib, total_kib)
        if self._largest != (largest, resident[largest]):
            self._largest, self._largest_kib = (largest, resident[largest]), own_kib(largest)
        self._add_memory(max(kib, self._largest_kib) >> 10, _PROCESSES)

    def _add_memory(self, mib: int, source: str) -> None:
        host = self._host
        host.memory_mib, host.memory_source = mib, source
        host.memory_peak_mib = max(host.memory_peak_mib or 0, mib)

    def _add_to_series(self, elapsed_s: float) -> None:
        host, (from_s, from_cpu_s) = self._host, self._busy_from
        if host.cpu_s is None or (seconds := elapsed_s - from_s) < self._interval_s / 2:
            return
        self._busy_from = elapsed_s, host.cpu_s
        # A process that is found late brings all its time at once.
        busy = min(max(0, host.cpu_s - from_cpu_s) / seconds, host.node_cpus or math.inf)
        host.cpus_busy, whole = round(busy, 3), math.ceil(round(busy, 1))
        host.busy_s[whole] = round(host.busy_s.get(whole, 0) + seconds, 3)
        for name, value in (("cpus_busy", host.cpus_busy), ("memory_mib", host.memory_mib)):
            if value is not None:
                series = host.series.get(name) or Series(self._interval_s)
                host.series[name] = series
                series.add(elapsed_s, value)


def _higher(mib: int | None, size: int | None) -> int | None:
    return mib if size is None else max(mib or 0, math.ceil(size / 2**20))
