"""Measures a sweep's runs from their records."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from statistics import fmean

from gpuhooks.analysis.report.formatting import known
from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.analysis.report.job import build_report
from gpuhooks.analysis.report.model import JobReport, Metric
from gpuhooks.analysis.report.run import Run
from gpuhooks.analysis.report.search import Search
from gpuhooks.records import sweep as sweep_file
from gpuhooks.records.gpu_totals import Stat
from gpuhooks.records.sweep import DONE, FAILED, Point, Trial
from gpuhooks.study.sweep import less_work, spoilers
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.system.errors import InputError

_CLOCK_SLACK_S = 600


def measure_sweep(folder: str, search: Search, phase: str | None) -> list[Measurement]:
    found = measure_all(sweep_file.load(folder).trials, search, phase)
    if not any(each.nodes for each in found) and not search.archive:
        search.warn("with no archive in the site's config, records stay on the jobs' nodes")
    return found


def measure_all(
    trials: Iterable[Trial], search: Search, phase: str | None = None
) -> list[Measurement]:
    found = [measure(trial, search, phase) for trial in trials]
    less_work.spoil(found)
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


def measure(trial: Trial, search: Search, phase: str | None = None) -> Measurement:
    source = f"job {trial.job_id}" if trial.job_id else f"repeat {trial.repeat}"
    found = Measurement(trial.point, source, trial.job_id, trial.repeat)
    found.replaced = len(trial.earlier_job_ids)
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
    found.windows = {
        window.node: (window.started_at, window.started_at + (window.duration_s or 0))
        for window in report.node_windows
    }
    found.unswept = _unswept(trial.point, report)
    found.applied = tuple(
        its.applied.max_mhz
        for gpu in report.gpus[:1]
        for name in ("clock", "mem_clock")
        if (its := gpu.settings.get(name)) and its.applied
    )
    seen = [totals_of(node, gpu) for node in run.nodes for gpu in node.gpus]
    found.samples = max((each.samples for each in seen), default=0)
    found.saw_work = any(each.stats.get("util_pct", Stat()).peak for each in seen)
    found.busy_s = fmean([(each.util_mean_pct or 0) / 100 * each.last_s for each in seen] or [0])
    found.sample_s = report.duration_s / max(found.samples, 1)
    found.steps_unknown = spoilers.predates_slurms_word(run)
    found.gpus = [gpu.place for gpu in report.gpus]
    found.gpu_uuids = [gpu.uuid for gpu in report.gpus]
    found.gpu_models = sorted({gpu.name for gpu in report.gpus})
    found.energy_covers = sorted({gpu.energy_covers for gpu in report.gpus if gpu.energy_covers})
    found.simulated = report.simulated
    found.estimate = any(gpu.energy_estimated for gpu in report.gpus)
    found.spoiled = spoilers.reasons(trial, run, report)
    if phase is None:
        found.time_s, found.energy_j = report.duration_s - _waited_s(run), report.energy_j
        found.observed_clock_mhz = _observed_clock(run)
        found.host_energy_j = report.host_energy_j
        _take_metrics(found, report.metrics)
    else:
        _take_phase(found, report, phase)
    if report.host_energy_partial:
        found.host_energy_j = found.host_energy_error_j = None
    if found.host_energy_j is not None:
        found.host_energy_source = report.host_energy_source
        found.host_energy_covers = report.host_energy_covers
    return found


def _unswept(point: Point, report: JobReport) -> dict[str, str]:
    def listed(values: Iterable[float | None], unit: str) -> str:
        return " and ".join(f"{value:g} {unit}" for value in sorted({*known(values)})) or "default"

    entries = [entry for gpu in report.gpus for entry in gpu.timeline]
    found = {}
    if "gpu-power" not in point.requests():
        limits = (gpu.power_limit_w or gpu.power_default_w for gpu in report.gpus)
        found["power limit"] = listed(limits, "W")
    if "clock_mhz" not in point.columns():
        found["clock"] = listed((entry.clock_mhz for entry in entries), "MHz")
    if point.mem_clock_mhz is None:
        found["memory clock"] = listed((entry.mem_clock_mhz for entry in entries), "MHz")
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
    found.energy_error_j = phase.energy_error_j
    found.host_energy_j, found.host_energy_error_j = phase.host_energy_j, phase.host_energy_error_j
    if not phase.stopped:
        found.spoiled.append(f"the phase {name} was not stopped")
    elif not found.spoiled and (phase.energy_partial or not (phase.energy_j and phase.duration_s)):
        found.spoiled.append(f"the energy of the phase {name} is not known for all of it")
    # A metric that belongs to no phase counts for each of them.
    of_phases = {key for each in report.phases for key in each.metrics}
    of_job = {key: metric for key, metric in report.metrics.items() if key not in of_phases}
    _take_metrics(found, of_job | phase.metrics)
    found.rate_watts = dict.fromkeys(found.rate_watts, phase.power_mean_w)


def _take_metrics(found: Measurement, metrics: Mapping[str, Metric]) -> None:
    found.metrics = {name: metric.value for name, metric in metrics.items()}
    found.rate_watts = {
        name: metric.value / metric.per_watt if metric.per_watt else None
        for name, metric in metrics.items()
        if metric.is_rate
    }


def _observed_clock(run: Run) -> float | None:
    """Under load, if there was any: a power limit lowers the clock only then."""
    seen = [gpu for node in run.nodes if node.totals for gpu in node.totals.gpus.values()]
    for name in ("loaded_sm_clock_mhz", "sm_clock_mhz"):
        if means := [mean for gpu in seen if (mean := gpu.stats.get(name, Stat()).mean)]:
            return fmean(means)
    return None
