"""The sums of `gpuhooks usage` as text, and as CSV."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TextIO

from gpuhooks.analysis.tariff import Tariff
from gpuhooks.analysis.usage.figures import Figures
from gpuhooks.analysis.usage.job_details import JobDetails
from gpuhooks.analysis.usage.ledgers import OWN
from gpuhooks.analysis.usage.sums import UsageReport
from gpuhooks.records.rows import safe_cell
from gpuhooks.system.text import table

_NOTABLE_PART = 0.01
_MAX_DECIMALS = 6
_TITLES = {"job_id": "Job", "qos": "QOS", "clock": "Clock MHz"}
_OF_A_JOB = ("state", "start", "end", "elapsed")
_COMPARED = {"model", "profile", "clock"}  # Groups that are set against each other for energy.


@dataclass(frozen=True)
class _Cell:
    title: str
    value: float | None
    least_decimals: int = 0
    is_partial: bool = False


def page(report: UsageReport) -> Iterator[str]:
    query = report.query
    if report.rows:
        yield heading(report)
        rows, first_figure = cells(report)
        yield from table(rows, right=range(first_figure, len(rows[0])))
        if report.has_more_rows:
            shown = len(report.rows)
            yield f"These are the first {shown} rows; the total has all, and -n 0 shows them."
        yield from notes(report.total, report.tariff)
        if {"profile", "clock"} & {*query.by} and not {"name", "job"} & {*query.by}:
            yield "A slower job draws less for longer: add `name` to --by, and compare its kWh/job."
    else:
        which = "such job" if query.only or query.nodelist else "job"
        source = "You have" if report.ledgers.scope == OWN else "The ledger has"
        yield f"{source} no {which} that {_ended(report)} {query.period}"
    if report.ledgers.scope_note:
        yield report.ledgers.scope_note


def heading(report: UsageReport) -> str:
    simulated = " (simulated)" if report.total.simulated else ""
    return f"Jobs that {_ended(report)} {report.query.period}{simulated}"


def _ended(report: UsageReport) -> str:
    return "still run, or ended" if report.ledgers.has_running and report.rows else "ended"


def write_csv(report: UsageReport, file: TextIO) -> None:
    of_a_job = [field.name for field in fields(JobDetails)] if "job" in report.query.by else []
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*report.query.labels, *report.total.to_dict(), *of_a_job])
    writer.writerows(map(_csv_cell, row.to_dict().values()) for row in report.rows)


def _csv_cell(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else safe_cell(value)


def cells(report: UsageReport) -> tuple[list[Sequence[str | None]], int]:
    """The table, from its titles to its total, and its first column of figures."""
    totals = _columns(report, report.total)
    decimals = [_decimals(total.least_decimals, total.value) for total in totals]

    def shown(figures: Figures) -> Iterator[str | None]:
        for cell, places in zip(_columns(report, figures), decimals):
            yield None if cell.value is None else f"{cell.value:,.{places}f}{'+' * cell.is_partial}"

    of_a_job = _OF_A_JOB if "job" in report.query.by else ()
    names = [_TITLES.get(name) or name.title() for name in (*report.query.labels, *of_a_job)]
    rows: list[Sequence[str | None]] = [[*names, *(total.title for total in totals)]]
    for row in report.rows:
        details = (getattr(row.job, name) for name in of_a_job)
        rows.append([*row.labels.values(), *details, *shown(row.figures)])
    rows.append(["Total", *("" for _ in names[1:]), *shown(report.total)])
    return rows, len(names)


def _columns(report: UsageReport, figures: Figures) -> list[_Cell]:
    by, tariff = set(report.query.by), report.tariff
    columns = [] if "job" in by else [_Cell("Jobs", figures.jobs)]
    columns += [
        _Cell("GPU-hours", figures.gpu_hours, 1),
        _Cell("Unused", figures.unused_gpu_hours, 1, figures.use_unknown_gpu_hours > 0),
        _Cell("Wasted", figures.wasted_gpu_hours, 1),
        _Cell("Wasted %", figures.wasted_pct),
        _Cell("GPU %", figures.gpu_util_pct),
        _Cell("GPU mem %", figures.gpu_memory_pct),
        _Cell("CPU %", figures.cpu_pct),
        _Cell("Mem %", figures.memory_pct),
        _Cell("kWh", figures.energy_kwh, 1, figures.energy_partial),
    ]
    if has_host := report.total.host_energy_kwh is not None:
        columns.append(_Cell("Host kWh", figures.host_energy_kwh, 1, figures.host_energy_partial))
    if report.total.saved_kwh is not None:
        columns.append(_Cell("~Saved kWh", figures.saved_kwh, 1, figures.saved_partial))
    if by & _COMPARED:
        columns.append(_Cell("W/GPU", figures.mean_power_w))
    if by & _COMPARED and "job" not in by:
        columns.append(_Cell("GPU-h/job", figures.gpu_hours_per_job, 1))
        columns.append(_Cell("kWh/job", figures.kwh_per_job, 1))
    if tariff.price_per_kwh:
        title = f"Cost {tariff.currency}".strip()
        columns.append(_Cell(title, figures.cost, 2, figures.cost_partial))
        if has_host:
            title = f"Host cost {tariff.currency}".strip()
            columns.append(_Cell(title, figures.host_cost, 2, figures.host_cost_partial))
    if tariff.co2_g_per_kwh:
        columns.append(_Cell("CO2 kg", figures.co2_kg, 1, figures.co2_partial))
        if has_host:
            columns.append(_Cell("Host CO2 kg", figures.host_co2_kg, 1, figures.host_co2_partial))
    return columns


def _decimals(least: int, total: float | None) -> int:
    """As many as a trial's few seconds need, and no more than a year's total does."""
    if not least or not total:
        return least
    enough = (places for places in range(least, _MAX_DECIMALS) if abs(total) * 10**places >= 100)
    return next(enough, _MAX_DECIMALS)


def _percent(part: float) -> str:
    return f"{100 * part:.0f} %" if part >= _NOTABLE_PART else "under 1 %"


def notes(total: Figures, tariff: Tariff) -> Iterator[str]:
    """What the figures lack."""
    hours = total.gpu_hours
    if hours and total.running_gpu_hours:
        part_text = _percent(total.running_gpu_hours / hours)
        yield f"Jobs that still run have {part_text} of the GPU-hours."
    if hours and total.use_unknown_gpu_hours:
        part_text = _percent(total.use_unknown_gpu_hours / hours)
        yield f"The use of {part_text} of the GPU-hours is unknown: they are from before 0.4 (+)."
    if (total.cost_partial or total.co2_partial) and not total.energy_partial:
        yield "The cost or the CO2 leaves out jobs that ended before its factor's first date (+)."
    lacks_cost = tariff.price_per_kwh and total.cost is None
    if total.energy_kwh and (lacks_cost or (tariff.co2_g_per_kwh and total.co2_kg is None)):
        yield "The cost or the CO2 is unknown: these jobs ended before its factor's first date."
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
    yield from _host_notes(total)
    if total.saved_kwh is not None:
        error = f"{total.saved_error_kwh or 0:,.{_decimals(1, total.saved_kwh)}f} kWh"
        yield f"What gpu-clock=auto saved is an estimate (+/- {error}), and is that of the GPUs."
    if total.saved_partial:
        mark = " (+)" * (total.saved_kwh is not None)
        yield f"For some jobs with gpu-clock=auto, all or part of the saving is unknown{mark}."
    if count := total.incomplete_records:
        yield f"Records that had no Epilog, and so an estimated end: {count}."


def _host_notes(total: Figures) -> Iterator[str]:
    if not total.host_energy_kwh:
        return
    yield "The host's figures come on top of the GPUs', by each job's share of its nodes' CPUs."
    if total.host_cpus_only_kwh:
        part_text = _percent(total.host_cpus_only_kwh / total.host_energy_kwh)
        yield f"Of the host's energy, {part_text} is from meters of the CPUs and memory only."
    if total.gpu_hours and total.host_energy_partial:
        part_text = _percent(total.host_unmetered_gpu_hours / total.gpu_hours)
        yield f"For {part_text} of the GPU-hours, all or part of the host's energy is unknown (+)."
