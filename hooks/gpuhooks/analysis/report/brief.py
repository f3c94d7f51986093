"""The few lines at the end of a batch job's output."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gpuhooks.analysis.report.evidence import mib
from gpuhooks.analysis.report.formatting import count, joules, known, mean
from gpuhooks.analysis.report.governor_text import brief_line
from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.analysis.report.heading import ceiling_lines, power_cap_line
from gpuhooks.analysis.report.host_energy import meter_text
from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.model import JobReport
from gpuhooks.analysis.report.run import Run
from gpuhooks.analysis.report.speed import lock_sentences
from gpuhooks.records import counter, store, suspension
from gpuhooks.records.efficiency import HostUse, host_use
from gpuhooks.records.gpu_totals import Stat
from gpuhooks.records.host_energy import HostEnergy, host_energy
from gpuhooks.records.summary import COMPLETE, GpuRecord, Summary
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.text import duration, printable

_MAX_FINDINGS = 3
_NOTABLE_STOP_S = 2
_DOUBT_PART = 0.1  # An energy that could be further than this from the report's is left out.
_LAG_S = 1.5  # A reading of power lags, and the record goes on until the Epilog.
_UNRATED_W = 1000
_FEWEST_SAMPLES, _SEEN_PART, _UNSEEN_PART = 3, 0.6, 0.02


@dataclass(frozen=True)
class Extra:
    """What the lines need, and a report of one node does not have."""

    other_nodes: int = 0
    stopped_s: float = 0
    report_from: str | None = None  # archive | sacct: where a login node finds the job
    is_seen: bool = True  # The totals cover enough of the job to speak for it.
    host: HostUse | None = None
    seen_s: float | None = None  # up to which the totals go, if that is well before its end
    drawn: HostEnergy | None = None


def end_of_job_lines(record: str, always: bool, report_from: str | None) -> list[str]:
    """For a job whose script has just ended. Unless `always`, only a warning is worth any lines."""
    summary = store.load(record)
    other_nodes = summary.node_count - 1  # Their records can't be read from here.
    # While it is still a node of many, since Slurm's figures are those of the whole job.
    host = host_use(summary)
    lasted_s = boot_time() - summary.started_boot_s
    drawn = host_energy(replace(summary, duration_s=lasted_s))
    summary.node_count, summary.nodelist, summary.state = 1, None, COMPLETE
    doubt_j = sum(_bring_up_to(lasted_s, summary, gpu) for gpu in summary.gpus)
    report = replace(report_without_marks(Run([summary])), duration_s=lasted_s)
    if not report.warnings and not (always and any(gpu.samples for gpu in report.gpus)):
        return []
    if doubt_j > _DOUBT_PART * (report.energy_j or 0):
        report = replace(report, energy_j=None)
    seen_s = summary.totals.elapsed_s if summary.totals else 0
    samples = max(gpu.samples for gpu in report.gpus) if report.gpus else 0
    is_seen = samples >= _FEWEST_SAMPLES and seen_s >= _SEEN_PART * lasted_s
    until_s = seen_s if lasted_s - seen_s > max(_LAG_S, _UNSEEN_PART * lasted_s) else None
    stopped_s = suspension.stopped_s(summary)
    return brief(report, Extra(other_nodes, stopped_s, report_from, is_seen, host, until_s, drawn))


def _bring_up_to(lasted_s: float, summary: Summary, gpu: GpuRecord) -> float:
    """The totals are some seconds old, and the last power reading stands in for those seconds.

    Return by how many joules that could be wrong.
    """
    seen = totals_of(summary, gpu)
    if not gpu.energy or seen.failing:
        return 0
    unseen_s, watts = max(0, lasted_s - seen.last_s), seen.last_power_w or 0
    if gpu.energy.scope == "device":
        gpu.energy.joules += (watts + counter.beside_the_board_w(gpu, seen)) * unseen_s
    most_w = max(gpu.power_default_w or _UNRATED_W, seen.stats.get("power_w", Stat()).peak or 0)
    return max(watts, most_w - watts) * (unseen_s + _LAG_S)


def brief(report: JobReport, extra: Extra) -> list[str]:
    where = count(len(report.gpus), "simulated GPU" if report.simulated else "GPU")
    where += f" on {report.nodes[0]}"
    if extra.other_nodes:
        where += f" (1 of {extra.other_nodes + 1} nodes)"
    where += f" for {duration(report.duration_s)}"
    if extra.stopped_s >= _NOTABLE_STOP_S:
        where += f", stopped for {duration(round(extra.stopped_s))} of that"
    figures = _figures(report, extra.seen_s) if extra.is_seen else "too few samples for figures"
    lines = [f"{where}: {figures}"]
    if extra.is_seen and extra.host and (host := _host_figures(extra.host)):
        lines.append(host)
    if (drawn := extra.drawn) and drawn.joules is not None:
        amount = f"{'at least' if drawn.missing_s else 'about'} {joules(drawn.joules)}"
        meter = meter_text(drawn.source, drawn.covers, report.simulated)
        # By itself, the host's part would be taken for the job's energy.
        alone = "; the GPUs' energy is not yet known" * (report.energy_j is None)
        lines.append(f"its share of the host's energy: {amount}, of {meter}{alone}")
    lines += ceiling_lines(report)[:2]
    lines += lock_sentences(report.gpus)[:1]
    if report.governor:
        lines.append(brief_line(report.governor, is_whole_job=not extra.other_nodes))
    if capped := power_cap_line(report.gpus):
        lines.append(capped)
    for finding in report.warnings[:_MAX_FINDINGS]:
        lines += [f"{finding.kind}: {finding.message}", f"  {finding.advice}"]
    lines += _where_next(report, extra.report_from)
    return [f"gpuhooks: {printable(line)}" for line in lines]


def _where_next(report: JobReport, report_from: str | None) -> list[str]:
    """The output is read on a login node, where the command needs an archive or the accounting."""
    left_out = report.warnings[_MAX_FINDINGS:]
    more, command = count(len(left_out), "more finding"), f"gpuhooks report {report.label}"
    if report_from == "archive":
        return [f"for {f'{more}, and ' * bool(left_out)}the whole job: {command}"]
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in left_out))
    lines = [f"and {more}: {kinds}"] if left_out else []
    return lines + [f"for the whole job: {command}"] * (report_from == "sacct")


def _host_figures(host: HostUse) -> str:
    figures = []
    if host.cpu_pct is not None and host.cpus:
        figures.append(f"{host.cpu_pct:.0f} % of {count(host.cpus, 'CPU')}")
    if host.memory_peak_mib is not None:
        limit = f" of {mib(host.memory_limit_mib)}" if host.memory_limit_mib else ""
        figures.append(f"peak host memory {mib(host.memory_peak_mib)}{limit}")
    return ", ".join(figures)


def _figures(report: JobReport, seen_s: float | None) -> str:
    gpus, figures = report.gpus, []
    if (util := mean(gpu.util_mean_pct for gpu in gpus)) is not None:
        figures.append(f"{util:.0f} % utilisation")
    elif (active := mean(gpu.sm_active_mean_pct for gpu in gpus)) is not None:
        figures.append(f"{active:.0f} % SM activity")
    if figures and seen_s:
        figures[0] += f" in the first {duration(seen_s)}"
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
