"""The figure of one study or of several, as wide as a two-column page."""

from __future__ import annotations

import io
import itertools
import textwrap
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpuhooks.analysis.optional_libraries import needed_for
from gpuhooks.records.sweep import UNITS
from gpuhooks.study.sweep import page, plot_panels
from gpuhooks.study.sweep.caption import missed_clock, reference
from gpuhooks.study.sweep.plot_panels import ENERGY, TIME, Line, Quantity
from gpuhooks.study.sweep.result import Measured, Study
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

KINDS = ("pdf", "png", "svg")
MAX_STUDIES, _MAX_LINES = 6, 40
_WIDTH_IN, _HEIGHT_IN, _GAP_IN = 7, 3.4, 0.05
_STYLE: dict[Any, Any] = {
    "font.size": 7,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "gpuhooks",  # the same runs give the same file
    "text.parse_math": False,  # a phase's name is the job's text
    "text.usetex": False,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.frameon": False,
}
_UNDATED: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
# These stay apart for colour-blind readers. In grey, the markers and the dashes tell.
_COLOURS = ("#0072b2", "#e69f00", "#000000", "#cc79a7", "#009e73", "#56b4e9")
_MARKERS, _DASHES = "o^svDP<>p", ("-", "--", ":", "-.")
_JOULES = {"MJ": 1e6, "kJ": 1e3, "J": 1.0, "mJ": 1e-3}
_SECONDS = {"h": 3600.0, "min": 60.0, "s": 1.0, "ms": 1e-3}


def figure(studies: Mapping[str, Study], kind: str, caption: str, relative: bool) -> bytes:
    """The studies are named by their labels, and each has a usable run."""
    with needed_for("--plot"):
        import matplotlib
        from matplotlib.figure import Figure
        from matplotlib.transforms import Bbox

    lines = _lines(studies)
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawing = Figure(figsize=(_WIDTH_IN, _HEIGHT_IN), dpi=300, layout="constrained")
        _draw(drawing, lines, list(studies.values()), relative)
        # The legend and the caption hang below the panels, which keep their size however long.
        bottom_in = _add_legend(drawing, lines, list(studies.values()))
        if not caption and any(study.simulated for study in studies.values()):
            caption = "SIMULATED GPUs"
        bottom_in = _add_caption(drawing, caption, bottom_in) if caption else bottom_in
        box = Bbox.from_extents(0, bottom_in - _GAP_IN, _WIDTH_IN, _HEIGHT_IN)
        drawing.savefig(data := io.BytesIO(), format=kind, bbox_inches=box, metadata=_UNDATED[kind])
    return data.getvalue()


def _lines(studies: Mapping[str, Study]) -> list[Line]:
    """The setting with most values goes along the axis, and the others get a line for each."""
    from matplotlib import colormaps

    lines: list[Line] = []
    for number, (label, study) in enumerate(studies.items()):
        columns = [setting.point.columns() for setting in study.measured]
        axis = max(columns[0], key=lambda name: len({each[name] for each in columns}))
        groups: dict[str, list[Measured]] = {}
        for setting, each in zip(study.measured, columns):
            rest = [(value, UNITS[name]) for name, value in each.items() if name != axis]
            names = ("default clock" if v is None else f"{v:g} {unit}" for v, unit in rest)
            groups.setdefault(", ".join(names), []).append(setting)
        for at, (rest_name, settings) in enumerate(groups.items()):
            colour: Any = _COLOURS[number]
            if len(studies) == 1 and len(groups) > 1:
                colour = colormaps["viridis"](0.8 * at / (len(groups) - 1))
            name = ", ".join(filter(None, (printable(label, 200) * (len(studies) > 1), rest_name)))
            marker, dashes = _MARKERS[len(lines) % len(_MARKERS)], _DASHES[len(lines) % 4]
            lines.append(Line(study, axis, settings, name, colour, marker, dashes))
    if len(lines) > _MAX_LINES:
        raise InputError(f"the figure would have {len(lines)} lines, and the limit is {_MAX_LINES}")
    return lines


def _quantity(name: str, units: Mapping[str, float], top: float, relative: bool) -> Quantity:
    unit = next((unit for unit, size in units.items() if top >= 5 * size), [*units][-1])
    return Quantity(name, unit, None if relative else units[unit])


