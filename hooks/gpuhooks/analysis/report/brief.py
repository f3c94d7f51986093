"""The few lines at the end of a batch job's output."""

from __future__ import annotations

from dataclasses import replace

from gpuhooks.analysis.report.formatting import count, joules, known, mean
from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.analysis.report.heading import ceiling_lines, power_cap_line
from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.model import JobReport
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import counter, store, suspension
from gpuhooks.records.summary import COMPLETE
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.text import duration, printable

_MAX_FINDINGS = 3
_NOTABLE_STOP_S = 2


def end_of_job_lines(record: str, always: bool) -> list[str]:
    """For a job whose script has just ended. Unless `always`, only a warning is worth any lines."""
    summary = store.load(record)
    other_nodes = summary.node_count - 1  # Their records can't be read from here.
    summary.node_count, summary.nodelist, summary.state = 1, None, COMPLETE
    # The totals are some seconds old, and the last power reading stands in for those seconds.
    lasted_s = boot_time() - summary.started_boot_s
    for gpu in summary.gpus:
        seen = totals_of(summary, gpu)
        if gpu.energy and gpu.energy.scope == "device" and not seen.failing:
            watts = (seen.last_power_w or 0) + counter.beside_the_board_w(gpu, seen)
            gpu.energy.joules += watts * max(0, lasted_s - seen.last_s)
    report = replace(report_without_marks(Run([summary])), duration_s=lasted_s)
    if report.warnings or (always and any(gpu.samples for gpu in report.gpus)):
        return brief(report, other_nodes, suspension.stopped_s(summary))
    return []


def brief(report: JobReport, other_nodes: int = 0, stopped_s: float = 0) -> list[str]:
    where = count(len(report.gpus), "simulated GPU" if report.simulated else "GPU")
    where += f" on {report.nodes[0]}"
    if other_nodes:
        where += f" (1 of {other_nodes + 1} nodes)"
    where += f" for {duration(report.duration_s)}"
    if stopped_s >= _NOTABLE_STOP_S:
        where += f", stopped for {duration(round(stopped_s))} of that"
    lines = [f"{where}: {_figures(report)}", *ceiling_lines(report)[:2]]
    if capped := power_cap_line(report.gpus):
        lines.append(capped)
    for finding in report.warnings[:_MAX_FINDINGS]:
        lines += [f"{finding.kind}: {finding.message}", f"  {finding.advice}"]
    left_out = report.warnings[_MAX_FINDINGS:]
    more = f"{count(len(left_out), 'more finding')}, and " if left_out else ""
    lines.append(f"for {more}the whole job: gpuhooks report {report.label}")
    return [f"gpuhooks: {printable(line)}" for line in lines]


def _figures(report: JobReport) -> str:
    gpus, figures = report.gpus, []
    if (util := mean(gpu.util_mean_pct for gpu in gpus)) is not None:
        figures.append(f"{util:.0f} % utilisation")
    elif (active := mean(gpu.sm_active_mean_pct for gpu in gpus)) is not None:
        figures.append(f"{active:.0f} % SM activity")
    if peaks := known(gpu.memory_peak_mib for gpu in gpus):
        figures.append(f"peak memory {max(peaks):,.0f} MiB")
    if report.energy_j is not None:
        share = "a share of " if any(gpu.energy_scope == "share" for gpu in gpus) else ""
        amount = (
            f"{share}{'at least' if report.energy_partial else 'about'} {joules(report.energy_j)}"
        )
        of_module = any(gpu.energy_covers == "module" for gpu in gpus)
        figures.append(amount + " for the whole module, with its CPU" * of_module)
    return ", ".join(figures) or "no readings"
