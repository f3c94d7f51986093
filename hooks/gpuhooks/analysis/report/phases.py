"""Energy for each phase that a job marked, over all its nodes, and work for each joule."""

from __future__ import annotations

from dataclasses import replace
from statistics import fmean

from gpuhooks.analysis.report import metrics, power
from gpuhooks.analysis.report.model import JobReport, Phase
from gpuhooks.analysis.report.phase_energy import Measured, Meter
from gpuhooks.analysis.report.phase_host import with_hosts
from gpuhooks.analysis.report.phase_marks import Marked, Timed, pair
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import marks
from gpuhooks.records.marks import Mark
from gpuhooks.records.summary import Summary
from gpuhooks.system.errors import Failure

_EXACT = 0.02  # With a larger error, a phase's energy is called an estimate.
_MAX_MARKS = 100_000


def with_marks(report: JobReport, run: Run, exact: bool) -> JobReport:
    """Add what the job marked to its report. With `exact`, all rows are read, however many."""
    found, problems = _read_marks(run)
    if not found:
        return replace(report, marks_read=True)
    unix = {node.node: _zero_time(node, run.folders.get(node.node)) for node in run.nodes}
    began = min(unix.values())
    zeros = {node: time - began for node, time in unix.items()}
    timeline = [Timed(zeros[node] + mark.elapsed_s, node, mark) for node, mark in found]
    timeline.sort(key=lambda timed: timed.time)
    end = max(zeros[node.node] + (node.duration_s or 0) for node in run.nodes)
    if run.running:  # Its totals are saved less often than its marks.
        end = max(end, timeline[-1].time)
    paired = pair(timeline, end, problems)
    if not run.running:
        problems += [f"{p.name} was not stopped, and counts to the end" for p in paired if p.starts]
    wanted = [*paired, Marked("", [(0, end)])] if run.running else paired
    measured = Meter(run, zeros, timeline, problems).measure(wanted, exact) if wanted else []
    whole_j, whole_s = report.energy_j, run.duration_s
    if run.running:
        whole_j, whole_s = measured[-1].energy_j, end
    rates, partial = metrics.rate_names(timeline, problems), report.energy_partial
    for phase, found_of_it in zip(paired, measured):
        # Some stopped it and one did not, as when a worker is killed. Its true end is unknown.
        if (
            not run.running
            and phase.starts
            and any(t.mark.kind != marks.START for t in phase.marks)
        ):
            found_of_it.error_j = max(found_of_it.error_j, found_of_it.energy_j or 0)
    phases = [_phase(*each, began, rates, partial) for each in zip(paired, measured)]
    phases = with_hosts(phases, paired, run, zeros)
    folders = (m.name for _, _, m in timeline if m.kind == marks.PROVENANCE and m.name)
    return replace(
        report,
        phases=phases,
        metrics=metrics.of_job(timeline, phases, rates, None if partial else whole_j, whole_s),
        provenance=list(dict.fromkeys(folders)),
        mark_problems=list(dict.fromkeys(problems)),
        marks_read=True,
    )


def _read_marks(run: Run) -> tuple[list[tuple[str, Mark]], list[str]]:
    found: list[tuple[str, Mark]] = []
    problems = []
    for node, folder in run.folders.items():
        if len(found) > _MAX_MARKS:
            problems.append("there are too many marks, so those of some nodes are left out")
            break
        found += [(node, mark) for mark in marks.read(folder)]
        if found and found[-1][1].kind == marks.FULL:
            problems.append("there were too many marks, and some were not kept")
    return found, problems


def _zero_time(node: Summary, folder: str | None) -> float:
    try:
        return power.zero_time(node, folder)
    except (Failure, OSError):  # The samples are damaged, or can't be read.
        return node.started_at


def _phase(marked: Marked, found: Measured, began: float, rates: set[str], partial: bool) -> Phase:
    seconds, joules = marked.seconds, found.energy_j
    spans = [(round(began + start, 3), round(began + end, 3)) for start, end in marked.all_spans]
    clocks = found.loaded_clocks or found.clocks
    return Phase(
        name=marked.name,
        started_at=spans[0][0],
        duration_s=round(seconds, 3),
        spans=spans,
        stopped=not marked.starts,
        energy_j=None if joules is None else round(joules, 3),
        energy_estimate=joules is not None and round(found.error_j - _EXACT * joules, 3) > 0,
        energy_partial=partial,
        power_mean_w=round(joules / seconds, 1) if joules is not None and seconds else None,
        sm_clock_mean_mhz=round(fmean(clocks), 1) if clocks else None,
        metrics=metrics.of_phase(marked, rates, None if partial else joules),
        energy_error_j=None if joules is None else round(found.error_j, 3),
        times=marked.times,
    )
