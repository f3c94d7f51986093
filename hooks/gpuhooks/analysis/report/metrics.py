"""The work that a job says it did, and its efficiency. Amounts add up, and rates don't."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence

from gpuhooks.analysis.report.model import Metric, Phase
from gpuhooks.analysis.report.phase_marks import Marked, Timed
from gpuhooks.records.gpu_totals import Stat
from gpuhooks.records.marks import Mark


def rate_names(timeline: Iterable[Timed], problems: list[str]) -> set[str]:
    """A name that is a rate in any mark is one throughout: a sum with a rate in it is nonsense."""
    given = {(name, mark.is_rate(name)) for _, _, mark in timeline for name in mark.metrics}
    rates = {name for name, is_rate in given if is_rate}
    mixed = sorted(name for name in rates if (name, False) in given)
    problems += [f"{name} is both an amount and a rate, and counts as a rate" for name in mixed]
    return rates


def of_phase(phase: Marked, rates: set[str], joules: float | None) -> dict[str, Metric]:
    """A rate holds for the span in which it was marked, however many ranks marked it there."""
    starts, seconds = [start for start, _ in phase.spans], phase.seconds
    by_span: dict[tuple[str, int], Stat] = {}
    means: dict[str, Stat] = {}
    for time, _, mark in phase.marks:
        for name in rates.intersection(mark.metrics):
            value, mean = mark.metrics[name] / _count(mark, name), means.setdefault(name, Stat())
            if fold := mark.fold:
                # One with no spans has only metrics, of spans that another fold counts.
                each_s = fold.open_s / fold.spans if fold.spans else seconds / phase.times
                mean.add(value, each_s * min(fold.spans or phase.times, _count(mark, name)))
            elif starts:
                at = max(0, bisect.bisect_right(starts, time) - 1)
                by_span.setdefault((name, at), Stat()).add(value)
    for (name, at), ranks in by_span.items():
        means[name].add(ranks.mean or 0, phase.spans[at][1] - phase.spans[at][0])
    found = _plain([mark for _, _, mark in phase.marks], rates, joules, seconds)
    for name, mean in means.items():
        if mean.mean is not None:
            found[name] = _rate(mean.mean, found[name].marks, joules, seconds)
    return found


def of_job(
    timeline: Sequence[Timed],
    phases: Sequence[Phase],
    rates: set[str],
    joules: float | None,
    seconds: float,
) -> dict[str, Metric]:
    """A rate that only phases have is set against their power, and not that of the idle rest."""
    marks = [mark for _, _, mark in timeline]
    found = _plain(marks, rates, joules, seconds)
    own = _plain([mark for mark in marks if mark.name is None], rates, joules, seconds)
    for name in rates:
        having = [phase for phase in phases if name in phase.metrics]
        if name in own:
            found[name] = _rate(own[name].value, found[name].marks, joules, seconds)
        elif their_s := sum(phase.duration_s for phase in having):
            value = sum(p.metrics[name].value * (p.duration_s / their_s) for p in having)
            their_j = joules and sum(phase.energy_j or 0 for phase in having)
            found[name] = _rate(value, found[name].marks, their_j, their_s)
    return found


def _plain(
    marks: Iterable[Mark], rates: set[str], joules: float | None, seconds: float
) -> dict[str, Metric]:
    sums: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for mark in marks:
        for name, value in mark.metrics.items():
            sums[name] = sums.get(name, 0) + value
            counts[name] += _count(mark, name)
    return {
        name: _rate(value / counts[name], counts[name], joules, seconds)
        if name in rates
        else Metric(value, counts[name], value / joules if joules else None, None)
        for name, value in sums.items()
    }


def _count(mark: Mark, name: str) -> int:
    return mark.fold.given[name] if mark.fold else 1


def _rate(value: float, marks: int, joules: float | None, seconds: float) -> Metric:
    value = float(f"{value:.12g}")  # The mean of equal rates is that rate, to the last digit.
    return Metric(value, marks, None, value * seconds / joules if joules else None, "rate")
