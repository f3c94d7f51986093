"""Splits a shared GPU's energy so that the parts add up to its counter.

The counter is cut whenever a job or a process comes or goes, and every few seconds. Each stretch
between two cuts is handed out once: to jobs, as idle, or as unattributed. Every job then there
carries a portion of the last two, so the jobs' records between them hold all of it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gpuhooks.hardware.readings import Reading
from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.records import counter
from gpuhooks.records.gpu_totals import Share


class Use:
    """Who did the work between two cuts, in any one unit."""

    def __init__(self) -> None:
        self.measured: dict[JobGpu, float] = {}
        self.foreign = 0.0
        self.unsplit = 0.0  # an MPS server's, or all where the driver names nobody
        self.present: set[JobGpu] = set()  # those who could have done that


class Meter:
    def __init__(self, now: float) -> None:
        self.members: list[JobGpu] = []  # none, unless the GPU is shared or sliced
        self._counter_mj: int | None = None
        self._floor_w: float | None = None  # the least that it has drawn with no work
        self._at = now
        self._begin()

    def _begin(self) -> None:
        self._integrated_j = self._above_floor_j = self._active_j = self._seconds = 0.0
        self._knows_work = False

    def add(self, now: float, power_w: float | None, busy: bool | None) -> None:
        step_s, self._at = max(0, now - self._at), now
        if power_w and busy is False and power_w < (self._floor_w or power_w + 1):
            self._floor_w = power_w
        if self.members:
            above_j = max(0, (power_w or 0) - (self._floor_w or 0)) * step_s
            self._seconds += step_s
            self._integrated_j += (power_w or 0) * step_s
            self._above_floor_j += above_j
            self._active_j += above_j if busy else 0
            self._knows_work |= busy is not None

    def cut(self, counter_mj: int | None, use: Use, now: float) -> None:
        """Hand out what was drawn since the last cut."""
        joules, before = self._integrated_j, self._counter_mj
        stands_still = counter_mj == before and self._seconds > 1
        is_wrong = any(_is_wrong(job_gpu, counter_mj, now) for job_gpu in self.members)
        if counter_mj is not None and before is not None and counter_mj >= before:
            joules = joules if stands_still or is_wrong else (counter_mj - before) / 1000
        parts = self._parts(use)
        grants = _fractions({job_gpu: job_gpu.grant for job_gpu in self.members})
        own = sum(by_use + by_grant for by_use, by_grant in parts[0].values())
        for job_gpu in self.members:
            share = job_gpu.seen.share = job_gpu.seen.share or Share()
            by_use, by_grant = parts[0].get(job_gpu, (0, 0))
            share.by_use_j += joules * by_use
            share.by_grant_j += joules * by_grant
            share.unattributed_j += joules * parts[1] * grants[job_gpu]
            share.idle_j += joules * max(0, 1 - own - parts[1]) * grants[job_gpu]
            share.until_j = _drawn_j(job_gpu, counter_mj, now)
        self._counter_mj = counter_mj
        self._begin()

    def _parts(self, use: Use) -> tuple[dict[JobGpu, tuple[float, float]], float]:
        """As fractions: each job's by use and by grant, and the unattributed. The rest is idle."""
        members = self.members
        if not self._knows_work and not use.measured and members[0].gpu.mig_share is not None:
            slices = _slices(members)
            rest = 1 - sum(slices.values()) if use.foreign else 0
            return {job_gpu: (0, part) for job_gpu, part in slices.items()}, rest
        measured = {job_gpu: use.measured.get(job_gpu, 0) for job_gpu in members}
        total = sum(measured.values()) + use.foreign + use.unsplit
        if not self._integrated_j:  # too short for a sample
            active = 1.0 if total else 0.0
        elif self._active_j or (self._knows_work and not total):
            active = self._active_j / self._integrated_j
        else:  # the work fell between the samples
            active = self._above_floor_j / self._integrated_j
        unsplit, total = (use.unsplit, total) if total else (1, 1)
        grants = _fractions(
            {job_gpu: job_gpu.grant for job_gpu in members if job_gpu in use.present}
        )
        parts = {
            job_gpu: (active * part / total, active * unsplit / total * grants.get(job_gpu, 0))
            for job_gpu, part in measured.items()
        }
        return parts, active * (use.foreign + (0 if grants else unsplit)) / total

    def regroup(self, job_gpus: Sequence[JobGpu], reading: Reading | None, now: float) -> None:
        """The jobs on the GPU are now these. If it was shared, a cut has just been made."""
        counter_mj = self._counter_mj if self.members else _cut_for(job_gpus, reading)
        for job_gpu in job_gpus:
            if job_gpu not in self.members and (is_shared(job_gpus) or was_shared(job_gpu)):
                self._admit(job_gpu, counter_mj, now)
        # The last to leave also has the moment until its Epilog reads the counter.
        staying = list(job_gpus) or self.members[-1:]
        grants = _fractions({job_gpu: job_gpu.grant for job_gpu in staying})
        is_sliced = bool(staying) and staying[0].gpu.mig_share is not None
        own = _slices(staying) if is_sliced else grants
        for job_gpu in {*self.members, *job_gpus}:
            if share := job_gpu.seen.share:
                share.next_own = own.get(job_gpu, 0)
                share.next_idle = max(0, 1 - sum(own.values())) * grants.get(job_gpu, 0)
                share.is_open = job_gpu in job_gpus and len(job_gpus) > 1
        if not self.members:
            self._counter_mj = counter_mj
            self._begin()
        self.members = list(job_gpus) if is_shared(job_gpus) else []

    def _admit(self, job_gpu: JobGpu, counter_mj: int | None, now: float) -> None:
        """Bring a job up to the cut. What came before is its own if it had the GPU to itself."""
        gpu, drawn_j = job_gpu.gpu, _drawn_j(job_gpu, counter_mj, now)
        if (share := job_gpu.seen.share) is None:
            share = job_gpu.seen.share = Share()
            if gpu.jobs_at_start == 1 and not self.members:
                share.next_own = gpu.mig_share or 1
                share.next_idle = 1 - share.next_own
        share.catch_up(drawn_j)


