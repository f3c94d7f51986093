"""Reads the node's meter in a thread. Nothing ever waits for that, since a BMC can hang."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Collection, Sequence

from gpuhooks.hardware.meters.choice import Machine, best_meter
from gpuhooks.hardware.meters.meter import Kind, Meter, Values
from gpuhooks.node.capture import gpu_counters
from gpuhooks.node.capture.job import JobCapture
from gpuhooks.node.capture.meter_windows import CHANGED, Window, Windows
from gpuhooks.records.counter import MODULE
from gpuhooks.records.gpu_totals import Series
from gpuhooks.records.totals import COARSE_S, MeterTotals
from gpuhooks.slurm import cpus
from gpuhooks.slurm.job import Job
from gpuhooks.system.errors import EXPECTED, Failure, report_crash
from gpuhooks.system.layout import Layout

_SILENT = "the meter has not answered"
_GPUS_SOONEST_S, _GPUS_LATEST_S = 1.5, 30.0  # Each reading takes a process, and opens every GPU.


class NodeMeter:
    """Follows the config of the latest job, and gives all the jobs their windows."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._thread: _Thread | None = None
        self._latest_s: float | None = None  # when the youngest job began. None: jobs have changed
        self._told: object = None  # what the jobs have had of the thread

    @property
    def is_reading(self) -> bool:
        return bool(self._thread and self._thread.is_reading)

    def step(self, jobs: Collection[JobCapture], now: float) -> None:
        if not jobs:
            return
        if self._latest_s is None:
            self._latest_s = self._follow(jobs)
        if thread := self._thread:
            if self._told != (news := (thread.kind, thread.error, thread.windows)):
                self._told = news
                self._settle(jobs)
            thread.ask(now, now - self._latest_s)

    def regroup(self, ended: Collection[JobCapture]) -> None:
        """Call it whenever a job has come, gone or changed."""
        self._latest_s = self._told = None
        self._settle(ended)

    def _follow(self, jobs: Collection[JobCapture]) -> float:
        latest = max(jobs, key=lambda job: job.summary.started_boot_s)
        site, thread = latest.claim.site, self._thread
        has_modules = any(gpu.energy_covers == MODULE for job in jobs for gpu in job.summary.gpus)
        machine = Machine(site.simulation, site.simulated_meter, site.acpi_meter, has_modules)
        if thread and (not site.host_energy or thread.machine != machine):
            thread.end()
            thread = self._thread = None
        if site.host_energy and not thread:
            since_s = min(job.summary.started_boot_s for job in jobs)
            self._thread = _Thread(self._layout, machine, latest.claim.job, since_s)
        return latest.summary.started_boot_s

    def _settle(self, jobs: Collection[JobCapture]) -> None:
        if (thread := self._thread) and (kind := thread.kind):
            for job in jobs:
                meter = job.totals.meter or MeterTotals(kind.source, kind.covers, kind.has_cpus)
                job.totals.meter, meter.last_error = meter, thread.error
                meter.node_cpus = meter.node_cpus or _node_cpus(job, thread.slurms_cpus)
                if (meter.source, meter.has_cpus) != (kind.source, kind.has_cpus):
                    meter.problem = CHANGED
                _add_windows(meter, thread.windows, job.summary.started_boot_s)


def _node_cpus(job: JobCapture, slurms_cpus: int | None) -> int | None:
    """Slurm may count cores. `run` and a cpuset count hardware threads."""
    host, of_slurm = job.totals.host, job.claim.job
    if of_slurm.runner_pid or (host and host.cpus and not cpus.cpus_on_node(of_slurm)):
        return os.cpu_count()
    return (slurms_cpus or os.cpu_count()) if host and host.cpus else slurms_cpus


