"""Takes the time for which Slurm suspended a job out of its hours and its waste."""

from __future__ import annotations

import copy

from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import Summary
from gpuhooks.records.totals import GpuTotals, Quiet

_ROUNDING_S = 1  # Slurm counts whole seconds
_ACTIVITY = ("util_pct", "mem_util_pct", "sm_active_pct", "tensor_active_pct", "dram_active_pct")


def billed_s(summary: Summary, facts: SlurmFacts | None) -> float | None:
    """The record's length, less what Slurm leaves out of the job's elapsed time."""
    if summary.duration_s is None or facts is None:
        return summary.duration_s
    seconds = max(0, summary.duration_s - (facts.suspended_s or 0))
    if facts.state and facts.elapsed_s is not None:
        return min(seconds, facts.elapsed_s + _ROUNDING_S)
    return seconds


def suspended_s(summary: Summary, facts: SlurmFacts | None) -> float | None:
    """Slurm puts the end of a job that is cancelled while suspended at its suspension."""
    if facts is None or facts.suspended_s is None:
        return None
    unbilled_s = (summary.duration_s or 0) - (billed_s(summary, facts) or 0)
    return round(max(facts.suspended_s, min(unbilled_s, stopped_s(summary))))


def stopped_s(summary: Summary) -> float:
    return summary.totals.stopped_s if summary.totals else 0


def without(summary: Summary, seconds: float) -> Summary:
    """A suspended job keeps its GPUs, so all of that time was counted as quiet."""
    if not seconds or not summary.totals:
        return summary
    summary = copy.deepcopy(summary)
    for seen in summary.totals.gpus.values() if summary.totals else ():
        _take_out(seen, min(seconds, seen.wasted_s), summary.interval_s)
    return summary


def _take_out(seen: GpuTotals, seconds: float, interval_s: float) -> None:
    seen.wasted_s -= seconds
    seen.measured_s -= seconds
    for column in _ACTIVITY:
        if stat := seen.stats.get(column):
            least = stat.sum / stat.peak if stat.peak else 0  # no mean is above its peak
            stat.weight = max(least, stat.weight - seconds / interval_s)
    # Slurm does not say when it was, so the job gets the benefit of the doubt.
    _shorten(seen.quiet, _shorten(seen.long_quiet, seconds))
    if seen.long_quiet.seconds < 2 * (interval_s + _ROUNDING_S):
        seen.long_quiet = Quiet()
    seen.longest_quiet_s = min(seen.longest_quiet_s, seen.long_quiet.seconds)


def _shorten(quiet: Quiet, seconds: float) -> float:
    """Return the seconds that are still to be taken out."""
    for spent in (quiet.holding, quiet.idle):
        if taken_s := min(seconds, spent.seconds):
            spent.add(-taken_s, -spent.joules * taken_s / spent.seconds)
            seconds -= taken_s
    return seconds
