"""Takes out of a job's hours and its waste the time that Slurm does not count as the job's.

That is the time for which it was suspended, and the time that it took to die after its end.
"""

from __future__ import annotations

import copy

from gpuhooks.records.gpu_totals import GpuTotals, Quiet
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import Summary
from gpuhooks.system.data import replace

_ROUNDING_S = 1  # Slurm counts whole seconds
_ACTIVITY = ("util_pct", "mem_util_pct", "sm_active_pct", "tensor_active_pct", "dram_active_pct")


def billed_s(summary: Summary, facts: SlurmFacts | None) -> float | None:
    if summary.duration_s is None or facts is None or facts.elapsed_s is None:
        return summary.duration_s
    # A running job's record is older than Slurm's word, so it may lack some of the suspension.
    seconds = summary.duration_s - ((facts.suspended_s or 0) if facts.state else 0)
    return max(0, min(seconds, facts.elapsed_s + _ROUNDING_S))


def suspended_s(summary: Summary, facts: SlurmFacts | None) -> float | None:
    """Slurm puts the end of a job that is cancelled while suspended at its suspension."""
    if facts is None or facts.suspended_s is None:
        return None
    return round(max(facts.suspended_s, min(_unbilled_s(summary, facts), stopped_s(summary))))


def stopped_s(summary: Summary) -> float:
    return summary.totals.stopped_s if summary.totals else 0


def _unbilled_s(summary: Summary, facts: SlurmFacts | None) -> float:
    return (summary.duration_s or 0) - (billed_s(summary, facts) or 0)


def as_billed(summary: Summary, facts: SlurmFacts | None) -> Summary:
    unbilled_s = _unbilled_s(summary, facts)
    paused_s = min(unbilled_s, suspended_s(summary, facts) or 0)
    return without(summary, paused_s, unbilled_s - paused_s)


def without(summary: Summary, paused_s: float, last_s: float = 0) -> Summary:
    """A copy whose totals lack a pause, and the last seconds."""
    if not (paused_s or last_s) or not summary.totals:
        return summary
    gpus = copy.deepcopy(summary.totals.gpus)
    for seen in gpus.values():
        _take_out(seen, paused_s, last_s, summary.interval_s)
    return replace(summary, totals=replace(summary.totals, gpus=gpus))


def _take_out(seen: GpuTotals, paused_s: float, last_s: float, interval_s: float) -> None:
    quiet_s = last_s - _shorten(seen.quiet, last_s)
    if paused_s:
        # A suspended job keeps its GPUs, so they were quiet. Slurm does not say when that was, so
        # the job gets the benefit of the doubt.
        quiet_s += paused_s
        _shorten(seen.short_quiet, _shorten(seen.quiet, _shorten(seen.long_quiet, paused_s)))
        if seen.long_quiet.seconds < 2 * (interval_s + _ROUNDING_S):
            seen.long_quiet = Quiet()
        seen.longest_quiet_s = min(seen.longest_quiet_s, seen.long_quiet.seconds)
    quiet_s = min(quiet_s, seen.wasted_s)
    seen.wasted_s -= quiet_s
    seen.measured_s = max(seen.wasted_s, seen.measured_s - paused_s - last_s)
    for column in _ACTIVITY:
        if stat := seen.stats.get(column):
            least = stat.sum / stat.peak if stat.peak else 1  # no mean is above its peak
            stat.weight = max(min(least, stat.weight), stat.weight - quiet_s / interval_s)


def _shorten(quiet: Quiet, seconds: float) -> float:
    """Return the seconds that are still to be taken out."""
    for spent in (quiet.holding, quiet.idle):
        if (taken_s := min(seconds, spent.seconds)) > 0:
            spent.add(-taken_s, -spent.joules * taken_s / spent.seconds)
            seconds -= taken_s
    return seconds
