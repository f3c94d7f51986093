"""Measures a job's phases on each of its GPUs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuhooks.analysis.report import power
from gpuhooks.analysis.report.alike import Models
from gpuhooks.analysis.report.energy_curve import UPDATE_S, Curve, Span
from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.analysis.report.phase_marks import Folded, Marked, Timed
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import counter
from gpuhooks.records.summary import RUNNING, GpuRecord, Summary
from gpuhooks.system.errors import Failure

# Work is counted in rows parsed, of which 100,000 take about a second.
ALL_ROWS, MAX_WORK = 20_000, 400_000
_SKIM_WORK, _SPAN_WORK = 0.05, 5  # to pass over a row; to measure a span on one GPU
_MOST_ROWS = 1_200_000  # Of the default size, a record has room for no more.
_COUNTER_EVERY_S = 60  # The sampler reads it at least so often.
_SYNCHRONISED_S = 0.02  # NTP keeps the clocks of one cluster closer than this.


@dataclass
class Measured:
    """One phase, over the GPUs so far."""

    energy_j: float | None = None
    error_j: float = 0.0
    clocks: list[float] = field(default_factory=list)  # each GPU's mean
    loaded_clocks: list[float] = field(default_factory=list)

    def add(self, joules: float, error_j: float) -> None:
        # A job's GPUs work in step, so their errors don't cancel.
        self.energy_j, self.error_j = (self.energy_j or 0) + joules, self.error_j + error_j


class Meter:
    def __init__(
        self, run: Run, zeros: Mapping[str, float], timeline: Sequence[Timed], problems: list[str]
    ) -> None:
        self._run, self._zeros, self._problems = run, zeros, problems
        self._marks: dict[str, list[Timed]] = {node.node: [] for node in run.nodes}
        for timed in timeline:
            self._marks[timed.node].append(timed)

    def measure(self, phases: Sequence[Marked], exact: bool) -> list[Measured]:
        """With `exact`, every row of every node is read."""
        results = [Measured() for _ in phases]
        edges = sorted({time for phase in phases for span in phase.all_spans for time in span})
        markers = [{timed.node for timed in phase.marks} for phase in phases]
        models, rest = Models(), []
        nodes = sorted(self._run.nodes, key=lambda node: not self._marks[node.node])
        plans = [(None, 0.0) if exact else self._plan(node, edges) for node in nodes]
        rows_left = spans_left = float(MAX_WORK)
        if sum(work for _, work in plans) > MAX_WORK:  # The rest are estimated either way.
            rows_left /= 8
        for node, (windows, row_work) in zip(nodes, plans):
            span_work = _SPAN_WORK * len(edges) / 2
            # The first node is always read, and so is the next if that one has no GPU.
            is_due = exact or results[0].energy_j is None
            found: dict[str, power.Rows] = {}
            if is_due or (row_work <= rows_left and span_work <= spans_left):
                rows_left -= row_work
                found = self._rows(node, windows)
            offsets = {other.node: self._offset_s(node, other) for other in nodes}
            offsets_s = [max(map(offsets.__getitem__, its), default=0) for its in markers]
            for gpu in node.gpus:
                its = found.get(gpu.uuid)
                has_time = is_due or span_work <= spans_left
                has_readings = any(gpu.uuid in t.mark.counters_mj for t in self._marks[node.node])
                is_own = found or (has_readings and has_time)
                figures = None if is_own else models.estimate(node, gpu)
                if not (figures or its or has_time):
                    rest.append((node, gpu))
                elif not figures and (curve := self._curve(node, gpu, its, edges[-1])):
                    spans_left -= span_work
                    figures = [
                        self._figure(phase, node, gpu, curve, offset_s)
                        for phase, offset_s in zip(phases, offsets_s)
                    ]
                    if its and its.samples.times:
                        models.add(node, gpu, figures)
                    if its:
                        self._add_clocks(results, phases, node, its)
                for result, figure in zip(results, figures or ()):
                    result.add(*figure)
        self._add_together(results, phases, rest, edges[-1])
        return results

    def _plan(self, node: Summary, edges: Sequence[float]) -> tuple[list[Span] | None, float]:
        """Which rows to read, and the work of that. Between two readings of the counter, the rows
        matter only if a phase begins or ends there."""
        count = min(_MOST_ROWS, sum(totals_of(node, gpu).samples for gpu in node.gpus))
        if count <= ALL_ROWS or not all(power.is_counted(g) for g in node.gpus if g.energy):
            return None, count
        read = {t.time for t in self._marks[node.node] if len(t.mark.counters_mj) >= len(node.gpus)}
        zero, windows = self._zeros[node.node], []
        for time in edges:
            reach_s = 3 * max(1, node.interval_s) + (0 if time in read else _COUNTER_EVERY_S)
            windows.append((time - zero - reach_s, time - zero + reach_s))
        merged: list[Span] = []
        for start, end in sorted(windows):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((start, end))
        ticks = sum(end - start for start, end in merged) / (node.interval_s or 1)
        return merged, _SKIM_WORK * count + min(count, ticks * len(node.gpus))

    def _rows(self, node: Summary, windows: list[Span] | None) -> dict[str, power.Rows]:
        folder = self._run.folders.get(node.node)
        try:
            return power.read_rows(node, folder, windows) if folder else {}
        except (Failure, OSError):  # Without samples, the totals still give an estimate.
            return {}

    def _curve(
        self, node: Summary, gpu: GpuRecord, its: power.Rows | None, until: float
    ) -> Curve | None:
        curve = power.curve_of(node, gpu, its, until - self._zeros[node.node])
        readings = [
            (mark.elapsed_s, mark.counters_mj[gpu.uuid] / 1000)
            for _, _, mark in self._marks[node.node]
            if gpu.uuid in mark.counters_mj
        ]
        if curve and readings:
            seen = totals_of(node, gpu)
            # The counter of a shared meter's one busy GPU is only an even part.
            least_w = power.range_w(node, gpu)[0] / 2 / (len(gpu.power_group) or 1)
            if curve.add_marked(readings, least_w, counter.most_w(gpu, seen)):
                self._problems.append(
                    f"some marks on {node.node} have counter readings that its record rules out, "
                    "so the samples are used there"
                )
        return curve

    def _offset_s(self, node: Summary, other: Summary) -> float:
        """How far apart their clocks may be. Slurm starts and ends a job everywhere at about one
        moment, so a node that seems late at both may only have a clock that is ahead."""
        if node is other:
            return 0
        began = self._zeros[node.node] - self._zeros[other.node]
        ended = began + (node.duration_s or 0) - (other.duration_s or 0)
        if RUNNING in (node.state, other.state):
            return _SYNCHRONISED_S + min(abs(began), 1)
        least, most = sorted([abs(began), abs(ended)])
        return _SYNCHRONISED_S + (min(most, 2 * least) if began * ended > 0 else 0)

    def _figure(
        self, phase: Marked, node: Summary, gpu: GpuRecord, curve: Curve, offset_s: float
    ) -> tuple[float, float]:
        zero = self._zeros[node.node]
        spans, folds = phase.parts(node.node)
        parts = [curve.measure([(start - zero, end - zero) for start, end in spans], offset_s)]
        for (start, end), fold in folds:
            folded = Folded((start - zero, end - zero), fold)
            parts.append(_folded_j(folded, gpu.uuid, curve, power.range_w(node, gpu)))
        return sum(joules for joules, _ in parts), sum(error_j for _, error_j in parts)

    def _add_clocks(
        self, results: list[Measured], phases: Sequence[Marked], node: Summary, its: power.Rows
    ) -> None:
        zero = self._zeros[node.node]
        for phase, result in zip(phases, results):
            mhz, loaded_mhz = its.mean_mhz([(a - zero, b - zero) for a, b in phase.all_spans])
            result.clocks += [] if mhz is None else [mhz]
            result.loaded_clocks += [] if loaded_mhz is None else [loaded_mhz]

    def _add_together(
        self,
        results: list[Measured],
        phases: Sequence[Marked],
        gpus: Sequence[tuple[Summary, GpuRecord]],
        until: float,
    ) -> None:
        """One curve for all these, or thousands of spans would be looked up for every GPU."""
        curves, spread_w, width_s = [], 0.0, 0.0
        for node, gpu in gpus:
            zero = self._zeros[node.node]
            if curve := power.curve_of(node, gpu, None, until - zero):
                curves.append((zero, curve))
                low_w, high_w = power.range_w(node, gpu)
                spread_w += high_w - (0 if curve.own_part < 1 else low_w)
                edges = curve.shape.edges
                widest_s = max(b - a for a, b in zip(edges, edges[1:]))
                width_s = max(width_s, math.inf if curve.own_part < 1 else widest_s)
        if not curves:
            return
        total = power.total(curves)
        for phase, result in zip(phases, results):
            spans, folds = phase.parts()
            for start, end in spans:
                result.add(total.at(end) - total.at(start), spread_w * min(end - start, width_s))
            for (start, end), fold in folds:
                mean_w = (total.at(end) - total.at(start)) / ((end - start) or 1)
                result.add(mean_w * fold.open_s, spread_w * fold.open_s)


def _folded_j(
    folded: Folded, uuid: str, curve: Curve, range_w: tuple[float, float]
) -> tuple[float, float]:
    """The counter's rise where the marks had it. The rest is at the window's mean power."""
    (start, end), fold = folded
    low_w, high_w = range_w
    window_j, error_j = curve.measure([(start, end)])
    counted_j = fold.energy_mj.get(uuid, 0) / 1000
    counted_s = min(fold.open_s, fold.counted_s.get(uuid, 0))
    if not curve.is_counted or counted_j > window_j + error_j:
        counted_j = counted_s = 0
    rest_j, rest_s = max(0, window_j - counted_j), max(0, end - start - counted_s)
    open_s = min(rest_s, fold.open_s - counted_s)
    guess_j = rest_j * open_s / (rest_s or 1)
    low_w = low_w if curve.own_part == 1 else 0
    least_j = max(low_w * open_s, rest_j - high_w * (rest_s - open_s))
    most_j = min(high_w * open_s, rest_j - low_w * (rest_s - open_s))
    error_j = max(0, guess_j - least_j, most_j - guess_j) + error_j * open_s / (rest_s or 1)
    if counted_s:  # Each reading is a little old, as at any other mark.
        gap_w = abs(counted_j / counted_s - rest_j / rest_s) if rest_s > UPDATE_S else 0
        error_j += UPDATE_S * (fold.spans * gap_w / 2 + high_w * math.sqrt(fold.spans))
    return counted_j + guess_j, error_j
