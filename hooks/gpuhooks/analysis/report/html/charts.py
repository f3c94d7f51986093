"""Where the lines, ticks and phases of the charts over time go, in the units of their SVG."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpuhooks.analysis.report.html.timeline import Timeline, Values
from gpuhooks.analysis.report.model import JobReport, Phase
from gpuhooks.analysis.report.nodes import natural

WIDTH, HEIGHT = 1000, 96
MAX_LINES, MAX_PHASES = 8, 12
_MAX_SINGLED_OUT, _MAX_EDGES = 4, 24
_CHAR_WIDTH = 7
_TITLES = {
    "power_w": "Power (W)",
    "util_pct": "Utilisation (%)",
    "sm_clock_mhz": "SM clock (MHz)",
    "memory_used_mib": "Memory (GiB)",
}
_TIME_STEPS_S = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200)
_TIME_STEPS_H = (3, 6, 12, 24, 48, 120, 240, 720)

Point = tuple[float, float]


@dataclass
class Chart:
    title: str
    ticks: list[tuple[float, str]] = field(default_factory=list)  # height and label
    band: str = ""  # path data
    lines: list[tuple[str, str, str]] = field(default_factory=list)  # class, name and path data


@dataclass
class Bar:
    """One stretch of a phase."""

    phase: int
    name: str
    x: float
    width: float

    @property
    def label(self) -> str:
        room = int(self.width - 8) // _CHAR_WIDTH
        if len(self.name) <= room:
            return self.name
        return f"{self.name[: room - 1]}…" if room > 4 else ""


class Charts:
    def __init__(self, line: Timeline, report: JobReport, singled_out: Sequence[str]) -> None:
        self._line, self._span_s = line, max(report.duration_s, 0.001)
        self._start, self._singled_out = report.started_at, singled_out
        places = sorted({place for its in line.values.values() for place in its}, key=natural)
        named = [p for p in dict.fromkeys(singled_out) if p in places][:_MAX_SINGLED_OUT]
        self.banded = len(places) > (MAX_LINES // 2 if named else MAX_LINES)
        # With a band, colours start at the one that means trouble in the heat map.
        self.key = [
            (f"c{at + self.banded}", p) for at, p in enumerate(named if self.banded else places)
        ]
        self.charts = [self._chart(column, its) for column, its in line.values.items()]
        self.lanes = self._lanes(report.phases[:MAX_PHASES])
        edges = {x for lane in self.lanes for bar in lane for x in (bar.x, bar.x + bar.width)}
        self.edges = sorted(edges) if len(edges) <= _MAX_EDGES else []

    def _x(self, at_s: float) -> float:
        return round(min(1, max(0, at_s / self._span_s)) * WIDTH, 1)

    @property
    def times(self) -> list[tuple[float, str]]:
        steps = (*_TIME_STEPS_S, *(hours * 3600 for hours in _TIME_STEPS_H))
        step = next((s for s in steps if self._span_s / s <= 10), self._span_s / 10)
        unit, size = ("h", 3600) if step >= 3600 else ("min", 60) if step >= 60 else ("s", 1)
        ticks = (n * step for n in range(int(self._span_s / step) + 1))
        return [(self._x(at_s), f"{at_s / size:g} {unit}") for at_s in ticks]

    def _chart(self, column: str, by_gpu: dict[str, Values]) -> Chart:
        chart, unit = Chart(_TITLES[column]), 1024 if column == "memory_used_mib" else 1
        moments = [[v for v in values if v is not None] for values in zip(*by_gpu.values())]
        if not any(moments):
            return chart
        peak = 100 if column == "util_pct" else max(map(max, filter(None, moments))) / unit
        step = _round_step(max(peak, 1) / 4)
        top = step * math.ceil(max(peak, 1) / step)
        chart.ticks = [
            (round(HEIGHT * (1 - n * step / top), 1), f"{n * step:,g}")
            for n in range(round(top / step) + 1)
        ]

        def stretches(values: Values) -> list[list[Point]]:
            return list(self._stretches(values, top * unit))

        if self.banded:
            lows, middles, highs = (
                stretches([pick(values) if values else None for values in moments])
                for pick in (min, statistics.median, max)
            )
            chart.band = "".join(_path([low + high[::-1]]) + "Z" for low, high in zip(lows, highs))
            chart.lines.append(("median", "median", _path(middles)))
        in_order = sorted(self.key, key=lambda pair: pair[1] in self._singled_out)  # those on top
        chart.lines += [(c, p, _path(stretches(by_gpu.get(p, [])))) for c, p in in_order]
        return chart

    def _stretches(self, values: Values, top: float) -> Iterator[list[Point]]:
        """The line breaks where there were no samples."""
        step_s = self._line.step_s
        for known, group in itertools.groupby(enumerate(values), lambda pair: pair[1] is not None):
            if known:
                heights = [(at, round(HEIGHT * (1 - min(1, (v or 0) / top)), 1)) for at, v in group]
                (first, first_y), (last, last_y) = heights[0], heights[-1]
                middles = [(self._x((at + 0.5) * step_s), y) for at, y in heights]
                yield [
                    (self._x(first * step_s), first_y),
                    *middles,
                    (self._x((last + 1) * step_s), last_y),
                ]

    def _lanes(self, phases: Sequence[Phase]) -> list[list[Bar]]:
        """Phases share a lane unless they overlap."""
        lanes: list[list[Bar]] = []
        taken: list[set[int]] = []
        for number, phase in enumerate(phases):
            bars: list[Bar] = []
            for start, end in phase.spans:
                left, right = self._x(start - self._start), self._x(end - self._start)
                if bars and left - (bars[-1].x + bars[-1].width) < 1:  # too close to tell apart
                    left = bars.pop().x
                bars.append(Bar(number, phase.name, left, round(max(1, right - left), 1)))
            used = {x for bar in bars for x in range(round(bar.x), round(bar.x + bar.width))}
            at = next((at for at, its in enumerate(taken) if not its & used), len(lanes))
            if at == len(lanes):
                lanes.append([])
                taken.append(set())
            lanes[at] += bars
            taken[at] |= used
        return lanes


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(n * power for n in (1, 2, 2.5, 5, 10) if n * power >= least)


def _path(stretches: Sequence[Sequence[Point]]) -> str:
    return "".join("M" + " ".join(f"{x:g},{y:g}" for x, y in points) for points in stretches)
