"""The part of a report's page that shows what the job marked."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gpuhooks.analysis.report.formatting import paragraphs
from gpuhooks.analysis.report.gpus import cores
from gpuhooks.analysis.report.model import JobReport, Metric, Phase
from gpuhooks.system.text import table

METRIC_HEADING = ("Metric", "Of", "Value", "Efficiency")
_MAX_SHOWN = 20


def lines(report: JobReport) -> list[str]:
    """There are none for a job with no marks."""
    notes = [f"Marks: {problem}" for problem in report.mark_problems[:_MAX_SHOWN]]
    notes += [f"Provenance: {folder}" for folder in report.provenance[:_MAX_SHOWN]]
    return paragraphs([_phase_lines(report), _metric_lines(report), notes])


def metric_row(name: str, owner: str, metric: Metric) -> Sequence[object]:
    ratio, unit = metric.efficiency, "watt" if metric.is_rate else "joule"
    efficiency = None if ratio is None else f"{ratio:.4g} per {unit}"
    return (name, owner, f"{metric.value:.10g}", efficiency)


def error_text(phase: Phase) -> str | None:
    """It is rounded up, so that a phase with `~` never shows 2.0 %."""
    if phase.energy_error_j is None or not phase.energy_j:
        return None
    pct = round(100 * phase.energy_error_j / phase.energy_j, 3)
    return f"{math.ceil(10 * pct) / 10:.1f} %" if pct < 10 else f"{math.ceil(pct):,} %"


def with_host_column(
    rows: list[Sequence[object]], phases: Sequence[Phase], title: str, shown: Callable[[float], str]
) -> list[Sequence[object]]:
    """`rows` are a heading and the first phases."""
    if all(phase.host_energy_j is None for phase in phases):
        return rows
    cells = (
        f"~{shown(p.host_energy_j or 0)} +-{shown(p.host_energy_error_j or 0)}" for p in phases
    )
    return [(*row, cell) for row, cell in zip(rows, (title, *cells))]


def _phase_lines(report: JobReport) -> list[str]:
    if not (phases := report.phases):
        return []
    rows: list[Sequence[object]] = [
        ("Phase", "Times", "Seconds", "Joules", "Error", "Watts", f"{cores(report.gpus)} MHz")
    ]
    rows += [
        (
            phase.name,
            phase.times,
            f"{phase.duration_s:,.1f}",
            _figure(phase.energy_j, phase.energy_estimate),
            error_text(phase),
            _figure(phase.power_mean_w, phase.energy_estimate),
            _figure(phase.sm_clock_mean_mhz),
        )
        for phase in phases[:_MAX_SHOWN]
    ]
    rows = with_host_column(rows, phases, "Host J", lambda joules: f"{joules:,.0f}")
    text = table(rows, right=range(1, len(rows[0])))
    if len(phases) > _MAX_SHOWN:
        text.append(f"and {len(phases) - _MAX_SHOWN} more phases, which --json lists")
    if any(phase.energy_estimate or phase.host_energy_j for phase in phases):
        text.append("~ an estimate, whose error may be over 2 %")
    if phases[0].energy_partial:
        text.append("The energy of some GPUs is unknown, and is left out of the phases.")
    return text


def _metric_lines(report: JobReport) -> list[str]:
    entries = [(name, p.name, metric) for p in report.phases for name, metric in p.metrics.items()]
    # The job's row is left out where it would only repeat that of one phase.
    told = {(name, metric.marks) for name, _, metric in entries}
    entries += [
        (name, "job", m) for name, m in report.metrics.items() if (name, m.marks) not in told
    ]
    if not entries:
        return []
    rows = [METRIC_HEADING, *(metric_row(*entry) for entry in entries[:_MAX_SHOWN])]
    text = table(rows, right=range(2, 4))
    if len(entries) > _MAX_SHOWN:
        text.append(f"and {len(entries) - _MAX_SHOWN} more metrics, which --json lists")
    return text


def _figure(value: float | None, estimate: bool = False) -> str | None:
    if value is None:
        return None
    return f"~{float(f'{value:.3g}'):,.0f}" if estimate else f"{value:,.0f}"
