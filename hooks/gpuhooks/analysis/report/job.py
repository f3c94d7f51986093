"""Makes a job's report from its records."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpuhooks.analysis.report import next_time, use
from gpuhooks.analysis.report.findings import earns_all_clear, findings
from gpuhooks.analysis.report.formatting import known
from gpuhooks.analysis.report.governor import governor_report
from gpuhooks.analysis.report.gpus import gpu_report
from gpuhooks.analysis.report.host_energy import with_host_energy
from gpuhooks.analysis.report.model import (
    ACCOUNTING,
    RECORDS,
    Attempt,
    Finding,
    JobReport,
    MissingNodes,
    NodeWindow,
)
from gpuhooks.analysis.report.nodes import fold, missing, natural, windows
from gpuhooks.analysis.report.processes import process_groups, process_reports
from gpuhooks.analysis.report.run import Run, attempts_of
from gpuhooks.analysis.report.speed import speed
from gpuhooks.analysis.report.use_model import NextTime, Speed
from gpuhooks.records import suspension
from gpuhooks.records.energy import weight
from gpuhooks.records.slurm_facts import BY_ITSELF, OUT_OF_MEMORY_SIGNAL, SlurmFacts
from gpuhooks.records.summary import COMPLETE, Summary


def full_report(runs: Sequence[Run], chosen: Run, exact: bool = False) -> JobReport:
    """What `gpuhooks report` shows: the chosen run, with the job's attempts among `runs`."""
    report = build_report(chosen, exact)
    attempts = [
        Attempt(report if run is chosen else report_without_marks(run))
        for run in attempts_of(runs, chosen)
    ]
    return replace(report, attempts=attempts)


def build_report(run: Run, exact: bool = False) -> JobReport:
    """With `exact`, phases are measured from every sample, however many there are."""
    # The TaskEpilog reads no marks, and is spared this import.
    from gpuhooks.analysis.report.phases import with_marks

    return with_marks(report_without_marks(run), run, exact)


def report_without_marks(run: Run) -> JobReport:
    """This is quick for any job, since only phases may need every sample to be read."""
    facts = (slurm := run.slurm) or SlurmFacts()
    suspended = [suspension.suspended_s(node, slurm) for node in run.nodes]
    nodes = sorted((_judged(node, facts) for node in run.nodes), key=lambda n: natural(n.node))
    gpus = [gpu_report(node, gpu) for node in nodes for gpu in node.gpus]
    node_windows = windows(nodes)
    exit_code, exit_signal, ended_by = _ending(run, nodes, node_windows)
    array_job_id, array_task_id = run.array_ids
    found = findings(nodes) + _missing_nodes(run)
    report = JobReport(
        cluster=run.any_node(lambda node: node.cluster),
        job_id=run.job_id,
        attempt=run.attempt,
        name=run.name,
        array_job_id=array_job_id,
        array_task_id=array_task_id,
        user=run.any_node(lambda node: node.user),
        partition=run.any_node(lambda node: node.partition),
        account=run.any_node(lambda node: node.account),
        simulated=run.any_node(lambda node: node.simulated),
        exit_code=exit_code,
        exit_signal=exit_signal,
        ended_by=ended_by,
        interval_s=run.any_node(lambda node: node.interval_s),
        config_path=run.any_node(lambda node: node.config_path),
        config_sha256=run.any_node(lambda node: node.config_sha256),
        phases=[],
        metrics={},
        provenance=[],
        mark_problems=[],
        complete=all(node.state == COMPLETE for node in nodes) and not run.missing_count,
        running=run.running,
        started_at=round(run.started_at, 3),
        duration_s=run.duration_s,
        nodes=[node.node for node in nodes],
        missing_nodes=missing(nodes),
        node_windows=node_windows,
        energy_j=total_energy(gpu.energy_j for gpu in gpus),
        energy_partial=any(gpu.energy_partial for gpu in gpus) or bool(run.missing_count),
        notices=list(dict.fromkeys(text for node in nodes for text in node.notices)),
        refusals=list(dict.fromkeys(text for node in nodes for text in node.refusals)),
        gpus=gpus,
        processes=process_reports(nodes),
        findings=found,
        state=facts.state,
        # Slurm keeps the worst code over all attempts, and a requeue kills the running steps.
        steps_failed=None if run.attempt and facts.steps_failed else facts.steps_failed,
        qos=facts.qos,
        het_job_id=facts.het_job_id,
        het_job_offset=facts.het_job_offset,
        submitted_at=facts.submitted_at,
        time_limit_s=facts.time_limit_s,
        elapsed_s=facts.elapsed_s if facts.state else None,
        suspended_s=max(known(suspended), default=None),
        cpus=facts.cpus,
        memory_mib=facts.memory_mib,
        gpu_hours=round(sum(_gpu_s(node, slurm) for node in nodes) / 3600, 9),
        source=RECORDS,
        age_s=use.age_s(run),
        efficiency=use.efficiency(nodes, gpus, slurm, run.duration_s),
        hosts=[use.host_report(node, slurm) for node in nodes],
        next_time=NextTime(),
        time_split=use.time_split(gpus),
        speed=speed(gpus),
        process_groups=process_groups(nodes, gpus),
        cost=None,
        all_clear=earns_all_clear(nodes, found),
        governor=governor_report(run, max(known(suspended), default=0)),
        marks_read=False,
    )
    report = with_host_energy(report, bool(run.missing_count))
    return replace(report, next_time=next_time.for_job(run, report))


