"""Draws the panels of a study's figure: a quantity against the setting, and energy against time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from gpuhooks.records.sweep import Point
from gpuhooks.study.sweep.caption import missed_clock
from gpuhooks.study.sweep.result import Measured, Study, StudyRun

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Each optimum has a shape and a size of its own, so that they show in grey and on one point.
RINGS: list[dict[str, Any]] = [
    {"marker": marker, "markersize": size, "color": colour, "fillstyle": "none", "linestyle": ""}
    for marker, size, colour in (("o", 8.5, "#d55e00"), ("s", 11, "#009e73"), ("D", 12, "black"))
]
RUN: dict[str, Any] = {"marker": ".", "markersize": 3.5, "markeredgewidth": 0, "linestyle": ""}
SPOILED: dict[str, Any] = {"marker": "x", "markersize": 4, "color": "0.4", "linestyle": ""}
FRONT: dict[str, Any] = {"linewidth": 3, "alpha": 0.3, "solid_capstyle": "butt"}
STAR = (6, 2, 0)
_BARS: dict[str, Any] = {"markersize": 3.5, "elinewidth": 0.7, "capsize": 1.5, "capthick": 0.7}
_TITLES = {
    "clock_mhz": "SM clock asked for (MHz)",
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
    name: str
    label: str
    read: Callable[[Measured | StudyRun], float | None]
    margin: Callable[[Measured], float | None]
    size: Callable[[Study], float]  # What one unit of the axis is.
    zero: float  # Of the axis, in those units: 1 for a change against the reference, or else 0.
    scale: float

    def of(self, study: Study, what: Measured | StudyRun) -> float:
        value = self.read(what)
        return math.nan if value is None else self.scale * (value / self.size(study) - self.zero)

    def bars(self, study: Study, settings: Sequence[Measured]) -> list[float]:
        margins = map(self.margin, settings)
        return [math.nan if m is None else self.scale * m / self.size(study) for m in margins]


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
    runs = (run for run in study.each_run if run.spoiled and not run.used and run.repeat != 0)
    return [run for run in runs if run.time_s and run.energy_j]


def _studies(lines: Sequence[Line]) -> list[Study]:
    return list({id(line.study): line.study for line in lines}.values())


def against_setting(panel: Axes, lines: Sequence[Line], y: Quantity, is_overlay: bool) -> None:
    axis, studies = lines[0].axis, _studies(lines)
    points = [setting.point for study in studies for setting in study.settings]
    values = sorted({point.swept()[axis] for point in points if axis in point.swept()})
    # An unlocked clock has no place on the scale, so it gets one of its own beyond the end.
    width = (values[-1] - values[0] or values[0] / 2) if values else 1
    apart = max(values, default=0) + 0.25 * width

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
        beside = [x(run.point) + 0.028 * width for run in runs]
        panel.plot(beside, [y.of(study, run) for run in runs], color=line.colour, **RUN)
    for study in studies:
        _mark(panel, study, lambda it, s=study: (x(it.point), y.of(s, it)), is_overlay)  # type: ignore[misc]
    is_unlocked = any(axis not in point.swept() for point in points)
    panel.set_xlim(
        min(values, default=apart) - 0.08 * width,
        (apart if is_unlocked else values[-1]) + 0.09 * width,
    )
    ticks = values
    if len(values) > 6 or any(b - a < width / 5.2 for a, b in zip(values, values[1:])):
        from matplotlib.ticker import MaxNLocator

        round_ones = MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]).tick_values(values[0], values[-1])
        ticks = [t for t in round_ones if -0.08 <= (t - values[0]) / width <= 1.02]
    labels = {tick: f"{tick:g}" for tick in ticks}
    if is_unlocked:
        labels[apart] = "default"
        panel.axvline(apart - 0.12 * width, color="0.6", linewidth=0.6, linestyle=":")
    panel.set_xticks(list(labels), list(labels.values()))
    panel.set(xlabel=_TITLES[axis], ylabel=y.label)
    panel.margins(y=0.16)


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
        _mark(panel, study, lambda it, s=study: (x.of(s, it), y.of(s, it)), is_overlay)  # type: ignore[misc]
    panel.set(xlabel=x.label, ylabel=y.label)
    panel.margins(0.09, 0.08)


def _mark(
    panel: Axes,
    study: Study,
    place: Callable[[Measured | StudyRun], tuple[float, float]],
    is_overlay: bool,
) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.transforms import ScaledTranslation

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


def add_percent_axis(panel: Axes, side: Literal["top", "right"], reference: float, name: str) -> None:
    from matplotlib.ticker import MaxNLocator

    def to_percent(value: Any) -> Any:
        return 100 * (value / reference - 1)

    def from_percent(percent: Any) -> Any:
        return reference * (1 + percent / 100)

    if side == "top":
        axis = panel.secondary_xaxis(side, functions=(to_percent, from_percent)).xaxis
    else:
        axis = panel.secondary_yaxis("right", functions=(to_percent, from_percent)).yaxis  # type: ignore[assignment]
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axis.set_major_formatter(signed)
    axis.set_label_text(f"{name} change (%)")


def signed(percent: float, _: object) -> str:
    return f"{percent:+g}".replace("-", "\u2212") if round(percent, 9) else "0"