def is_shared(job_gpus: Sequence[JobGpu]) -> bool:
    return len(job_gpus) > 1 or any(job_gpu.gpu.mig_share is not None for job_gpu in job_gpus)


def was_shared(job_gpu: JobGpu) -> bool:
    """Whether a job that the sampler meets has a neighbour behind it, whom it never saw go."""
    share = job_gpu.seen.share
    return share.is_open if share else job_gpu.gpu.jobs_at_start > 1


def _cut_for(job_gpus: Sequence[JobGpu], reading: Reading | None) -> int | None:
    """Without a new reading of the counter, the last that a Prolog or a cut has made will do."""
    if reading and reading.energy_mj is not None:
        return reading.energy_mj
    return max(
        (
            start_mj + round(1000 * (job_gpu.seen.share or Share()).until_j)
            for job_gpu in job_gpus
            if (start_mj := counter.start(job_gpu.gpu, job_gpu.seen)[0]) is not None
        ),
        default=None,
    )


def _drawn_j(job_gpu: JobGpu, counter_mj: int | None, now: float) -> float:
    """By the whole GPU since this job began. A cut can be from just before that."""
    seen, (start_mj, _) = job_gpu.seen, counter.start(job_gpu.gpu, job_gpu.seen)
    if counter_mj is None or start_mj is None or _is_wrong(job_gpu, counter_mj, now):
        return seen.integrated_j
    return (counter_mj - start_mj) / 1000


def _is_wrong(job_gpu: JobGpu, counter_mj: int | None, now: float) -> bool:
    seen, summary = job_gpu.seen, job_gpu.summary
    if counter_mj is None:
        return False
    if job_gpu.gpu.power_group:  # Its counter has the work of the other GPUs in it.
        return True
    at_s = now - summary.started_boot_s
    problem = counter.problem(job_gpu.gpu, seen, summary.interval_s, counter_mj, at_s)
    # This reading may be an old one. Those of the samples say whether it has really gone back.
    return bool(seen.counter_resets) or problem not in (None, counter.WENT_BACKWARDS)


def _fractions(weights: Mapping[JobGpu, float]) -> dict[JobGpu, float]:
    total = sum(weights.values())
    return {job_gpu: weight / total for job_gpu, weight in weights.items()}


def _slices(job_gpus: Sequence[JobGpu]) -> dict[JobGpu, float]:
    """Each job's part of a sliced GPU. Shards of one slice would come to more than the whole."""
    parts = {job_gpu: job_gpu.gpu.mig_share or 0 for job_gpu in job_gpus}
    return _fractions(parts) if sum(parts.values()) > 1 else parts