def from_accounting(report: JobReport) -> JobReport:
    """For a report whose records were made up from the summary in Slurm's AdminComment.

    That has only means and peaks, which are no ground for advice or for findings.
    """
    return replace(
        report,
        source=ACCOUNTING,
        findings=[found for found in report.findings if isinstance(found, MissingNodes)],
        next_time=NextTime(),
        time_split=None,
        speed=Speed(),
        all_clear=False,
    )


def total_energy(joules: Iterable[float | None]) -> float | None:
    """The sum of those that are known, or None if none is."""
    known = [value for value in joules if value is not None]
    return round(sum(known), 3) if known else None


def _ending(
    run: Run, nodes: Sequence[Summary], node_windows: Sequence[NodeWindow]
) -> tuple[int | None, int | None, str | None]:
    """The exit code, the signal, and Slurm's reason for ending the job."""
    if (facts := run.slurm) and facts.state:
        if facts.state in BY_ITSELF:
            return facts.exit_code, facts.exit_signal, None
        return None, None, facts.state
    # A node that a shrink drops has its Epilog at once, with a status that is not the job's.
    stayed = Run([node for node, window in zip(nodes, node_windows) if not window.left_early])
    code = stayed.any_node(lambda node: node.exit_code)
    if (signal := stayed.any_node(lambda node: node.exit_signal)) == OUT_OF_MEMORY_SIGNAL:
        return None, None, "OUT_OF_MEMORY"
    # In a record of 0.1 or 0.2 the reason is the job's own word, which a failure outranks.
    ended_by = None if code else run.any_node(lambda node: node.ended_by)
    if signal or ended_by or (run.running and not code):
        code = None
    return code, signal, ended_by


def _judged(node: Summary, facts: SlurmFacts) -> Summary:
    """Until Slurm has said, a job whose processes were all stopped is not accused of waste."""
    if facts.suspended_s is None:
        return suspension.without(node, suspension.stopped_s(node))
    return suspension.as_billed(node, facts)


def _gpu_s(node: Summary, facts: SlurmFacts | None) -> float:
    return (suspension.billed_s(node, facts) or 0) * sum(weight(node, gpu) for gpu in node.gpus)


def _missing_nodes(run: Run) -> list[Finding]:
    if not (count := run.missing_count):
        return []
    names, here = missing(run.nodes), len(run.nodes)
    message = f"records of only {here} of the job's {here + count} nodes are here"
    if names:
        message = f"{fold(names)}: missing; {message}"
    advice = "they may be on their way to the archive: try gpuhooks report --wait"
    return [MissingNodes("gap", message, advice, "warning", names)]
