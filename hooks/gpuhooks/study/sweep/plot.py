"""A study's figure: energy and time against the setting, the width of a two-column page."""

from __future__ import annotations

import io
import warnings
from typing import TYPE_CHECKING, Any

from gpuhooks.analysis.extra import needed_for
from gpuhooks.analysis.report.parts import Report
from gpuhooks.records.sweep import UNITS
from gpuhooks.study.sweep import page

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
_PANELS = (
    ("Energy", "energy_j", "energy_ci_j", {"MJ": 1e6, "kJ": 1e3, "J": 1.0, "mJ": 1e-3}),
    ("Time", "time_s", "time_ci_s", {"h": 3600.0, "min": 60.0, "s": 1.0, "ms": 1e-3}),
)


def figure(study: Report, kind: str) -> bytes:
    with needed_for("--plot"):
        import matplotlib
        from matplotlib.figure import Figure

    measured = [setting for setting in study["settings"] if setting["runs"]]
    # The setting with more values goes along the axis, and the other, if any, gets a line each.
    x, *second = sorted(study["swept"], key=lambda axis: -len({s[axis] for s in measured}))
    series: dict[str | None, list[Report]] = {None: measured}
    for axis in second:
        values = sorted({setting[axis] for setting in measured})
        series = {f"{v:g} {UNITS[axis]}": [s for s in measured if s[axis] == v] for v in values}
    shades = [matplotlib.colormaps["viridis"](0.85 * n / len(series)) for n in range(len(series))]
    colours: list[Any] = shades if second else ["#0072b2"]

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawing = Figure(figsize=(7, 3), layout="constrained")
        for panel, (name, key, margin, units) in zip(drawing.subplots(1, 2), _PANELS):
            top = max(setting[key] for setting in measured)
            unit = next((u for u, size in units.items() if top >= 1.5 * size), [*units][-1])
            for number, (label, settings) in enumerate(series.items()):
                panel.errorbar(
                    [s[x] for s in settings],
                    [s[key] / units[unit] for s in settings],
                    [
                        float("nan") if s[margin] is None else s[margin] / units[unit]
                        for s in settings
                    ],
                    marker=_MARKERS[number % len(_MARKERS)],
                    color=colours[number],
                    label=label,
                    markersize=3.5,
                    linewidth=1.1,
                    elinewidth=0.7,
                    capsize=2,
                )
            _ring_optima(panel, study, x, key, units[unit])
            panel.set(xlabel=f"{_NAMES[x]} ({UNITS[x]})", ylabel=f"{name} ({unit})")
            panel.margins(0.07, 0.12)
            panel.set_ylim(bottom=max(0, panel.get_ylim()[0]))
            if len(ticks := sorted({s[x] for s in measured})) <= 8 and _well_spaced(ticks):
                panel.set_xticks(ticks)
        handles, labels = panel.get_legend_handles_labels()
        drawing.legend(handles[:3], labels[:3], loc="outside lower center", ncols=3, fontsize=7)
        if second:
            title = _NAMES[second[0]]
            drawing.legend(handles[3:], labels[3:], loc="outside right center", title=title)
        bars = any(setting["time_ci_s"] is not None for setting in measured)
        if notes := page.scope(study) + ["bars: 95 % confidence intervals"] * bars:
            drawing.suptitle(", ".join(notes), fontsize=7, wrap=True)
        drawing.savefig(data := io.BytesIO(), format=kind, dpi=300)
    return data.getvalue()


def _ring_optima(panel: Axes, study: Report, x: str, key: str, unit: float) -> None:
    for (optimum, title), (marker, size, colour) in zip(page.titles(study).items(), _RINGS):
        best = study[optimum]
        label = f"{title}\n{best['setting']}"
        style: dict[str, Any] = {"markersize": size, "color": colour, "fillstyle": "none"}
        panel.plot(best[x], best[key] / unit, marker, label=label, zorder=3, **style)


def _well_spaced(ticks: list[float]) -> bool:
    return all(b - a >= (ticks[-1] - ticks[0]) / 7.5 for a, b in zip(ticks, ticks[1:]))
