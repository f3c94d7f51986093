"""One GPU of a job, with what the findings about waste need to know around it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from gpuhooks.records import quiet
from gpuhooks.records.gpu_totals import GpuTotals, Stat
from gpuhooks.records.summary import RUNNING, GpuRecord, Summary

_FULL_PART = 0.85  # of the job's CPUs


@dataclass(frozen=True, eq=False)
class Place:
    node: Summary
    gpu: GpuRecord
    seen: GpuTotals
    cpus: int | None  # that the job was given on this node
    ran_s: float  # on this node, without its Prolog and any suspension
    ended_well: bool  # The job is known to have ended by itself, with exit code 0.

    @property
    def is_running(self) -> bool:
        return self.node.state == RUNNING

    @property
    def is_own(self) -> bool:
        """A job that asked for a part of a GPU may happen to have no neighbour."""
        is_part = self.gpu.mig_uuids or self.node.mps_pct or self.node.shards
        return not is_part and self.seen.share is None

    @cached_property
    def split(self) -> quiet.TimeSplit:
        return quiet.split(self.seen)

    @property
    def fed_s(self) -> float:
        """From the end of its start-up to its last work."""
        return self.split.work_s + self.split.pauses_s

    @cached_property
    def use_pct(self) -> float | None:
        """The mean over `fed_s`."""
        at_work = quiet.use_at_work_pct(self.seen)
        return None if at_work is None else at_work * self.split.work_s / self.fed_s

    def mean(self, column: str) -> float | None:
        return self.seen.stats.get(column, Stat()).mean

    def fills_its_cpus(self, cpus_busy: float | None) -> bool:
        return bool(self.cpus and cpus_busy and cpus_busy >= _FULL_PART * self.cpus)
