"""Gives a job's readings to its governor, and has a helper carry out what that chooses."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping

from gpuhooks.hardware.readings import Reading
from gpuhooks.node.capture.job import JobCapture
from gpuhooks.node.capture.sampled_gpu import SampledGpu
from gpuhooks.node.control import governed
from gpuhooks.node.control.claims import Claims
from gpuhooks.node.governor.governor import Governor
from gpuhooks.node.governor.progress import sample_of
from gpuhooks.policy.plan import Governing
from gpuhooks.records.governor import SHARED, STOPPED, UNREAD, UNSET, Receipt
from gpuhooks.records.host_energy import BELOW_THE_GPUS, share_of
from gpuhooks.records.summary import GOVERNOR
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import boot_time

_LEASE_S = 10.0  # beyond the slot's end
_MOST_FAILURES, _REST_WINDOWS = 3, 120  # After so many in a row, it leaves the clock alone so long.


class JobGovernor:
    """Its times are since boot. The wall clock is read once, so that a step of it harms nothing."""

    def __init__(
        self, claims: Claims, job: JobCapture, terms: Governing, start_helper: Callable[..., None]
    ) -> None:
        self._claims, self._job, self._terms, self._start_helper = claims, job, terms, start_helper
        now, of_slurm = boot_time(), job.claim.job
        self._to_unix_s = time.time() - now
        receipt = job.totals.governor = job.totals.governor or Receipt(100 * terms.slowdown)
        job_id = of_slurm.het_leader or of_slurm.id
        self._governor = Governor(terms, job_id, receipt, now + self._to_unix_s)
        self._write_off_the_unwatched(now)
        self._asked: int | None = None
        self._is_set, self._failures, self._rest_until = self._has_landed(), 0, 0.0
        self._ask_again_at, self._patience_s = now, terms.window_s
        self._keep(now)

    @property
    def due(self) -> float:
        return self._governor.due - self._to_unix_s

    def take(
        self, now: float, readings: Mapping[str, Reading], sampled: Mapping[str, SampledGpu]
    ) -> None:
        uuids, governor = self._terms.gpus, self._governor
        ours = [readings[uuid] for uuid in uuids if uuid in readings]
        module_w = [
            r.module_power_w - (r.values.get("power_w") or 0) for r in ours if r.module_power_w
        ]
        tick = sample_of([r.values for r in ours], self._terms.top_mhz, self._host_w(sum(module_w)))
        if not self._job.claim.governing:
            governor.doubt(now + self._to_unix_s, STOPPED)
        elif any(sampled[uuid].has_others for uuid in uuids if uuid in sampled):
            governor.doubt(now + self._to_unix_s, SHARED)
        elif now < self._rest_until:
            governor.doubt(now + self._to_unix_s, UNSET)
        elif tick and len(ours) == len(uuids) and self._is_set:
            governor.take(now + self._to_unix_s, tick)
        else:
            governor.missed(now + self._to_unix_s, UNREAD if self._is_set else UNSET)

    def _host_w(self, modules_w: float) -> float | None:
        """Besides its GPUs' boards, a job has its modules' CPUs and its part of the rest."""
        meter = self._job.totals.meter
        if not meter or (meter.has_cpus and modules_w) or meter.problem == BELOW_THE_GPUS:
            return modules_w or None
        summary = replace(self._job.summary, totals=self._job.totals)
        return modules_w + max(0, meter.last_w) * (share_of(summary, meter) or 0) or None

    def step(self, now: float) -> None:
        governor, is_due = self._governor, now >= self.due
        if not self._is_set and self._has_landed():
            self._is_set = True
            governor.changed(now + self._to_unix_s)
        governor.advance(now + self._to_unix_s)
        is_new = governor.clock_mhz != self._asked
        if is_new and self._asked:
            self._failures = self._failures + 1 if governor.receipt.state == UNSET else 0
            if self._failures >= _MOST_FAILURES:
                self._rest_until = now + _REST_WINDOWS * self._terms.window_s
        if is_new or is_due:
            self._asked = governor.clock_mhz
            self._keep(now)
        if is_new:
            self._is_set, self._ask_again_at, self._patience_s = False, now, self._terms.window_s
        elif self._is_set and is_due and not self._has_landed():  # a hook has taken it back
            self._is_set = False
        if not self._is_set and now >= self._ask_again_at:
            self._start_helper("govern", self._job.claim.id)
            self._ask_again_at, self._patience_s = now + self._patience_s, 2 * self._patience_s

    def _keep(self, now: float) -> None:
        self._governor.describe()
        self._governor.receipt.until_s = round(now - self._job.summary.started_boot_s, 3)
        # If the job has ended, or /run is full, the clock is not set.
        with contextlib.suppress(OSError):
            until = self.due + _LEASE_S
            governed.choose(self._claims.layout, self._job.claim.id, self._asked, until)

    def close(self, now: float) -> None:
        self._governor.finish(now + self._to_unix_s)
        self._asked = None
        self._keep(now)

    def _write_off_the_unwatched(self, now: float) -> None:
        """Whatever was locked since the last receipt of a sampler that died."""
        summary, since_s = self._job.summary, self._governor.receipt.until_s
        gpus = [gpu for gpu in summary.gpus if gpu.uuid in self._terms.gpus]
        power_w = self._governor.receipt.reference_w or sum(g.power_default_w or 0 for g in gpus)
        timeline = gpus[0].timeline if gpus else []
        ends_s = [*(entry.at_s for entry in timeline[1:]), now - summary.started_boot_s]
        for entry, end_s in zip(timeline, ends_s):
            if entry.sources.get("clock") == GOVERNOR and entry.clock_min_mhz and end_s > since_s:
                seconds = end_s - max(entry.at_s, since_s)
                self._governor.write_off(seconds, entry.clock_min_mhz, power_w)

    def _in_force(self) -> set[int | None]:
        lines = (gpu.timeline for gpu in self._job.summary.gpus if gpu.uuid in self._terms.gpus)
        last = (timeline[-1] for timeline in lines if timeline)
        return {e.clock_mhz if e.sources.get("clock") == GOVERNOR else None for e in last} or {None}

    def _has_landed(self) -> bool:
        """A lock that could not be lifted is in no timeline, but leaves its GPU dirty."""
        return self._in_force() == {self._asked} and {*self._terms.gpus}.isdisjoint(
            self._claims.journals.dirty()
        )
