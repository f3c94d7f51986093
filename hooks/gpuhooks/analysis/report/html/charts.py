"""Where the lines of a chart over time go, in the units of its SVG."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpuhooks.analysis.pages.scale import Scale
from gpuhooks.analysis.report.formatting import known
from gpuhooks.analysis.report.html.timeline import Values
from gpuhooks.analysis.report.nodes import fold, natural

WIDTH, HEIGHT = 1000, 100
_MAX_LINES, _MAX_SINGLED_OUT = 8, 4
_ALIKE_PART = 0.02  # Of the chart's height. Lines that are never further apart look like one.
_DOTS = 4  # on each line

Point = tuple[float, float]
Steps = tuple[Point, ...]  # A limit's values, each with the second from which it held.


def x_of(at_s: float, span_s: float) -> float:
    return round(min(1, max(0, at_s / max(span_s, 0.001))) * WIDTH, 1)


@dataclass
class Line:
    style: str
    name: str
    path: str
    dots: str = ""


class Chart:
    """It has no scale if nothing was measured."""

    def __init__(
        self, title: str, by_name: Mapping[str, Values], step_s: float, span_s: float, reach: float
    ) -> None:
        """The scale goes up to `reach` at least."""
        self.title, self._step_s, self._span_s = title, step_s, span_s
        peaks = {name: max(found) for name, its in by_name.items() if (found := known(its))}
        self._values = {name: by_name[name] for name in peaks}
        self._scale = Scale(max([reach, *peaks.values()]))
        self.scale = self._scale if peaks else None
        self.note = "" if peaks else "not measured"
        self.band: Line | None = None
        self.lines: list[Line] = []
        self.limits: list[Line] = []

    def draw_each(self) -> None:
        self._draw([(f"c{at}", name, its) for at, (name, its) in enumerate(self._values.items())])

    def draw_places(self, every: Sequence[str], noun: str, stragglers: Collection[str]) -> None:
        """A few places have a line each, or share one. Many have a band and their median.

        A place's colour comes from its position in `every`, so that it is the same in each chart.
        """
        if not (places := sorted(self._values, key=natural)):
            return
        if len(places) < len(every):
            self.note = f"only {len(places)} of {len(every)} {noun}s"
        named = [place for place in places if place in stragglers][:_MAX_SINGLED_OUT]
        if len(every) > (_MAX_LINES // 2 if named else _MAX_LINES):
            median = self._draw_band(f"lowest to highest of {len(places)} {noun}s")
            # Their colours start at the one that means trouble in the heat map.
            slow = [(f"c{n}", f"{p} (straggler)", self._values[p]) for n, p in enumerate(named, 1)]
            self._draw([("median", "median", median), *slow])
            return
        lines = []
        for first, *others in self._alike(places, named):
            name = first + " (straggler)" * (first in named)
            if others:
                every_one = len(others) + 1 == len(every)
                name = f"all {len(every)} {noun}s" if every_one else _listed([first, *others])
                name += " alike"
            lines.append((f"c{every.index(first)}", name, self._values[first]))
        self._draw(lines)

    def draw_limits(self, name: str, limits: Collection[Steps], unit: str) -> None:
        """Where places differ in their limits, the lowest and the highest are drawn."""
        if not limits or not self.scale:
            return
        in_order = sorted(limits, key=lambda steps: min(value for _, value in steps))
        path = "".join(map(self._steps_path, dict.fromkeys((in_order[0], in_order[-1]))))
        values = [value for steps in limits for _, value in steps]
        ends = dict.fromkeys(f"{round(value, 1):,g}" for value in (min(values), max(values)))
        self.limits.append(Line("limit", f"{name} {' to '.join(ends)} {unit}".strip(), path))

    def _steps_path(self, steps: Steps) -> str:
        (x, y), *later = [(x_of(at_s, self._span_s), self._y(value)) for at_s, value in steps]
        return f"M{x:g},{y:g}" + "".join(f"H{x:g}V{y:g}" for x, y in later) + f"H{WIDTH}"

    def _alike(self, places: Sequence[str], apart: Collection[str]) -> list[list[str]]:
        near = _ALIKE_PART * self._scale.top

        def are_alike(one: str, other: str) -> bool:
            pairs = zip(self._values[one], self._values[other])
            return (one not in apart and other not in apart) and all(
                a is b if a is None or b is None else abs(a - b) <= near for a, b in pairs
            )

        groups: dict[str, list[str]] = {}
        for place in places:
            first = next((first for first in groups if are_alike(first, place)), place)
            groups.setdefault(first, []).append(place)
        return list(groups.values())

    def _draw_band(self, name: str) -> Values:
        """Return the median."""
        moments = [known(values) for values in zip(*self._values.values())]
        lows, highs = (
            self._stretches([pick(values) if values else None for values in moments])
            for pick in (min, max)
        )
        path = "".join(_path([low + high[::-1]]) + "Z" for low, high in zip(lows, highs))
        self.band = Line("band", name, path)
        return [statistics.median(values) if values else None for values in moments]

    def _draw(self, lines: Sequence[tuple[str, str, Values]]) -> None:
        """Each line has dots where the others have none, so it shows even while it is covered."""
        for number, (style, name, values) in enumerate(lines):
            stretches = list(self._stretches(values))
            self.lines.append(line := Line(style, name, _path(stretches)))
            if len(lines) > 1:
                pieces = [pair for stretch in stretches for pair in zip(stretch, stretch[1:])]
                parts = ((n + (number + 0.5) / len(lines)) / _DOTS for n in range(_DOTS))
                dots = (_along(pieces, part) for part in parts)
                line.dots = "".join(f"M{x:g},{y:g}h0" for x, y in dots)

    def _y(self, value: float) -> float:
        return round(HEIGHT - self._scale.pct(value), 1)

    def _stretches(self, values: Values) -> Iterator[list[Point]]:
        """The line breaks where there were no samples."""
        for is_known, group in itertools.groupby(enumerate(values), lambda p: p[1] is not None):
            if is_known:
                points = [(at + 0.5, self._y(value or 0)) for at, value in group]
                (first, first_y), (last, last_y) = points[0], points[-1]
                points = [(first - 0.5, first_y), *points, (last + 0.5, last_y)]
                yield [(x_of(at * self._step_s, self._span_s), y) for at, y in points]


def _along(pieces: Sequence[tuple[Point, Point]], part: float) -> Point:
    at, rest = divmod(part * len(pieces), 1)
    (x, y), (to_x, to_y) = pieces[int(at)]
    return round(x + rest * (to_x - x), 1), round(y + rest * (to_y - y), 1)


def _listed(places: Sequence[str]) -> str:
    """GPUs as in "n1:0,1 n2:0", and nodes as Slurm folds them."""
    if ":" not in places[0]:
        return fold(places)
    pairs = (place.rpartition(":") for place in places)
    by_node = itertools.groupby(pairs, lambda pair: pair[0])
    return " ".join(f"{node}:{','.join(pair[2] for pair in its)}" for node, its in by_node)


def _path(stretches: Sequence[Sequence[Point]]) -> str:
    return "".join("M" + " ".join(f"{x:g},{y:g}" for x, y in points) for points in stretches)
