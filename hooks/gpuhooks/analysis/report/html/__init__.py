"""A report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from gpuhooks import __version__
from gpuhooks.analysis.optional_libraries import needed_for
from gpuhooks.analysis.report import heading, listing, page, phase_page
from gpuhooks.analysis.report.formatting import (
    about,
    by_number,
    joules,
    known,
    mean,
    watt_hours,
    whole,
)
from gpuhooks.analysis.report.html import charts, heat
from gpuhooks.analysis.report.html.timeline import timeline
from gpuhooks.analysis.report.model import ArrayReport, GpuReport, JobReport
from gpuhooks.analysis.report.run import Run
from gpuhooks.system.text import duration, printable

# These keep the page's size in bounds. Each table says what it leaves out.
_MAX_PROCESSES, _MAX_ROWS, _MAX_FINDINGS = 500, 4096, 200
_OPEN_ROWS = 16

Rows = list[Sequence[object]]


def job_html(run: Run, report: JobReport) -> str:
    """The charts over time need the run's samples, which a report does not hold."""
    attempts = [attempt.report for attempt in report.attempts]
    gpus, line = by_number(report.gpus), timeline(run)
    stragglers = _stragglers(report)
    maps = heat.heat_maps([gpu for gpu in gpus if not gpu.unidentified], stragglers)
    return _render(
        "job.html",
        title=f"Job {report.label}" + (f" ({report.name})" if report.name else ""),
        report=report,
        heading=heading.heading(report),
        remarks=heading.remarks(report),
        setup=heading.setup(report),
        figures=_figures(report),
        refusals=report.refusals,
        findings=report.findings,
        drawn=charts.Charts(line, report, stragglers),
        step=f"{line.step_s:.3g} s" if line.step_s < 120 else f"{line.step_s / 60:,.0f} min",
        maps=maps,
        first_map=max(maps, key=lambda found: found.contrast, default=None),
        stragglers=stragglers,
        phases=_phase_rows(report),
        metrics=_metric_rows(report),
        settings=page.setting_rows(report),
        gpus=_gpu_rows(gpus),
        processes=page.process_rows(report, _MAX_PROCESSES),
        attempts=listing.rows(attempts, without=listing.SAME_IN_ONE_JOB) if attempts[1:] else [],
    )


def array_html(report: ArrayReport) -> str:
    elements = report.elements
    findings = [
        replace(finding, message=f"{element.label}: {finding.message}")
        for element in elements
        for finding in element.findings
    ]
    return _render(
        "array.html",
        title=f"Array {report.array_job_id}",
        report=report,
        heading=heading.array_heading(report),
        refusals=[],
        findings=findings,
        elements=listing.rows(elements, without=listing.SAME_IN_ONE_JOB),
    )


def _render(template: str, **values: object) -> str:
    with needed_for("--html"):
        import jinja2

    def shown(value: object) -> object:
        return "-" if value is None else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.dirname(__file__)),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=shown,
    )
    environment.filters["text"] = lambda value: printable(str(shown(value)), 600)
    environment.globals.update(
        version=__version__,
        WIDTH=charts.WIDTH,
        HEIGHT=charts.HEIGHT,
        MAX_PHASES=charts.MAX_PHASES,
        MAX_ROWS=_MAX_ROWS,
        MAX_FINDINGS=_MAX_FINDINGS,
        OPEN_ROWS=_OPEN_ROWS,
    )
    return environment.get_template(template).render(values)


def _stragglers(report: JobReport) -> list[str]:
    found = [finding for finding in report.findings if finding.kind == "straggler"]
    return [name for finding in found for name in finding.gpus]


def _figures(report: JobReport) -> list[tuple[str, str]]:
    gpus, energy = report.gpus, report.energy_j
    mark = about(any(gpu.energy_estimated for gpu in gpus))
    util = mean(gpu.util_mean_pct for gpu in gpus)
    watts = mean(gpu.power_mean_w for gpu in gpus)
    mhz = mean(gpu.sm_clock_mean_mhz for gpu in gpus)
    peak = max(known(gpu.memory_peak_mib for gpu in gpus), default=None)
    figures = {
        "time": duration(report.duration_s),
        "energy": None if energy is None else mark + watt_hours(energy),
        "mean power of a GPU": None if watts is None else f"{mark}{watts:,.0f} W",
        "mean utilisation": None if util is None else f"{util:.0f} %",
        "mean SM clock": None if mhz is None else f"{mhz:,.0f} MHz",
        "peak memory of a GPU": None if peak is None else f"{peak / 1024:,.1f} GiB",
    }
    return [(name, text or "unknown") for name, text in figures.items()]


def _phase_rows(report: JobReport) -> Rows:
    rows: Rows = [("Phase", "Times", "Time", "Energy", "Mean W, all GPUs", "SM MHz")]
    for phase in report.phases:
        mark, watts = about(phase.energy_estimate), whole(phase.power_mean_w)
        rows.append((
            phase.name, len(phase.spans), duration(phase.duration_s),
            mark + joules(phase.energy_j), watts and mark + watts, whole(phase.sm_clock_mean_mhz),
        ))  # fmt: skip
    return rows


def _metric_rows(report: JobReport) -> Rows:
    rows: Rows = [phase_page.METRIC_HEADING]
    owners = [(phase.name, phase.metrics) for phase in report.phases]
    for owner, metrics in [*owners, ("whole job", report.metrics)]:
        rows += [phase_page.metric_row(name, owner, metric) for name, metric in metrics.items()]
    return rows


def _gpu_rows(gpus: Sequence[GpuReport]) -> Rows:
    names = ("Mean W", "Peak W", "Util %", "SM active %", "SM MHz", "Peak MiB", "Peak °C")
    rows: Rows = [("GPU", "UUID", "Energy", *names)]
    for gpu in gpus:
        energy = about(gpu.energy_estimated) + joules(gpu.energy_j)
        figures = (
            gpu.power_mean_w, gpu.power_peak_w, gpu.util_mean_pct, gpu.sm_active_mean_pct,
            gpu.sm_clock_mean_mhz, gpu.memory_peak_mib, gpu.temperature_peak_c,
        )  # fmt: skip
        rows.append(
            (gpu.place, None if gpu.unidentified else gpu.uuid, energy, *map(whole, figures))
        )
    return rows
