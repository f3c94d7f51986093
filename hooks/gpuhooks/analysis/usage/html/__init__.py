"""The overview of `gpuhooks usage` as one HTML page, for a meeting."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from gpuhooks.analysis import pages
from gpuhooks.analysis.report.use_text import Bar
from gpuhooks.analysis.usage import sums_page
from gpuhooks.analysis.usage.figures import Figures
from gpuhooks.analysis.usage.html import columns
from gpuhooks.analysis.usage.overview import Overview
from gpuhooks.analysis.usage.sums import UsageReport

_TITLES = {
    "user": "Users with the most unused hours",
    "job": "Jobs with the most unused hours",
    "qos": "By QOS",
    "model": "By GPU model",
}
_NO_ROOM = ("Start", "End", "Elapsed", "Wasted %")  # A job's row must fit on a sheet of paper.


@dataclass(frozen=True)
class _Table:
    title: str
    rows: list[Sequence[str | None]]
    figures: range  # The columns that have them.
    shares: list[list[float]]  # Each row's kinds of hours, as percentages of the largest row.
    is_cut: bool


def usage_html(overview: Overview) -> str:
    query, over_time = overview.query, overview.over_time
    filters = [f"{name} {', '.join(values)}" for name, values in query.only.items()]
    filters += [f"nodes {query.nodelist}"] if query.nodelist else []
    only = [f"Only {'; '.join(filters)}"] if filters else []
    values: dict[str, object] = {"subtitles": [*sums_page.page(over_time), *only], "tables": []}
    if over_time.rows:
        asked = [(overview.asked, f"By {' and '.join(query.by)}")] if overview.asked else []
        groups = [(its, _TITLES.get(by, f"By {by}")) for by, its in overview.by.items()]
        step = over_time.query.by[0]
        values = {
            "subtitles": [
                sums_page.heading(over_time),
                *only,
                *filter(None, [over_time.ledgers.scope_note]),
            ],
            "totals": _totals(over_time),
            "bars": _bars(overview.total),
            "notes": list(sums_page.notes(overview.total, overview.over_time.tariff)),
            "damaged_lines": over_time.damaged_lines,
            "step": step,
            "charts": columns.charts(over_time),
            "tables": [_table(*its) for its in (*asked, *groups, (over_time, f"By {step}"))],
        }
    return pages.render(
        os.path.dirname(__file__),
        "usage.html",
        title=f"GPU usage {query.period}",
        headline="GPU usage",
        simulated=overview.total.simulated,
        **values,
    )


def _totals(report: UsageReport) -> list[tuple[str, str]]:
    """They are written as in the tables, with a + where a part is missing."""
    rows, first = sums_page.cells(report)
    total = {title or "": text for title, text in zip(rows[0][first:], rows[-1][first:])}
    names = {"Unused": "Unused GPU-hours", "Wasted": "Wasted GPU-hours"}
    names["~Saved kWh"] = "kWh saved by gpu-clock=auto, estimated"
    if (pct := report.total.unused_pct) is not None:
        names["Unused"] += f" ({pct:.0f} %)"
    return [(names.get(t, t), text or "unknown") for t, text in total.items() if "%" not in t]


def _bars(total: Figures) -> list[Bar]:
    return [
        Bar("GPU use", total.gpu_util_pct, "mean over the measured GPU-hours"),
        Bar("GPU memory", total.gpu_memory_pct, "the jobs' peaks, against the capacity"),
        Bar("CPU use", total.cpu_pct, "of the CPU time that the jobs were given"),
        Bar("Host memory", total.memory_pct, "the jobs' peaks, against what they were given"),
    ]


def _table(report: UsageReport, title: str) -> _Table:
    rows, first = sums_page.cells(report)
    left_out = _NO_ROOM if "job" in report.query.by else ()
    kept = [at for at, name in enumerate(rows[0]) if name not in left_out]
    hours = [columns.kinds_of_hours(row.figures) for row in report.rows]
    most = max(map(sum, hours), default=0) or 1
    return _Table(
        title,
        [[row[at] for at in kept] for row in rows],
        range(sum(at < first for at in kept), len(kept)),
        [[round(100 * part / most, 1) for part in its] for its in hours],
        report.has_more_rows,
    )
