"""The charts of a period: a column for each day or month."""

from __future__ import annotations

import datetime
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuhooks.analysis.pages.scale import Scale
from gpuhooks.analysis.usage.figures import Figures
from gpuhooks.analysis.usage.sums import UsageReport

_MOST_LABELS = 8


@dataclass(frozen=True)
class ColumnChart:
    title: str
    scale: Scale
    columns: list[tuple[str, list[float]]]  # Each has a tooltip, and its parts as percentages.
    labels: list[tuple[float, str]]


def kinds_of_hours(figures: Figures) -> list[float]:
    """Those that were used, unused, and of unknown use."""
    judged = figures.measured_gpu_hours - figures.use_unknown_gpu_hours
    unused = figures.unused_gpu_hours or 0
    return [max(0, judged - unused), unused, max(0, (figures.gpu_hours or 0) - judged)]


def charts(report: UsageReport) -> list[ColumnChart]:
    (step,) = report.query.by
    found = {row.labels[step] or "": row.figures for row in report.rows}
    dates = sorted({*found, *_dates(report, min(found))})
    stride = math.ceil(len(dates) / _MOST_LABELS)
    labels = [
        (round(100 * (at + 0.5) / len(dates), 1), date[5:] if step == "day" else date)
        for at, date in enumerate(dates)
    ][::stride]

    def chart(title: str, parts_of: Callable[[Figures], list[float]]) -> ColumnChart:
        amounts = {date: parts_of(figures) for date, figures in found.items()}
        scale = Scale(max(map(sum, amounts.values())))
        columns = [
            (f"{date}: {sum(parts):,.1f}" if parts else date, [*map(scale.pct, parts)])
            for date in dates
            for parts in [amounts.get(date, [])]
        ]
        return ColumnChart(title, scale, columns, labels)

    drawn = [chart("GPU-hours", kinds_of_hours)]
    if report.total.energy_kwh is not None:
        drawn.append(chart("kWh", lambda its: [] if its.energy_kwh is None else [its.energy_kwh]))
    return drawn


def _dates(report: UsageReport, first: str) -> list[str]:
    """A date with no job keeps its place. Months begin with the first job, as `--since` may not."""
    period, is_by_day = report.query.period, report.query.by[0] == "day"
    end = min(period.until or math.inf, time.time())
    last = datetime.date.fromtimestamp(end - 0.001)
    if is_by_day:
        day = datetime.date.fromtimestamp(period.since)
    else:
        day = datetime.date.fromisoformat(f"{first}-01")
    days = (day + datetime.timedelta(n) for n in range((last - day).days + 1))
    return [its.isoformat()[: 10 if is_by_day else 7] for its in days]
