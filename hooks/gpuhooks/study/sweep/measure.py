"""Measures a sweep's runs from their records, and tells which are spoiled."""

from __future__ import annotations

import os
from collections.abc import Iterator
from statistics import fmean

from gpuhooks.analysis.report.formatting import known
from gpuhooks.analysis.report.job import build_report
from gpuhooks.analysis.report.model import GpuReport, JobReport, Metric
from gpuhooks.analysis.report.run import Run
from gpuhooks.analysis.report.search import Search
from gpuhooks.records import sweep as sweep_file
from gpuhooks.records.gpu_totals import Stat
from gpuhooks.records.summary import CONFIG
from gpuhooks.records.sweep import DONE, FAILED, Trial
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.system.errors import InputError

_SPOILING = ("fault", "xid", "foreign", "drift")
_CLOCK_SLACK_S = 600


def measure_sweep(folder: str, search: Search, phase: str | None) -> list[Measurement]:
    found = [measure(trial, search, phase) for trial in sweep_file.load(folder).trials]
    if not any(each.nodes for each in found) and not search.archive:
        search.warn("with no archive in the site's config, records stay on the jobs' nodes")
    return found


def find(trial: Trial, search: Search) -> Run | None:
    """The last attempt of the job that was submitted, though its id may have come round again."""
    try:
        runs = search.runs_of(trial.job_id) if trial.job_id else []
    except InputError:  # Someone has edited sweep.json, and this is no job id.
        return None
    since = (trial.submitted_at or 0) - _CLOCK_SLACK_S
    runs = [run for run in runs if run.started_at >= since]
    runs = [run for run in runs if run.nodes[0].uid == os.getuid()] or runs
    runs = [run for run in runs if (run.cluster or "").lower() == search.cluster] or runs
    found = None
    for run in runs:
        if found and run.attempt <= found.attempt:
            break
        found = run
    return found


def failure(report: JobReport) -> str | None:
    if report.refusals:
        return f"refused: {report.refusals[0]}"
    if report.ended_by:
        return f"ended by Slurm: {report.ended_by}"
    if report.exit_signal:
        return f"killed by signal {report.exit_signal}"
    if report.exit_code:
        return f"exit code {report.exit_code}"
    return "it failed" if report.state == "FAILED" else None


def measure(trial: Trial, search: Search, phase: str | None = None) -> Measurement:
    source = f"job {trial.job_id}" if trial.job_id else f"repeat {trial.repeat}"
    found = Measurement(trial.point, source, trial.job_id, trial.repeat)
    run = find(trial, search)
    if run and run.is_completing:
        found.waiting = True
        return found
    if run is None or run.running:
        ends = {FAILED: "it failed, and left no record", DONE: "its record is missing"}
        if run and trial.outcome:
            found.spoiled = ["its record is not closed on every node"]
        elif trial.outcome in ends:
            found.spoiled = [ends[trial.outcome]]
        found.waiting = not found.spoiled
        return found
    report = build_report(run, exact=phase is not None)
    found.nodes, found.node_count = report.nodes, len(run.nodes) + run.missing_count
    found.started_at = report.started_at
    found.gpus = [gpu.place for gpu in report.gpus]
    found.gpu_uuids = [gpu.uuid for gpu in report.gpus]
    found.gpu_models = sorted({gpu.name for gpu in report.gpus})
    found.energy_covers = sorted({gpu.energy_covers for gpu in report.gpus if gpu.energy_covers})
    found.simulated = report.simulated
    found.estimate = any(gpu.energy_estimated for gpu in report.gpus)
    found.spoiled = list(_spoilers(trial, run, report))
    if phase is None:
        found.time_s, found.energy_j = report.duration_s - _waited_s(run), report.energy_j
        found.observed_clock_mhz = _observed_clock(run)
        _take_metrics(found, report.metrics)
    else:
        _take_phase(found, report, phase)
    return found


def _waited_s(run: Run) -> float:
    """For a slow driver, before the job began. Its energy leaves that time out too."""
    waits = (min(gpu.late_start_s, node.prolog_s) for node in run.nodes for gpu in node.gpus)
    return min(waits, default=0)


def _take_phase(found: Measurement, report: JobReport, name: str) -> None:
    if not (phase := next((each for each in report.phases if each.name == name), None)):
        names = ", ".join(each.name for each in report.phases[:8]) or "none"
        found.spoiled.append(f"it has no phase {name}; its phases: {names}")
        return
    found.time_s, found.energy_j = phase.duration_s, phase.energy_j
    found.observed_clock_mhz = phase.sm_clock_mean_mhz
    found.estimate |= phase.energy_estimate
    if not phase.stopped:
        found.spoiled.append(f"the phase {name} was not stopped")
    # A metric that belongs to no phase counts for each of them.
    of_phases = {key for each in report.phases for key in each.metrics}
    of_job = {key: metric for key, metric in report.metrics.items() if key not in of_phases}
    _take_metrics(found, of_job | phase.metrics)


def _take_metrics(found: Measurement, metrics: dict[str, Metric]) -> None:
    found.metrics = {name: metric.value for name, metric in metrics.items()}
    found.added_up = {name for name, metric in metrics.items() if metric.marks > 1}


def _observed_clock(run: Run) -> float | None:
    """Under load, if there was any: a power limit lowers the clock only then."""
    seen = [gpu for node in run.nodes if node.totals for gpu in node.totals.gpus.values()]
    for name in ("loaded_sm_clock_mhz", "sm_clock_mhz"):
        if means := [mean for gpu in seen if (mean := gpu.stats.get(name, Stat()).mean)]:
            return fmean(means)
    return None


def _is_upset(trial: Trial, gpu: GpuReport) -> bool:
    """A lasting ceiling is part of the machine, unless it changes or overrules what is swept."""
    is_steady = len({entry.power_w for entry in gpu.timeline}) == 1
    is_lasting = all(entry.ceiling_by == CONFIG for entry in gpu.timeline)
    return "gpu-power" in trial.point.requests() or not (is_steady and is_lasting)


def _spoilers(trial: Trial, run: Run, report: JobReport) -> Iterator[str]:
    if why := failure(report):
        yield why
        return
    if trial.outcome == FAILED:
        yield "it failed"
    elif report.complete and report.exit_code is None:
        yield "Slurm has not said how it ended"
    for finding in report.warnings:
        if finding.kind in _SPOILING:
            yield f"{finding.kind}: {finding.message}"
    if run.missing_count:
        yield f"missing node: no record from {', '.join(report.missing_nodes) or 'some node'}"
    elif not report.complete:
        yield "no Epilog saw its end"
    elif report.energy_j is None or any(gpu.energy_j is None for gpu in report.gpus):
        yield "the energy of some GPU is unknown"
    elif report.energy_partial:
        yield "the energy of some GPU is known for only part of the time"
    if ceilings := known(gpu.ceiling_w for gpu in report.gpus if _is_upset(trial, gpu)):
        yield f"the site's ceiling held it to {min(ceilings):g} W"
    for request in trial.point.requests():
        # In observe mode, or with gpu-optional, a job runs without its setting.
        settings = (gpu.settings.get(request.removeprefix("gpu-")) for gpu in report.gpus)
        if not all(setting and setting.applied for setting in settings):
            yield f"{request} was not applied"
        elif request == "gpu-power" and (held := known(gpu.power_held_w for gpu in report.gpus)):
            yield f"{request} was held down to {min(held):g} W"
