"""Estimates the host's energy in each phase, from at most 64 means of each node's power."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpuhooks.analysis.report.model import Phase
from gpuhooks.analysis.report.phase_marks import Marked
from gpuhooks.analysis.report.run import Run
from gpuhooks.records.host_energy import host_energy
from gpuhooks.records.totals import COARSE_S, MeterTotals

_HIDDEN = 0.3  # of its mean: by so much a host's power may swing within a window, unseen
_MOST_SPANS = 200_000  # that are looked up, over all the nodes


class _Curve:
    """The job's joules on one node up to each moment. They come to its total there."""

    def __init__(self, meter: MeterTotals, joules: float, seconds: float) -> None:
        mean_w = meter.joules / (meter.until_s - meter.from_s)
        means = meter.series.means() if meter.series else []
        self._width_s = max(COARSE_S, meter.series.width_s if meter.series else 0)
        self._watts = [mean_w if w is None else max(0, w) for w in means] or [mean_w]
        self._sums = [0, *itertools.accumulate(watts * self._width_s for watts in self._watts)]
        self._edges = [at * self._width_s for at in range(len(self._watts))]
        self._scale = joules / (self._drawn_j(seconds) or 1)
        self._spread_w = self._scale * max(meter.most_w - meter.least_w, _HIDDEN * mean_w)
        self._seconds = seconds

    def _drawn_j(self, time: float) -> float:
        at = max(0, bisect.bisect_right(self._edges, time) - 1)
        return self._sums[at] + self._watts[at] * (time - self._edges[at])

    def measure(self, start: float, end: float, open_s: float | None) -> tuple[float, float]:
        """The joules and their error. With `open_s`, the phase had only so much of that time."""
        start, end = (min(max(0, time), self._seconds) for time in (start, end))
        joules = self._scale * (self._drawn_j(end) - self._drawn_j(start))
        if open_s is None:
            return joules, self._spread_w * min(end - start, self._width_s + COARSE_S)
        return joules * min(1, open_s / ((end - start) or 1)), self._spread_w * open_s


def with_hosts(
    phases: Sequence[Phase], marked: Sequence[Marked], run: Run, zeros: Mapping[str, float]
) -> list[Phase]:
    curves, facts = {}, run.slurm
    for node in run.nodes:
        drawn, meter = host_energy(node, facts), node.totals and node.totals.meter
        if meter and drawn and drawn.joules is not None:
            if drawn.missing_s:  # Nobody knows which phases lack that time.
                return list(phases)
            curves[node.node] = _Curve(meter, drawn.joules, node.duration_s or 0)
    if not curves:
        return list(phases)
    is_dear = len(curves) * sum(len(each.spans) for each in marked) > _MOST_SPANS
    found = []
    for phase, its in zip(phases, marked):
        parts = _parts(its, is_dear)
        figures = [
            curve.measure(start - zeros[node], end - zeros[node], open_s)
            for node, curve in curves.items()
            for start, end, open_s in parts
        ]
        joules, error_j = (round(sum(column), 3) for column in zip(*figures))
        found.append(replace(phase, host_energy_j=joules, host_energy_error_j=error_j))
    return found


def _parts(phase: Marked, as_one: bool) -> list[tuple[float, float, float | None]]:
    spans, folds = phase.parts()
    if as_one and len(every := phase.all_spans) > 1:
        return [(every[0][0], every[-1][1], phase.seconds)]
    return [*((*span, None) for span in spans), *((*f.window, f.fold.open_s) for f in folds)]
