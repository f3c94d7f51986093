"""The two drawings of a governor's receipt: the clocks that it set, and the curve that it found."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpuhooks.analysis.pages.scale import Scale
from gpuhooks.analysis.report import governor_text
from gpuhooks.analysis.report.governor_model import GovernorReport, NodeGovernor
from gpuhooks.analysis.report.html.charts import HEIGHT, WIDTH, Line, x_of
from gpuhooks.analysis.report.model import GpuReport, JobReport
from gpuhooks.records.summary import GOVERNOR


class Receipt:
    def __init__(self, report: JobReport, its: GovernorReport) -> None:
        self.facts, self.rows = governor_text.facts(report, its), governor_text.curve_rows(its)
        self.title, self.where = governor_text.NEXT_TIME, governor_text.where(its)
        self.lines = list(filter(None, [governor_text.suggestion(report, its)]))
        node = next(iter(its.nodes), None)
        gpu = governor_text.shown_gpu(report, node) if node and node.clocks else None
        self.clocks = _Clocks(report, gpu, node) if gpu and node else None
        self.curve = _Curve(node, its.bound_pct or 0) if node and node.curve else None


class _Clocks:
    def __init__(self, report: JobReport, gpu: GpuReport, node: NodeGovernor) -> None:
        window = next(each for each in report.node_windows if each.node == gpu.node)
        offset_s, reference = window.started_at - report.started_at, node.reference_mhz
        self.scale = Scale(max(gpu.sm_clock_max_mhz or 0, *(c.clock_mhz for c in node.clocks)))
        alone, held = Line("c7", "left alone", ""), Line("c0", "locked", "")
        merged = Line("band", "earlier changes, as their range", "")
        ends = [*(entry.at_s for entry in gpu.timeline[1:]), window.duration_s or 0]
        last_y = None
        for entry, end_s in zip(gpu.timeline, ends):
            left, right = (x_of(offset_s + at_s, report.duration_s) for at_s in (entry.at_s, end_s))
            is_held = entry.sources.get("clock") == GOVERNOR
            mhz = entry.clock_mhz if is_held else reference or entry.clock_mhz
            y = self._y(mhz or gpu.sm_clock_max_mhz)
            if is_held and entry.clock_min_mhz != entry.clock_mhz:
                low_y = self._y(entry.clock_min_mhz)
                merged.path += f"M{left:g},{y:g}H{right:g}V{low_y:g}H{left:g}Z"
                last_y = None
                continue
            line = held if is_held else alone
            line.path += f"M{left:g},{y if last_y is None else last_y:g}V{y:g}H{right:g}"
            last_y = y
        self.band = merged if merged.path else None
        self.lines = [alone, held]
        self.limits: list[Line] = []

    def _y(self, mhz: float | None) -> float:
        return round(HEIGHT - self.scale.pct(mhz or 0), 1)


class _Axis:
    """Between round numbers around all the values, which may be negative."""

    def __init__(self, values: Sequence[float]) -> None:
        scale = Scale(max(values) - min(values))
        step = scale.top / (len(scale.ticks) - 1)
        first = math.floor(min(values) / step)
        last = max(first + 1, math.ceil(max(values) / step))
        self._low, self._span = first * step, (last - first) * step
        self.ticks = [(self.pct(n * step), f"{n * step:,g}") for n in range(first, last + 1)]

    def pct(self, value: float) -> float:
        return round(100 * (value - self._low) / self._span, 1)


class _Curve:
    def __init__(self, node: NodeGovernor, bound_pct: float) -> None:
        start = [(node.reference_mhz, 0.0)] if node.reference_mhz else []
        time = [*start, *((p.clock_mhz, p.slowdown_pct) for p in node.curve)]
        energy = [*start, *((p.clock_mhz, p.energy_change_pct) for p in node.curve)]
        errors = [
            [(p.clock_mhz, p.slowdown_pct + sign * p.slowdown_error_pct) for sign in (-1, 1)]
            for p in node.curve
        ]
        every = [*time, *energy, *(end for ends in errors for end in ends)]
        self.across = _Axis([*(mhz for mhz, _ in every), *filter(None, [node.best_mhz])])
        self.scale = _Axis([bound_pct, *(pct for _, pct in every)])
        self.band = None
        self.lines = [
            self._line("c1", "slowdown, with its error", time, *errors),
            self._line("c2", "change of energy", energy),
        ]
        bound = f"M0,{HEIGHT - self.scale.pct(bound_pct):g}H{WIDTH}"
        self.limits = [Line("limit", f"bound {bound_pct:g} %", bound)]
        if best := node.best_mhz:
            upright = f"M{self.across.pct(best) * WIDTH / 100:g},0V{HEIGHT}"
            self.lines.append(Line("c0", f"best {best:,} MHz", upright))

    def _line(self, style: str, name: str, *strokes: Sequence[tuple[float, float]]) -> Line:
        """The points of the first stroke get dots."""
        placed = [[self._at(*point) for point in stroke] for stroke in strokes]
        path = "".join("M" + " ".join(points) for points in placed)
        return Line(style, name, path, "".join(f"M{point}h0" for point in placed[0]))

    def _at(self, mhz: float, pct: float) -> str:
        return f"{self.across.pct(mhz) * WIDTH / 100:g},{HEIGHT - self.scale.pct(pct):g}"
