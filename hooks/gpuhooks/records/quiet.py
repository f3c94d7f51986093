"""What became of a job's time on one GPU. Reports, the ledger, `idle` and `top` all ask here.

A GPU is quiet while the driver says that the job does no work on it. Every such second counts,
however short the stretch. Time in which that is not known is neither quiet nor measured.

Pass totals that have been through `suspension`, so that suspended time is left out.
"""

from __future__ import annotations

from collections.abc import Iterable

from gpuhooks.records.gpu_totals import QUIET, GpuTotals, Series, Stat
from gpuhooks.records.summary import GpuRecord, Summary
from gpuhooks.records.totals import Totals
from gpuhooks.system.data import dataclass

_NONE = Stat()


@dataclass(frozen=True)
class TimeSplit:
    """The four add up to the measured time. All but `work_s` is quiet."""

    start_up_s: float  # before the first 10 s of work; all the time of a GPU that never worked
    work_s: float
    pauses_s: float
    tail_s: float  # since the last work


def quiet_s(seen: GpuTotals) -> float:
    return seen.wasted_s


def quiet_pct(gpus: Iterable[tuple[float, GpuTotals]]) -> float | None:
    """Each GPU comes with the job's part of it, which is `energy.weight`."""
    weighed = list(gpus)
    measured_s = sum(weight * seen.measured_s for weight, seen in weighed)
    quiet = sum(weight * quiet_s(seen) for weight, seen in weighed)
    return min(100, 100 * quiet / measured_s) if measured_s else None


def split(seen: GpuTotals) -> TimeSplit:
    quiet = min(quiet_s(seen), seen.measured_s)
    if not seen.worked_s:
        return TimeSplit(quiet, seen.measured_s - quiet, 0, 0)
    tail_s = min(seen.quiet.seconds, quiet)
    start_up_s = min(seen.start_up_s, quiet - tail_s)
    return TimeSplit(start_up_s, seen.measured_s - quiet, quiet - tail_s - start_up_s, tail_s)


def mean_use_pct(gpu: GpuRecord, seen: GpuTotals) -> float | None:
    """The driver gives no utilisation for a MIG device, so its SM activity stands in.

    That of a GPU which is shared in any other way has the other jobs' work in it.
    """
    if (pct := seen.util_mean_pct) is not None or (seen.share and not gpu.mig_uuids):
        return pct
    return seen.stats.get("sm_active_pct", _NONE).mean


def use_at_work_pct(seen: GpuTotals) -> float | None:
    """How busy the job kept the GPU, or its MIG slices, while it was not quiet."""
    work_s = seen.measured_s - quiet_s(seen)
    if work_s <= 0:
        return None

    def at_work(column: str) -> float:
        return (seen.stats.get(column, _NONE).mean or 0) * seen.measured_s / work_s

    # Utilisation is a glance, and can miss the bursts that SM activity has.
    if (use_pct := seen.use_pct.mean) is not None:
        return min(100, max(use_pct, 0 if seen.share else at_work("sm_active_pct")))
    # A record before 0.4 has only the means. Work that they don't show is of unknown size.
    return min(100, max(at_work("util_pct"), 0 if seen.share else at_work("sm_active_pct"))) or None


def unused_s(gpu: GpuRecord, seen: GpuTotals, weight: float) -> float:
    """GPU-seconds that were measured and did no work: the quiet time, and what low use left over.

    `weight` is the job's part of the GPU. Work of unknown size counts as full use.
    """
    use_pct = use_at_work_pct(seen)
    used = weight if use_pct is None else use_pct / 100 * (weight if gpu.mig_uuids else 1)
    return weight * quiet_s(seen) + max(0, weight - used) * max(0, seen.measured_s - quiet_s(seen))


def series(seen: GpuTotals) -> Series | None:
    """The percentage of each stretch that was quiet.

    A record before 0.4 shows only the stretches that had no utilisation at all.
    """
    if QUIET in seen.series or not quiet_s(seen) or not (util := seen.series.get("util_pct")):
        return seen.series.get(QUIET)
    sums = [0.0 if total else 100.0 * count for total, count in zip(util.sums, util.counts)]
    return Series(util.width_s, sums, list(util.counts))


def most_unused(summary: Summary, totals: Totals, for_s: float) -> list[GpuRecord]:
    """The GPUs that have been quiet for so long, if they are over half of those the job can use."""
    usable = [gpu for gpu in summary.gpus if not gpu.withheld]
    unused = [gpu for gpu in usable if totals.quiet_s([gpu.uuid]) >= for_s]
    return unused if 2 * len(unused) > len(usable) else []
