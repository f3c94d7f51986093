"""Splits a shared GPU's energy so that the parts add up to its counter.

The counter is cut whenever a job or a process comes or goes, and every few seconds. Each stretch
between two cuts is handed out once: to jobs, as idle, or as unattributed. Every job then there
carries a portion of the last two, so the jobs' records between them hold all of it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gpuhooks.hardware.nvidia.telemetry import Reading
from gpuhooks.node.capture.job_gpu import JobGpu
from gpuhooks.records.totals import Share


class Use:
    """Who did the work between two cuts, in any one unit."""

    def __init__(self) -> None:
        self.measured: dict[JobGpu, float] = {}
        self.strangers = 0.0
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

    def cut(self, counter_mj: int | None, use: Use) -> None:
        """Hand out what was drawn since the last cut."""
        joules, before = self._integrated_j, self._counter_mj
        stands_still = counter_mj == before and self._seconds > 1
        if counter_mj is not None and before is not None and counter_mj >= before:
            joules = joules if stands_still else (counter_mj - before) / 1000
        parts = self._parts(use)
        grants = _fractions({tenant: tenant.grant for tenant in self.members})
        own = sum(by_use + by_grant for by_use, by_grant in parts[0].values())
        for tenant in self.members:
            share = tenant.seen.share = tenant.seen.share or Share()
            by_use, by_grant = parts[0].get(tenant, (0, 0))
            share.by_use_j += joules * by_use
            share.by_grant_j += joules * by_grant
            share.unattributed_j += joules * parts[1] * grants[tenant]
            share.idle_j += joules * max(0, 1 - own - parts[1]) * grants[tenant]
            share.until_j = _drawn_j(tenant, counter_mj)
        self._counter_mj = counter_mj
        self._begin()

    def _parts(self, use: Use) -> tuple[dict[JobGpu, tuple[float, float]], float]:
        """As fractions: each job's by use and by grant, and the unattributed. The rest is idle."""
        members = self.members
        if not self._knows_work and not use.measured and members[0].gpu.mig_share is not None:
            slices = _slices(members)
            rest = 1 - sum(slices.values()) if use.strangers else 0
            return {tenant: (0, part) for tenant, part in slices.items()}, rest
        measured = {tenant: use.measured.get(tenant, 0) for tenant in members}
        total = sum(measured.values()) + use.strangers + use.unsplit
        if not self._integrated_j:  # too short for a sample
            active = 1.0 if total else 0.0
        elif self._active_j or (self._knows_work and not total):
            active = self._active_j / self._integrated_j
        else:  # the work fell between the samples
            active = self._above_floor_j / self._integrated_j
        unsplit, total = (use.unsplit, total) if total else (1, 1)
        grants = _fractions({tenant: tenant.grant for tenant in members if tenant in use.present})
        parts = {
            tenant: (active * part / total, active * unsplit / total * grants.get(tenant, 0))
            for tenant, part in measured.items()
        }
        return parts, active * (use.strangers + (0 if grants else unsplit)) / total

    def regroup(self, tenants: Sequence[JobGpu], reading: Reading | None) -> None:
        """The jobs on the GPU are now these. If it was shared, a cut has just been made."""
        counter_mj = self._counter_mj if self.members else _cut_for(tenants, reading)
        for tenant in tenants:
            if tenant not in self.members and (is_shared(tenants) or was_shared(tenant)):
                self._admit(tenant, counter_mj)
        # The last to leave also has the moment until its Epilog reads the counter.
        staying = list(tenants) or self.members[-1:]
        grants = _fractions({tenant: tenant.grant for tenant in staying})
        is_sliced = bool(staying) and staying[0].gpu.mig_share is not None
        own = _slices(staying) if is_sliced else grants
        for tenant in {*self.members, *tenants}:
            if share := tenant.seen.share:
                share.next_own = own.get(tenant, 0)
                share.next_idle = max(0, 1 - sum(own.values())) * grants.get(tenant, 0)
                share.is_open = tenant in tenants and len(tenants) > 1
        if not self.members:
            self._counter_mj = counter_mj
            self._begin()
        self.members = list(tenants) if is_shared(tenants) else []

    def _admit(self, tenant: JobGpu, counter_mj: int | None) -> None:
        """Bring a job up to the cut. What came before is its own if it had the GPU to itself."""
        gpu, drawn_j = tenant.gpu, _drawn_j(tenant, counter_mj)
        if (share := tenant.seen.share) is None:
            share = tenant.seen.share = Share()
            if gpu.jobs_at_start == 1 and not self.members:
                share.next_own = gpu.mig_share or 1
                share.next_idle = 1 - share.next_own
        share.catch_up(drawn_j)


def is_shared(tenants: Sequence[JobGpu]) -> bool:
    return len(tenants) > 1 or any(tenant.gpu.mig_share is not None for tenant in tenants)


def was_shared(tenant: JobGpu) -> bool:
    """Whether a job that the sampler meets has a neighbour behind it, whom it never saw go."""
    share = tenant.seen.share
    return share.is_open if share else tenant.gpu.jobs_at_start > 1


def _cut_for(tenants: Sequence[JobGpu], reading: Reading | None) -> int | None:
    """Without a new reading of the counter, the last that a Prolog or a cut has made will do."""
    if reading and reading.energy_mj is not None:
        return reading.energy_mj
    return max(
        (
            tenant.gpu.energy_start_mj + round(1000 * (tenant.seen.share or Share()).until_j)
            for tenant in tenants
            if tenant.gpu.energy_start_mj is not None
        ),
        default=None,
    )


def _drawn_j(tenant: JobGpu, counter_mj: int | None) -> float:
    """By the whole GPU since this job began. A cut can be from just before that."""
    start_mj, seen = tenant.gpu.energy_start_mj, tenant.seen
    if counter_mj is None or start_mj is None or seen.counter_resets:
        return seen.integrated_j
    return (counter_mj - start_mj) / 1000


def _fractions(weights: Mapping[JobGpu, float]) -> dict[JobGpu, float]:
    total = sum(weights.values())
    return {tenant: weight / total for tenant, weight in weights.items()}


def _slices(tenants: Sequence[JobGpu]) -> dict[JobGpu, float]:
    """Each job's part of a sliced GPU. Shards of one slice would come to more than the whole."""
    parts = {tenant: tenant.gpu.mig_share or 0 for tenant in tenants}
    return _fractions(parts) if sum(parts.values()) > 1 else parts