def _add_windows(meter: MeterTotals, windows: Sequence[Window], started_s: float) -> None:
    first = len(windows)
    while first and round(windows[first - 1].until_s - started_s, 3) > meter.until_s:
        first -= 1
    for window in windows[first:]:
        from_s, until_s = (round(at - started_s, 3) for at in (window.from_s, window.until_s))
        is_first, watts = meter.until_s <= meter.from_s, window.watts
        if window.problem and is_first and from_s < 0:  # that was mostly before the job's time
            meter.from_s = meter.until_s = until_s
            continue
        if is_first:
            meter.from_s = meter.until_s = max(meter.until_s, from_s)
            meter.first_w = meter.least_w = meter.most_w = watts
        elif from_s > meter.until_s + COARSE_S:
            meter.problem = (
                meter.problem or f"the meter went unread for {from_s - meter.until_s:,.0f} s"
            )
        meter.problem = meter.problem or window.problem
        meter.joules = round(meter.joules + watts * (until_s - meter.until_s), 3)
        meter.series = series = meter.series or Series(COARSE_S)
        for second in range(math.ceil(meter.until_s), math.ceil(until_s)):
            series.add(second, watts)
        meter.least_w, meter.most_w = min(meter.least_w, watts), max(meter.most_w, watts)
        meter.until_s, meter.last_w = until_s, watts


class _Thread:
    """It ends at once where the node has no meter."""

    def __init__(self, layout: Layout, machine: Machine, job: Job, since_s: float) -> None:
        self._layout, self.machine, self._job, self._since_s = layout, machine, job, since_s
        self.kind: Kind | None = None
        self.slurms_cpus: int | None = None
        self.windows: Sequence[Window] = ()
        self.error: str | None = _SILENT
        self._gpus_error: str | None = None
        self.is_reading = self._is_over = False
        self._due = self._rests_until = self._clock_s = self._age_s = self._gpus_at = 0.0
        self._asked = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def ask(self, now: float, age_s: float) -> None:
        """`age_s` is that of the youngest job."""
        if now >= max(self._due, self._rests_until) and not (self.is_reading or self._is_over):
            # On the grid of the sampler's chores, but never a moment after the first reading.
            self._due = math.floor(now + 0.5) + (self.kind.every_s if self.kind else 1)
            self._clock_s, self._age_s, self.is_reading = now - time.monotonic(), age_s, True
            self._asked.set()

    def end(self) -> None:
        self._is_over = True
        self._asked.set()

    def _run(self) -> None:
        try:
            self._asked.wait()
            if meter := self._find():
                self._follow(meter)
        except Exception as error:
            report_crash(error)
        finally:
            self._is_over, self.is_reading = True, False

    def _find(self) -> Meter | None:
        with contextlib.suppress(*EXPECTED):  # as RAPL is for a user. `doctor` says why.
            return best_meter(self.machine)
        return None

    def _follow(self, meter: Meter) -> None:
        windows = Windows(meter, f"{self._layout.private}/meter.json", self._since_s)
        self.slurms_cpus = cpus.configured_cpus(self._job)
        self.windows, self.kind = windows.closed, meter.kind
        while self._asked.wait() and not self._is_over:
            self._asked.clear()
            try:
                gpus_j = self._gpus_if_due() if meter.kind.has_gpus else {}
                self.machine.refresh()
                windows.add(meter.read(), self._now(), gpus_j)
                self.error, self._rests_until = self._gpus_error, windows.rests_until
            except OSError as error:
                self.error = f"the meter can't be read: {error.strerror}"
            except Failure as error:
                self.error = str(error)
            self.windows, self.is_reading = windows.closed, False

    def _now(self) -> float:
        return self._clock_s + time.monotonic()

    def _gpus_if_due(self) -> Values | None:
        pause_s = _GPUS_LATEST_S if self._gpus_error else min(_GPUS_LATEST_S, self._age_s / 4)
        if (now := self._now()) < self._gpus_at + max(_GPUS_SOONEST_S, pause_s):
            return None
        self._gpus_at, self._gpus_error = now, None
        try:
            return gpu_counters.read(self._layout, self.machine.simulation)
        except Failure as error:
            self._gpus_error = str(error)
            return None
