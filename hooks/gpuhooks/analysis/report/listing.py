"""Several runs side by side: a user's jobs, an array's elements, a requeued job's attempts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gpuhooks.analysis.report.formatting import (
    about,
    joules,
    local_time,
    outcome,
    paragraphs,
    whole,
    wrapped,
)
from gpuhooks.analysis.report.heading import array_heading
from gpuhooks.analysis.report.job import total_energy
from gpuhooks.analysis.report.model import ArrayReport, JobReport
from gpuhooks.analysis.report.use_page import next_time_lines
from gpuhooks.analysis.report.use_text import cost_line
from gpuhooks.system.text import duration, paint, table

SAME_IN_ONE_JOB = ("Name", "User")
_NUMBERS = ("Time", "GPUs", "Energy", "Util %", "GPU mem %", "CPU %", "Mem %", "Limit %")
_OLD_S = 60
_OPTIONAL = _NUMBERS[4:]
_HEADING = ("Job", "Name", "User", "Started", *_NUMBERS, "End", "Findings")


@dataclass
class Row:
    started_at: float
    name: str | None
    cells: dict[str, str | None]  # By heading. The start is not here, as it goes by the time zone.


def rows(reports: Sequence[JobReport], without: Sequence[str] = ()) -> list[Sequence[object]]:
    return _shown([row_of(report) for report in reports], without)


def _shown(listed: Sequence[Row], without: Sequence[str]) -> list[Sequence[object]]:
    """A column that no run has a figure for is left out."""
    named = [{**row.cells, "Started": local_time(row.started_at)} for row in listed]
    cells = [[row.get(name) for name in _HEADING] for row in named]
    shown = [
        at
        for at, name in enumerate(_HEADING)
        if name not in without and (name not in _OPTIONAL or any(row[at] for row in cells))
    ]
    return [[row[at] for at in shown] for row in (_HEADING, *cells)]


def row_of(report: JobReport) -> Row:
    attempt = f" (attempt {report.attempt})" if report.attempt else ""
    used = report.efficiency
    age_s = report.age_s or 0
    age = f" ({duration(age_s)} ago)" if age_s >= _OLD_S else ""
    cells = (
        report.label + attempt,
        report.name,
        report.user,
        None,
        duration(report.duration_s),
        str(len(report.gpus)),
        about(any(gpu.energy_estimated for gpu in report.gpus)) + joules(report.energy_j),
        *map(whole, (used.gpu_util_pct, used.gpu_memory_pct, used.cpu_pct, used.memory_pct)),
        whole(used.time_pct),
        outcome(report) + age + (", simulated" if report.simulated else ""),
        ",".join(dict.fromkeys(finding.kind for finding in report.findings)),
    )
    return Row(report.started_at, report.name, dict(zip(_HEADING, cells)))


def lines(reports: Sequence[JobReport], without: Sequence[str] = ()) -> list[str]:
    return row_lines([row_of(report) for report in reports], without)


def row_lines(listed: Sequence[Row], without: Sequence[str]) -> list[str]:
    found = _shown(listed, without)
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
    head = [paint(title, "bold"), *wrapped([*rest, *filter(None, [cost_line(report)])])]
    return paragraphs([head, listed, next_time_lines(report.next_time), [more]])
