"""A report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from gpuhooks.analysis import pages
from gpuhooks.analysis.report import heading, listing, page, phase_page, use_text
from gpuhooks.analysis.report.formatting import about, by_number, count, joules, known, mean, whole
from gpuhooks.analysis.report.gpus import cores
from gpuhooks.analysis.report.host_energy import host_lines
from gpuhooks.analysis.report.html import heat
from gpuhooks.analysis.report.html.governor import Receipt
from gpuhooks.analysis.report.html.lanes import Lanes
from gpuhooks.analysis.report.html.over_time import OverTime
from gpuhooks.analysis.report.model import ArrayReport, GpuReport, JobReport
from gpuhooks.analysis.report.run import Run
from gpuhooks.system.text import duration

_MAX_PROCESSES = 500
_TIME_STYLES = {"start-up": "t0", "work": "t1", "pauses": "t2", "on unused GPUs": "t4"}

Rows = list[Sequence[object]]


def job_html(run: Run, report: JobReport) -> str:
    """The charts over time need the run's samples, which a report does not hold."""
    attempts = [attempt.report for attempt in report.attempts]
    gpus, stragglers = by_number(report.gpus), _stragglers(report)
    maps = heat.heat_maps([gpu for gpu in gpus if not gpu.unidentified], stragglers)
    *head, energy = heading.heading(report)
    return _render(
        "job.html",
        report,
        head,
        title=f"Job {report.label}" + (f" ({report.name})" if report.name else ""),
        bars=use_text.bars(report)[: None if report.efficiency.time_limit_s else -1],
        time_parts=[
            (_TIME_STYLES.get(name, "t3"), name, duration(seconds), pct)
            for name, seconds, pct in use_text.time_parts(report)
        ],
        speed=use_text.speed_figures(report),
        energy=energy,
        host_lines=host_lines(report),
        cost=use_text.cost_line(report),
        remarks=heading.remarks(report),
        setup=heading.setup(report),
        drawn=OverTime(run, report, stragglers),
        receipt=report.governor and Receipt(report, report.governor),
        lanes=Lanes(report),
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
        report,
        [*heading.array_heading(report), *filter(None, [use_text.cost_line(report)])],
        title=f"Array {report.array_job_id}",
        bars=[_mean_bar(bars) for bars in zip(*map(use_text.bars, elements))],
        findings=findings,
        all_clear=not report.unrecorded_elements and all(its.all_clear for its in elements),
        elements=listing.rows(elements, without=listing.SAME_IN_ONE_JOB),
    )


def _render(
    template: str, report: JobReport | ArrayReport, head: Sequence[str], **values: object
) -> str:
    return pages.render(
        os.path.dirname(__file__),
        template,
        report=report,
        headline=head[0].removesuffix("  [SIMULATED GPUs]"),
        simulated=report.simulated,
        subtitles=head[1:],
        next_time_title=use_text.NEXT_TIME,
        next_time_notes=use_text.next_time_notes(report.next_time),
        **values,
    )


def _mean_bar(bars: Sequence[use_text.Bar]) -> use_text.Bar:
    if not (pcts := known(bar.pct for bar in bars)):
        lacks_limit = all(bar.lacks_limit for bar in bars)
        return use_text.Bar(bars[0].label, None, "no known limit" * lacks_limit, lacks_limit)
    some = f"only {len(pcts)} of " * (len(pcts) < len(bars))
    ends = " to ".join(dict.fromkeys(f"{pct:.0f}" for pct in (min(pcts), max(pcts))))
    detail = f"mean of {some}{count(len(bars), 'run')}, each {ends} %"
    return use_text.Bar(bars[0].label, mean(pcts), detail)


def _stragglers(report: JobReport) -> list[str]:
    found = [finding for finding in report.findings if finding.kind == "straggler"]
    return [name for finding in found for name in finding.gpus]


def _phase_rows(report: JobReport) -> Rows:
    clock = f"{cores(report.gpus)} MHz"
    rows: Rows = [("Phase", "From", "Times", "Time", "Energy", "Error", "Mean W, all GPUs", clock)]
    for phase in report.phases:
        mark, watts = about(phase.energy_estimate), whole(phase.power_mean_w)
        rows.append((
            phase.name, duration(max(0, phase.started_at - report.started_at)),
            phase.times, duration(phase.duration_s),
            mark + joules(phase.energy_j), phase_page.error_text(phase),
            watts and mark + watts, whole(phase.sm_clock_mean_mhz),
        ))  # fmt: skip
    return phase_page.with_host_column(rows, report.phases, "Host energy", joules)


def _metric_rows(report: JobReport) -> Rows:
    rows: Rows = [phase_page.METRIC_HEADING]
    owners = [(phase.name, phase.metrics) for phase in report.phases]
    for owner, metrics in [*owners, ("whole job", report.metrics)]:
        rows += [phase_page.metric_row(name, owner, metric) for name, metric in metrics.items()]
    return rows


def _gpu_rows(gpus: Sequence[GpuReport]) -> Rows:
    names = (
        "Mean W",
        "Peak W",
        "Util %",
        "Quiet %",
        f"{cores(gpus)} active %",
        f"{cores(gpus)} MHz",
        "Peak MiB",
        "Peak °C",
    )
    rows: Rows = [("GPU", "UUID", "Energy", *names)]
    for gpu in gpus:
        energy = about(gpu.energy_estimated) + joules(gpu.energy_j)
        figures = (
            gpu.power_mean_w, gpu.power_peak_w, gpu.util_mean_pct, gpu.quiet_pct,
            gpu.sm_active_mean_pct, gpu.sm_clock_mean_mhz, gpu.memory_peak_mib,
            gpu.temperature_peak_c,
        )  # fmt: skip
        rows.append(
            (gpu.place, None if gpu.unidentified else gpu.uuid, energy, *map(whole, figures))
        )
    return rows
