"""Reports made from the summary in a job's AdminComment, where none of its records can be had."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpuhooks.analysis.report.array import array_report
from gpuhooks.analysis.report.host_energy import with_host_energy
from gpuhooks.analysis.report.job import from_accounting, report_without_marks, total_energy
from gpuhooks.analysis.report.model import ArrayReport, Attempt, Finding, JobReport, MissingNodes
from gpuhooks.analysis.report.nodes import fold, natural
from gpuhooks.analysis.report.run import Run
from gpuhooks.analysis.report.use_model import HostReport, NextTime
from gpuhooks.records.admin_comment import GpuFigures, JobFigures, NodeFigures
from gpuhooks.records.gpu_totals import GpuTotals, Stat
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import COMPLETE, INCOMPLETE, Energy, GpuRecord, Summary
from gpuhooks.records.totals import HostTotals, Totals
from gpuhooks.system.text import printable


@dataclass(frozen=True)
class Accounted:
    job: Summary  # What the job's row says. It has no node and no figures.
    figures: JobFigures

    @property
    def run(self) -> Run:
        nodes = sorted(self.figures.nodes.items(), key=lambda item: natural(item[0]))
        return Run([_record(self.job, printable(name, 255), part) for name, part in nodes])


def job_report(found: Accounted) -> JobReport:
    report = _report(found)
    return replace(report, attempts=[Attempt(report)])


def elements_report(array: str, found: Sequence[Accounted]) -> ArrayReport:
    ordered = sorted(found, key=lambda each: int(each.job.array_task_id or 0))
    reports = [_report(each) for each in ordered]
    whole = replace(
        array_report(array, {at: [each.run] for at, each in enumerate(ordered)}),
        elements=reports,
        next_time=NextTime(),
        complete=all(report.complete for report in reports),
        energy_j=total_energy(report.energy_j for report in reports),
        energy_partial=any(report.energy_partial for report in reports),
    )
    return with_host_energy(whole, any(report.host_energy_partial for report in reports))


def _report(found: Accounted) -> JobReport:
    figures, report = found.figures, from_accounting(report_without_marks(found.run))
    given = sum(gpu.share for gpu in report.gpus) + (
        figures.unlisted.gpus if figures.unlisted else 0
    )
    missing = sorted((printable(name, 255) for name in figures.missing_nodes), key=natural)
    gaps = _gaps(found, missing)
    billed_s = min(max(0, report.duration_s - (report.suspended_s or 0)), figures.elapsed_s + 1)
    parts = {printable(name, 255): part for name, part in figures.nodes.items()}
    hosts = [_with_energy(host, parts[host.node]) for host in report.hosts]
    return replace(
        with_host_energy(replace(report, hosts=hosts), bool(gaps)),
        gpus=[replace(gpu, uuid="") for gpu in report.gpus],
        gpu_hours=round(given * billed_s / 3600, 9),
        energy_j=figures.energy_j,
        energy_partial=figures.energy_partial or figures.energy_j is None,
        simulated=figures.simulated,
        interval_s=None,
        complete=all(part.complete for part in figures.nodes.values()) and not gaps,
        missing_nodes=missing,
        findings=gaps,
        notices=[] if figures.is_ours else ["Jobstats wrote this summary, and it has no energy"],
    )


def _with_energy(host: HostReport, part: NodeFigures) -> HostReport:
    source, covers = part.host_energy_source, part.host_energy_covers
    return replace(
        host,
        energy_j=part.host_energy_j,
        energy_source=source and printable(source, 20),
        energy_covers=covers and printable(covers, 20),
        energy_missing_s=None if part.host_energy_j is None else part.host_energy_missing_s or 0,
    )


def _gaps(found: Accounted, missing: list[str]) -> list[Finding]:
    figures, gaps = found.figures, list[Finding]()
    unlisted = figures.unlisted.nodes if figures.unlisted else []
    here = len(figures.nodes) + len(unlisted)
    if lacking := max(len(missing), found.job.node_count - here):
        message = f"the summary has only {here} of the job's {here + lacking} nodes"
        message = f"{fold(missing)}: missing; {message}" if missing else message
        advice = "they may still be on their way, may have failed, or may have had no GPU"
        gaps.append(MissingNodes("gap", message, advice, "warning", missing))
    if unlisted:
        message = f"the summary had room for the figures of {len(figures.nodes)} of {here} nodes"
        advice = "the energy is that of them all; the job's records have the rest"
        gaps.append(Finding("gap", message, advice, "note", [printable(n, 255) for n in unlisted]))
    return gaps


def _record(job: Summary, node: str, part: NodeFigures) -> Summary:
    facts = job.slurm or SlurmFacts()
    suspended_s = facts.suspended_s or 0
    duration_s = part.duration_s or (facts.elapsed_s or 0) + suspended_s
    host = HostTotals(
        cpus=part.cpus,
        cpu_s=part.cpu_s,
        memory_limit_mib=part.memory_limit_mib,
        memory_peak_mib=part.memory_peak_mib,
        last_s=(part.given_cpu_s or 0) / (part.cpus or 1) + suspended_s,
    )
    seen = {str(at): _totals(gpu) for at, gpu in enumerate(part.gpus)}
    own: dict[str, Any] = {
        "node": node,
        "state": COMPLETE if part.complete else INCOMPLETE,
        "duration_s": duration_s,
        "simulated": part.simulated,
        "gpus": [_gpu(at, gpu) for at, gpu in enumerate(part.gpus)],
        "totals": Totals(1, duration_s, seen, host=host),
    }
    return Summary(**vars(job) | own)


def _gpu(at: int, gpu: GpuFigures) -> GpuRecord:
    energy = None
    if gpu.energy_j is not None:
        how = printable(gpu.energy_method or "counter"), printable(gpu.energy_scope or "device")
        energy = Energy(gpu.energy_j, *how, missing_s=gpu.energy_missing_s or 0)
        energy.idle_j, energy.unattributed_j = gpu.energy_idle_j, gpu.energy_unattributed_j
        energy.covers = printable(gpu.energy_covers or energy.covers)
    return GpuRecord(
        uuid=str(at),
        name=printable(gpu.name or "model unknown", 100),
        nvml_index=next(n for n in (gpu.index, gpu.minor, at) if n is not None),
        minor=gpu.minor,
        memory_total_mib=gpu.memory_total_mib,
        withheld=bool(gpu.withheld),
        mig_share=gpu.share,  # whatever gave the job its part, this is what `weight` reads
        energy=energy,
    )


def _totals(gpu: GpuFigures) -> GpuTotals:
    means = {"util_pct": gpu.util_pct, "sm_active_pct": gpu.sm_active_pct}
    stats = {column: Stat(pct, 1) for column, pct in means.items() if pct is not None}
    if gpu.memory_peak_mib is not None:
        stats["memory_used_mib"] = Stat(peak=gpu.memory_peak_mib)
    return GpuTotals(stats=stats)