def _draw(drawing: Figure, lines: list[Line], studies: list[Study], relative: bool) -> None:
    first, is_overlay = studies[0], len(studies) > 1
    settings = [setting for study in studies for setting in study.measured]
    energy = _quantity(ENERGY, _JOULES, max(each.energy_j for each in settings), relative)
    time = _quantity(TIME, _SECONDS, max(each.time_s for each in settings), relative)
    # A clock sweep and a power sweep share no horizontal axis, so each kind has a column.
    axes = list(dict.fromkeys(line.axis for line in lines))
    widths = [1.0] * len(axes) + [1.15 if len(axes) == 1 else 1.4]
    grid = drawing.add_gridspec(2, len(axes) + 1, width_ratios=widths)

    def finish(panel: Axes, y: Quantity, has_percent: bool) -> None:
        level = y.of(first, reference(first))
        panel.axhline(level, color="0.55", linewidth=0.6, zorder=1)
        panel.set_ylim(bottom=max(-100 if relative else 0, panel.get_ylim()[0]))
        if relative:
            panel.yaxis.set_major_formatter(plot_panels.signed)
        elif has_percent:
            plot_panels.add_percent_axis(panel, "right", level, y.name)

    for row, quantity in enumerate((energy, time)):
        panels: list[Axes] = []
        for column, axis in enumerate(axes):
            panels.append(
                drawing.add_subplot(grid[row, column], sharey=panels[0] if column else None)
            )
            its = [line for line in lines if line.axis == axis]
            plot_panels.against_setting(panels[-1], its, quantity, is_overlay, len(axes) > 1)
            panels[-1].label_outer()
        for panel in panels:
            finish(panel, quantity, panel is panels[-1])
    panel = drawing.add_subplot(grid[:, -1])
    plot_panels.against_time(panel, lines, time, energy, is_overlay)
    finish(panel, energy, True)
    level = time.of(first, reference(first))
    panel.axvline(level, color="0.55", linewidth=0.6, zorder=1)
    panel.set_xlim(left=max(-100 if relative else 0, panel.get_xlim()[0]))
    if relative:
        panel.xaxis.set_major_formatter(plot_panels.signed)
    else:
        plot_panels.add_percent_axis(panel, "top", level, time.name)
    drawing.draw_without_rendering()
    drawing.set_layout_engine("none")
    plot_panels.name_points(panel, lines, time, energy)


def _add_legend(drawing: Figure, lines: list[Line], studies: list[Study]) -> float:
    """Return where it ends, in inches above the panels' lower edge."""
    from matplotlib.lines import Line2D

    def entry(label: str, **style: Any) -> tuple[Artist, str]:
        return Line2D([], [], **style), textwrap.fill(label, 52)

    named = [
        entry(ln.label, color=ln.colour, marker=ln.marker, linestyle=ln.dashes, ms=3.5, lw=1)
        for ln in lines
        if ln.label
    ]
    optima = page.titled_optima(studies[0]).items()
    titles = ["Least energy"] if studies[1:] else [f"{t}: {b.setting.point}" for t, b in optima]
    keys = [entry(title, mew=0.8, **ring) for title, ring in zip(titles, plot_panels.RINGS)]
    keys.append(entry("Pareto front", color="black", **plot_panels.FRONT))
    if any(line.runs for line in lines):
        keys.append(entry("One run", color="black", **plot_panels.RUN))
    if any(map(missed_clock, itertools.chain.from_iterable(s.measured for s in studies))):
        star = {"marker": plot_panels.STAR, "ms": 5, "mew": 0.7, "ls": "", "color": "black"}
        keys.append(entry("Clock seen is not that asked for", **star))
    if any(map(plot_panels.spoiled_runs, studies)):
        keys.append(entry("Spoiled run, if in range", **plot_panels.SPOILED))
    top_in = 0.0
    for entries in filter(None, (named, keys)):
        for columns in range(min(len(entries), 5), 0, -1):
            legend = drawing.legend(
                *zip(*entries), ncols=columns, loc="upper center", borderaxespad=0,
                bbox_to_anchor=(0.5, top_in / _HEIGHT_IN), labelspacing=0.9,
            )  # fmt: skip
            box = legend.get_window_extent()
            if box.width <= drawing.bbox.width or columns == 1:
                break
            legend.remove()
        top_in = box.y0 / drawing.dpi
    return top_in


def _add_caption(drawing: Figure, caption: str, top_in: float) -> float:
    """Return where it ends."""
    text = drawing.text(0.01, (top_in - _GAP_IN) / _HEIGHT_IN, "", va="top", linespacing=1.3)
    for characters in range(140, 20, -5):
        text.set_text("\n".join(textwrap.fill(part, characters) for part in caption.splitlines()))
        if (box := text.get_window_extent()).width <= 0.97 * drawing.bbox.width:
            break
    return float(box.y0 / drawing.dpi)
