"""Several runs side by side: a user's jobs, an array's elements, a requeued job's attempts."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.analysis.report.formatting import about, joules, local_time, mean, outcome, whole
from gpuhooks.analysis.report.heading import array_heading
from gpuhooks.analysis.report.job import total_energy
from gpuhooks.analysis.report.model import ArrayReport, JobReport
from gpuhooks.system.text import duration, paint, table

SAME_IN_ONE_JOB = ("Name", "User")
_NUMBERS = ("Time", "GPUs", "Energy", "Util %")
_HEADING = ("Job", "Name", "User", "Started", *_NUMBERS, "End", "Findings")


def rows(reports: Sequence[JobReport], without: Sequence[str] = ()) -> list[Sequence[object]]:
    return [
        [cell for cell, name in zip(row, _HEADING) if name not in without]
        for row in (_HEADING, *map(_row, reports))
    ]


def _row(report: JobReport) -> Sequence[object]:
    attempt = f" (attempt {report.attempt})" if report.attempt else ""
    return (
        report.label + attempt,
        report.name,
        report.user,
        local_time(report.started_at),
        duration(report.duration_s),
        len(report.gpus),
        about(any(gpu.energy_estimated for gpu in report.gpus)) + joules(report.energy_j),
        whole(mean(gpu.util_mean_pct for gpu in report.gpus)),
        outcome(report) + (", simulated" if report.simulated else ""),
        ",".join(dict.fromkeys(finding.kind for finding in report.findings)),
    )


def lines(reports: Sequence[JobReport], without: Sequence[str] = ()) -> list[str]:
    found = rows(reports, without)
    return table(found, right=[at for at, name in enumerate(found[0]) if name in _NUMBERS])


def attempt_lines(report: JobReport) -> list[str]:
    """There are none for a job that ran only once."""
    if len(reports := [attempt.report for attempt in report.attempts]) < 2:
        return []
    total = joules(total_energy(each.energy_j for each in reports))
    title = f"{len(reports)} attempts, {total} in all (--attempt N shows one):"
    return [title, *lines(reports, without=SAME_IN_ONE_JOB)]


def array_page(report: ArrayReport) -> list[str]:
    title, *rest = array_heading(report)
    listed = lines(report.elements, without=SAME_IN_ONE_JOB)
    more = f"For one element: gpuhooks report {report.elements[0].label}"
    return [paint(title, "bold"), *rest, "", *listed, "", more]
