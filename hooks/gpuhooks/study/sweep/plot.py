"""A study's figure: energy and time against the setting, the width of a two-column page."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpuhooks.analysis.optional_libraries import needed_for
from gpuhooks.records.sweep import UNITS
from gpuhooks.study.sweep import page
from gpuhooks.study.sweep.result import Measured, Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes

KINDS = ("pdf", "png", "svg")
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,  # a phase's name is the job's text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "legend.frameon": False,
}
# Each optimum has a shape and a size of its own, so that they show in grey and on one point.
_RINGS = (("o", 9, "#d55e00"), ("s", 12, "#009e73"), ("D", 14, "black"))
_MARKERS = "ov^<>pPX"
_NAMES = {"clock_mhz": "SM clock", "power_limit_w": "Power limit", "power_limit_pct": "Power limit"}


@dataclass(frozen=True)
class _Quantity:
    name: str
    units: dict[str, float]  # From the largest to the smallest.
    mean: Callable[[Measured], float]
    margin: Callable[[Measured], float | None]


_PANELS = (
    _Quantity(
        "Energy",
        {"MJ": 1e6, "kJ": 1e3, "J": 1.0, "mJ": 1e-3},
        lambda setting: setting.energy_j,
        lambda setting: setting.energy_ci_j,
    ),
    _Quantity(
        "Time",
        {"h": 3600.0, "min": 60.0, "s": 1.0, "ms": 1e-3},
        lambda setting: setting.time_s,
        lambda setting: setting.time_ci_s,
    ),
)


def figure(study: Study, kind: str) -> bytes:
    with needed_for("--plot"):
        import matplotlib
        from matplotlib.figure import Figure

    # The setting with more values goes along the axis, and the other, if any, gets a line each.
    x, *second = sorted(study.swept, key=lambda axis: -len(_values(study, axis)))
    lines: dict[str | None, list[Measured]] = {None: study.measured}
    colours: list[Any] = ["#0072b2"]
    if second:
        lines = _lines(study, second[0])
        colours = [
            matplotlib.colormaps["viridis"](0.85 * n / len(lines)) for n in range(len(lines))
        ]

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawing = Figure(figsize=(7, 3), layout="constrained")
        for panel, quantity in zip(drawing.subplots(1, 2), _PANELS):
            _draw(panel, study, quantity, x, lines, colours)
        handles, labels = panel.get_legend_handles_labels()
        drawing.legend(handles[:3], labels[:3], loc="outside lower center", ncols=3, fontsize=7)
        if second:
            title = _NAMES[second[0]]
            drawing.legend(handles[3:], labels[3:], loc="outside right center", title=title)
        notes = page.scope(study)
        if study.has_intervals:
            notes.append("bars: 95 % confidence intervals")
        if notes:
            drawing.suptitle(", ".join(notes), fontsize=7, wrap=True)
        drawing.savefig(data := io.BytesIO(), format=kind, dpi=300)
    return data.getvalue()


def _values(study: Study, axis: str) -> list[float]:
    return sorted({setting.point.swept()[axis] for setting in study.measured})


def _lines(study: Study, axis: str) -> dict[str | None, list[Measured]]:
    return {
        f"{value:g} {UNITS[axis]}": [s for s in study.measured if s.point.swept()[axis] == value]
        for value in _values(study, axis)
    }


def _draw(
    panel: Axes,
    study: Study,
    quantity: _Quantity,
    x: str,
    lines: dict[str | None, list[Measured]],
    colours: list[Any],
) -> None:
    top, units = max(map(quantity.mean, study.measured)), quantity.units
    unit = next((name for name, size in units.items() if top >= 1.5 * size), [*units][-1])
    size = units[unit]
    for number, (label, settings) in enumerate(lines.items()):
        panel.errorbar(
            [setting.point.swept()[x] for setting in settings],
            [quantity.mean(setting) / size for setting in settings],
            [math.nan if m is None else m / size for m in map(quantity.margin, settings)],
            marker=_MARKERS[number % len(_MARKERS)],
            color=colours[number],
            label=label,
            markersize=3.5,
            linewidth=1.1,
            elinewidth=0.7,
            capsize=2,
        )
    for (title, best), (marker, width, colour) in zip(page.titled_optima(study).items(), _RINGS):
        panel.plot(
            best.setting.point.swept()[x],
            quantity.mean(best.setting) / size,
            marker,
            label=f"{title}\n{best.setting.point}",
            zorder=3,
            markersize=width,
            color=colour,
            fillstyle="none",
        )
    panel.set(xlabel=f"{_NAMES[x]} ({UNITS[x]})", ylabel=f"{quantity.name} ({unit})")
    panel.margins(0.07, 0.12)
    panel.set_ylim(bottom=max(0, panel.get_ylim()[0]))
    if len(ticks := _values(study, x)) <= 8 and _well_spaced(ticks):
        panel.set_xticks(ticks)


def _well_spaced(ticks: list[float]) -> bool:
    return all(b - a >= (ticks[-1] - ticks[0]) / 7.5 for a, b in zip(ticks, ticks[1:]))
