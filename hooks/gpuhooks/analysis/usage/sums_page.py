"""The sums of `gpuhooks usage` as text, and as CSV."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from typing import TextIO

from gpuhooks.analysis.usage.sums import Figures, UsageReport
from gpuhooks.records.rows import safe_cell
from gpuhooks.system.text import table

_NOTABLE_PART = 0.01
_MAX_DECIMALS = 6


def page(report: UsageReport) -> Iterator[str]:
    query = report.query
    if report.rows:
        yield f"Jobs that ended {query.period}{' (simulated)' if report.total.simulated else ''}"
        yield from _table(report)
        yield from _notes(report)
    else:
        which = "such job" if query.only or query.nodelist else "job"
        yield f"The ledger has no {which} that ended {query.period}"
    if report.scope_note:
        yield report.scope_note


def write_csv(report: UsageReport, file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*report.query.labels, *report.total.to_dict()])
    writer.writerows(map(_csv_cell, row.to_dict().values()) for row in report.rows)


def _csv_cell(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else safe_cell(value)


def _table(report: UsageReport) -> list[str]:
    labels, totals = report.query.labels, _columns(report, report.total)
    decimals = [_decimals(least, total) for _, total, least in totals]

    def cells(figures: Figures) -> Iterator[str | None]:
        for (title, value, _), places in zip(_columns(report, figures), decimals):
            lacks = "+" if title == "kWh" and figures.energy_partial else ""
            yield None if value is None else f"{value:,.{places}f}{lacks}"

    names = [label.removesuffix("_id").title() for label in labels]
    rows: list[Sequence[object]] = [
        [*names, *(title for title, _, _ in totals)],
        *([*row.labels.values(), *cells(row.figures)] for row in report.rows),
        ["Total", *("" for _ in labels[1:]), *cells(report.total)],
    ]
    return table(rows, right=range(len(labels), len(labels) + len(totals)))


def _columns(report: UsageReport, figures: Figures) -> list[tuple[str, float | None, int]]:
    """The title, the value and the least number of decimals of each figure that is shown."""
    columns: list[tuple[str, float | None, int]] = []
    if "job" not in report.query.by:
        columns.append(("Jobs", figures.jobs, 0))
    columns += [
        ("GPU-hours", figures.gpu_hours, 1),
        ("Wasted", figures.wasted_gpu_hours, 1),
        ("Wasted %", figures.wasted_pct, 0),
        ("kWh", figures.energy_kwh, 1),
    ]
    if report.tariff.price_per_kwh is not None:
        columns.append((f"Cost {report.tariff.currency}".strip(), figures.cost, 2))
    if report.tariff.co2_g_per_kwh is not None:
        columns.append(("CO2 kg", figures.co2_kg, 1))
    return columns


def _decimals(least: int, total: float | None) -> int:
    """As many as a trial's few seconds need, and no more than a year's total does."""
    if not least or not total:
        return least
    enough = (places for places in range(least, _MAX_DECIMALS) if total * 10**places >= 100)
    return next(enough, _MAX_DECIMALS)


def _percent(part: float) -> str:
    return f"{100 * part:.0f} %" if part >= _NOTABLE_PART else "under 1 %"


def _notes(report: UsageReport) -> Iterator[str]:
    if report.has_more_rows:
        shown = len(report.rows)
        yield f"These are the first {shown} rows; the total has all, and -n 0 shows them."
    total, hours = report.total, report.total.gpu_hours
    if hours and (part := 1 - total.measured_gpu_hours / hours) >= _NOTABLE_PART:
        yield f"{100 * part:.0f} % of the GPU-hours were not measured, and don't count as wasted."
    if hours and total.energy_partial:
        part_text = _percent(total.unmetered_gpu_hours / hours)
        yield f"The energy of {part_text} of the GPU-hours is unknown, and is left out (+)."
    if hours and total.estimated_gpu_hours:
        part_text = _percent(total.estimated_gpu_hours / hours)
        yield f"Slurm has not confirmed {part_text} of the GPU-hours, which may still change."
    if total.energy_kwh and total.estimated_kwh:
        part_text = _percent(total.estimated_kwh / total.energy_kwh)
        yield f"For want of a counter, {part_text} of the energy is estimated from power samples."
    if count := total.incomplete_records:
        yield f"Records that had no Epilog, and so an estimated end: {count}."
