"""How a report's figures are written, for the terminal and the HTML page alike."""

from __future__ import annotations

import signal
import textwrap
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from gpuhooks.analysis.report.nodes import natural
from gpuhooks.system.text import printable, terminal_width

if TYPE_CHECKING:  # `top` has no use for these, and they are slow to import
    from gpuhooks.analysis.report.model import GpuReport, JobReport


def joules(value: float | None, beside: float = 0) -> str:
    """It has the unit of the figure that it stands `beside`, if that is larger."""
    if value is None:
        return "unknown"
    for unit, size in (("GJ", 1e9), ("MJ", 1e6), ("kJ", 1e3)):
        if max(abs(value), abs(beside)) >= 10 * size:
            return f"{value / size:,.1f} {unit}"
    return f"{value:,.0f} J"


def watt_hours(energy_j: float) -> str:
    if energy_j >= 3.6e10:
        return f"{energy_j / 3.6e9:,.1f} MWh"
    return f"{energy_j / 3600:,.3g} Wh" if energy_j < 3.59e6 else f"{energy_j / 3.6e6:,.1f} kWh"


def local_time(unix_time: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


def outcome(report: JobReport) -> str:
    if report.refusals:
        return "refused"
    if report.running:
        return "running"
    if report.ended_by:
        return printable(report.ended_by, 20)
    if number := report.exit_signal:
        return next((s.name for s in signal.Signals if s == number), f"signal {number}")
    if report.exit_code is None:
        return printable(report.state or "end unknown", 20)
    return f"exit {report.exit_code}"


def known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of those that are known."""
    found = known(values)
    return sum(found) / len(found) if found else None


def weighted_mean(weighed: Iterable[tuple[float | None, float]]) -> float | None:
    """Of the values that are known. Each comes with its weight."""
    total = weights = 0.0
    for value, weight in weighed:
        if value is not None and weight > 0:
            total, weights = total + value * weight, weights + weight
    return total / weights if weights else None


def rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)


def percent(part: float | None, of: float | None) -> float | None:
    return round(100 * part / of, 1) if part is not None and of else None


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def whole(value: float | None) -> str | None:
    return None if value is None else f"{value:,.0f}"


def about(estimated: bool) -> str:
    """The mark that goes before an estimate."""
    return "~" if estimated else ""


def by_number(gpus: Sequence[GpuReport]) -> list[GpuReport]:
    """A report has each node's GPUs in Slurm's order, which need not be NVML's."""
    return sorted(gpus, key=lambda gpu: (natural(gpu.node), gpu.nvml_index))


def sparkline(values: Sequence[float | None], top: float, bars: str, most: int = 14) -> str:
    """From zero to `top`. A blank is a stretch with no samples."""
    width, line = min(len(values), most), ""
    for at in range(width):
        stretch = values[at * len(values) // width : (at + 1) * len(values) // width]
        if (level := mean(stretch)) is None:
            line += " "
        else:
            height = min(1, max(0, level / top)) if top > 0 else 0
            line += bars[round(height * (len(bars) - 1))]
    return line


def wrapped(
    texts: Iterable[str], indent: str = "", hanging: str = "  ", width: int | None = None
) -> list[str]:
    """With no `width`, only a terminal's lines are broken, so that grep finds a whole sentence."""
    width = width or terminal_width() or 10**6
    wrapper = textwrap.TextWrapper(
        width, indent, hanging, break_long_words=False, break_on_hyphens=False
    )
    return [line for text in texts for line in wrapper.wrap(printable(text))]


def paragraphs(blocks: Iterable[Sequence[str]]) -> list[str]:
    """The blocks that have any lines, with a blank line between them."""
    return [line for block in blocks if block for line in ("", *block)][1:]
