"""Draws the panels of a study's figure: a quantity against the setting, and energy against time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from gpuhooks.records.sweep import WARM_UP, Point
from gpuhooks.study.sweep.caption import missed_clock, reference
from gpuhooks.study.sweep.result import Measured, Study, StudyRun

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Each optimum has a shape and a size of its own, so that they show in grey and on one point.
RINGS: list[dict[str, Any]] = [
    {"marker": marker, "markersize": size, "color": colour, "fillstyle": "none", "linestyle": ""}
    for marker, size, colour in (("o", 8, "#d55e00"), ("s", 10, "#009e73"), ("D", 10, "black"))
]
RUN: dict[str, Any] = {"marker": ".", "markersize": 3.5, "markeredgewidth": 0, "linestyle": ""}
SPOILED: dict[str, Any] = {"marker": "x", "markersize": 4, "color": "0.4", "linestyle": ""}
FRONT: dict[str, Any] = {"linewidth": 3, "alpha": 0.3, "solid_capstyle": "butt"}
STAR: Any = (6, 2, 0)
TIME, ENERGY = "Time", "Energy"
_MAX_NAMES = 16
_BARS: dict[str, Any] = {"markersize": 3.5, "elinewidth": 0.7, "capsize": 1.5, "capthick": 0.7}
_LEADER = {"arrowstyle": "-", "linewidth": 0.4, "color": "0.25", "shrinkA": 0}
_TITLES = {
    "clock_mhz": "GPU clock (MHz)",
    "mem_clock_mhz": "Memory clock (MHz)",
    "power_limit_w": "Power limit (W)",
    "power_limit_pct": "Power limit (%)",
}


@dataclass(frozen=True)
class Line:
    """The settings of one study that differ only along the horizontal axis."""

    study: Study
    axis: str
    settings: list[Measured]
    label: str
    colour: Any
    marker: str
    dashes: str

    @property
    def runs(self) -> list[StudyRun]:
        points = {setting.point for setting in self.settings if setting.runs > 1}
        return [run for run in self.study.each_run if run.used and run.point in points]


@dataclass(frozen=True)
class Quantity:
    """Time or energy, as an axis shows it."""

    name: str
    unit: str
    size: float | None  # Of the unit. None stands for the change against a study's reference.

    @property
    def label(self) -> str:
        return f"{self.name} ({self.unit})" if self.size else f"{self.name} change (%)"

    def _read(self, what: Measured | StudyRun) -> float:
        return (what.time_s if self.name == TIME else what.energy_j) or math.nan

    def of(self, study: Study, what: Measured | StudyRun) -> float:
        if self.size:
            return self._read(what) / self.size
        return 100 * (self._read(what) / self._read(reference(study)) - 1)

    def bars(self, study: Study, settings: Sequence[Measured]) -> list[tuple[float, ...]]:
        """How far each bar goes down, and how far up."""
        return list(zip(*(self._bar(study, setting) for setting in settings)))

    def _bar(self, study: Study, it: Measured) -> tuple[float, float]:
        is_time = self.name == TIME
        if self.size:
            margin = it.time_ci_s if is_time else it.energy_ci_j
            return (math.nan, math.nan) if margin is None else (margin / self.size,) * 2
        low = it.time_change_low_pct if is_time else it.energy_change_low_pct
        high = it.time_change_high_pct if is_time else it.energy_change_high_pct
        if low is None or high is None:
            return math.nan, math.nan
        return max(0, self.of(study, it) - low), max(0, high - self.of(study, it))


def pareto_front(settings: Iterable[Measured]) -> list[Measured]:
    """Those that no other setting beats in one of time and energy and equals in the other."""
    front: list[Measured] = []
    for setting in sorted(settings, key=lambda each: (each.time_s, each.energy_j)):
        if not front or setting.energy_j < front[-1].energy_j:
            front.append(setting)
    return front


def ringed(study: Study, is_overlay: bool) -> list[Measured]:
    """Three rings for each of several studies would hide their points."""
    optima = study.optima.by_name().values() if study.optima else ()
    return [best.setting for best in optima][: 1 if is_overlay else None]


def spoiled_runs(study: Study) -> list[StudyRun]:
    runs = (run for run in study.each_run if run.spoiled and not run.used and run.repeat != WARM_UP)
    return [run for run in runs if run.time_s and run.energy_j]


def _studies(lines: Sequence[Line]) -> list[Study]:
    return list({id(line.study): line.study for line in lines}.values())


def against_setting(
    panel: Axes, lines: Sequence[Line], y: Quantity, is_overlay: bool, is_narrow: bool
) -> None:
    axis, studies = lines[0].axis, _studies(lines)
    points = [setting.point for study in studies for setting in study.settings]
    values = sorted({point.swept()[axis] for point in points if axis in point.swept()})
    # An unlocked clock has no place on the scale, so it gets one of its own beyond the end.
    width = (values[-1] - values[0] or values[0] / 2) if values else 1
    apart = max(values, default=0) + (0.36 if is_narrow else 0.25) * width

    aside = min([0.045 * width, *(0.3 * (b - a) for a, b in zip(values, values[1:]))])

    def x(point: Point) -> float:
        return point.swept().get(axis, apart)

    for line in lines:
        study, runs = line.study, line.runs
        for is_locked in (True, False):
            if its := [s for s in line.settings if (axis in s.point.swept()) == is_locked]:
                panel.errorbar(
                    [x(s.point) for s in its], [y.of(study, s) for s in its], y.bars(study, its),
                    color=line.colour, marker=line.marker, linestyle=line.dashes, linewidth=1,
                    **_BARS,
                )  # fmt: skip
        # Beside the mean, which would hide the runs of a steady job.
        beside = [x(run.point) + aside for run in runs]
        panel.plot(beside, [y.of(study, run) for run in runs], color=line.colour, **RUN)
    for study in studies:
        _mark(panel, study, lambda _, it: x(it.point), y.of, is_overlay)
    is_unlocked = any(axis not in point.swept() for point in points)
    panel.set_xlim(
        min(values, default=apart) - 0.08 * width,
        (apart if is_unlocked else values[-1]) + 0.1 * width,
    )
    ticks = _ticks(values, 3 if is_narrow else 5)
    labels = {tick: f"{tick:g}" for tick in ticks}
    if is_unlocked:
        labels[apart] = "default"
        panel.axvline(apart - 0.12 * width, color="0.6", linewidth=0.6, linestyle=":")
    panel.set_xticks(list(labels), list(labels.values()))
    panel.set(xlabel=_TITLES[axis], ylabel=y.label)
    panel.margins(y=0.16)


def _ticks(values: list[float], most: int) -> list[float]:
    """The settings themselves if their numbers have room, and otherwise round ones."""
    from matplotlib.ticker import MaxNLocator

    if all(b - a >= (values[-1] - values[0]) / (most + 1.1) for a, b in zip(values, values[1:])):
        return values
    round_ones = MaxNLocator(most, steps=[1, 2, 4, 5, 10]).tick_values(values[0], values[-1])
    return [at for at in round_ones if -0.08 <= (at - values[0]) / (values[-1] - values[0]) <= 1.02]


def against_time(
    panel: Axes, lines: Sequence[Line], x: Quantity, y: Quantity, is_overlay: bool
) -> None:
    for line in lines:
        study, its = line.study, line.settings
        panel.errorbar(
            [x.of(study, s) for s in its], [y.of(study, s) for s in its],
            y.bars(study, its), x.bars(study, its),
            color=line.colour, marker=line.marker, linestyle="", **_BARS,
        )  # fmt: skip
        runs = [(x.of(study, run), y.of(study, run)) for run in line.runs]
        panel.plot([a for a, _ in runs], [b for _, b in runs], color=line.colour, **RUN)
    # Each study has its own front, since two studies need not do the same work.
    for study in _studies(lines):
        front = pareto_front(study.measured)
        colour = next(ln.colour for ln in lines if ln.study is study) if is_overlay else "black"
        times, joules = ([each.of(study, s) for s in front] for each in (x, y))
        panel.plot(times, joules, color=colour, zorder=1.5, **FRONT)
        _mark(panel, study, x.of, y.of, is_overlay)
    panel.set(xlabel=x.label, ylabel=y.label)
    panel.margins(0.09, 0.08)


def _mark(
    panel: Axes,
    study: Study,
    x_of: Callable[[Study, Measured | StudyRun], float],
    y_of: Callable[[Study, Measured | StudyRun], float],
    is_overlay: bool,
) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.transforms import ScaledTranslation

    def place(what: Measured | StudyRun) -> tuple[float, float]:
        return x_of(study, what), y_of(study, what)

    for setting, ring in zip(ringed(study, is_overlay), RINGS):
        panel.plot(*place(setting), zorder=3, markeredgewidth=0.8, **ring)
    above = panel.transData + ScaledTranslation(-6 / 72, 7 / 72, panel.figure.dpi_scale_trans)
    for setting in filter(missed_clock, study.measured):
        x, y = place(setting)
        star = Line2D([x], [y], marker=STAR, markersize=5, color="black", markeredgewidth=0.7)
        star.set(transform=above, zorder=4)
        panel.add_artist(star)
    # A run that died early must not stretch the axes, so these are drawn only where they fit.
    spoiled = [place(run) for run in spoiled_runs(study)]
    panel.add_artist(Line2D([x for x, _ in spoiled], [y for _, y in spoiled], **SPOILED))


def name_points(panel: Axes, lines: Sequence[Line], x: Quantity, y: Quantity) -> None:
    """Write each point's setting beside it, where there is room. The layout must be final."""
    from matplotlib.transforms import Bbox

    studies = _studies(lines)
    near = 4 * panel.figure.dpi / 72
    places = {
        (id(study), s.point): (x.of(study, s), y.of(study, s))
        for study in studies
        for s in study.measured
    }
    centres = panel.transData.transform(list(places.values()))
    taken = [Bbox.from_bounds(a, b, 0, 0).padded(near) for a, b in centres]
    for study in studies:
        # A grid's names are too long to find room, and the legend has those of its best.
        if len(study.swept) > 1:
            continue
        others = study.measured if len(studies) == 1 else []
        wanted = [*ringed(study, len(studies) > 1), *pareto_front(study.measured), *others]
        for point in list(dict.fromkeys(setting.point for setting in wanted))[:_MAX_NAMES]:
            place = places[id(study), point]
            for right, up in ((8, 6), (-8, -11), (8, -11), (-8, 6)):
                name = panel.annotate(
                    str(point), place, (right, up), textcoords="offset points",
                    fontsize=6, color="0.25", ha="left" if right > 0 else "right",
                )  # fmt: skip
                box = name.get_window_extent()
                is_inside = all(panel.bbox.contains(a, b) for a, b in box.corners())
                if is_inside and not box.count_overlaps(taken):
                    taken.append(box)
                    end = (0.9 * right, up + 2 if up > 0 else up + 3)
                    panel.annotate("", place, end, textcoords="offset points", arrowprops=_LEADER)
                    break
                name.remove()


def add_percent_axis(panel: Axes, side: Literal["top", "right"], level: float, name: str) -> None:
    from matplotlib.ticker import MaxNLocator

    def to_percent(value: Any) -> Any:
        return 100 * (value / level - 1)

    def from_percent(percent: Any) -> Any:
        return level * (1 + percent / 100)

    if side == "top":
        axis = panel.secondary_xaxis(side, functions=(to_percent, from_percent)).xaxis
    else:
        axis = panel.secondary_yaxis("right", functions=(to_percent, from_percent)).yaxis  # type: ignore[assignment]
    axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], min_n_ticks=4))
    axis.set_major_formatter(signed)
    axis.set_label_text(f"{name} change (%)")


def signed(percent: float, _: object) -> str:
    return f"{percent:+g}".replace("-", "\u2212") if round(percent, 9) else "0"
