"""Measures a sweep's runs from their records, and tells which are spoiled."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from statistics import fmean

from gpuhooks.analysis.report.job import Report, Run, build_report
from gpuhooks.analysis.report.search import Search
from gpuhooks.records.sweep import DONE, FAILED, Trial
from gpuhooks.records.totals import Stat
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.system.errors import InputError

_SPOILING = ("fault", "foreign", "drift")
_CLOCK_SLACK_S = 600


def find(trial: Trial, search: Search) -> Run | None:
    """The last attempt of the job that was submitted, though its id may have come round again."""
    runs: list[Run] = []
    with contextlib.suppress(InputError):
        runs = search.runs_of(trial.job_id) if trial.job_id else []
    since = (trial.submitted_at or 0) - _CLOCK_SLACK_S
    runs = [run for run in runs if run.started_at >= since]
    runs = [run for run in runs if run.nodes[0].uid == os.getuid()] or runs
    found = None
    for run in runs:
        if found and run.nodes[0].attempt <= found.nodes[0].attempt:
            break
        found = run
    return found


def failure(report: Report) -> str | None:
    if report["refusals"]:
        return f"refused: {report['refusals'][0]}"
    if report["ended_by"]:
        return f"ended by Slurm: {report['ended_by']}"
    if report["exit_signal"]:
        return f"killed by signal {report['exit_signal']}"
    return f"exit code {report['exit_code']}" if report["exit_code"] else None


def measure(trial: Trial, search: Search, phase: str | None = None) -> Measurement:
    source = f"job {trial.job_id}" if trial.job_id else f"repeat {trial.repeat}"
    found = Measurement(trial.point, source, trial.job_id)
    run = find(trial, search)
    if run is None or run.running:
        ends = {FAILED: "it failed, and left no record", DONE: "its record is missing"}
        if run and trial.outcome:
            found.spoiled = ["its record is not closed on every node"]
        elif trial.outcome in ends:
            found.spoiled = [ends[trial.outcome]]
        found.waiting = not found.spoiled
        return found
    report = build_report(run, exact=phase is not None)
    gpus = [gpu for node in run.nodes for gpu in node.gpus]
    found.nodes, found.node_count = report["nodes"], len(run.nodes) + run.missing_count
    found.simulated = bool(report["simulated"])
    found.estimate = any(gpu.energy and gpu.energy.scope == "share" for gpu in gpus)
    found.spoiled = list(_spoilers(trial, run, report))
    part: Report | None = report
    metrics = report["metrics"]
    if phase is None:
        found.observed_clock_mhz = _observed_clock(run)
    elif part := next((each for each in report["phases"] if each["name"] == phase), None):
        found.observed_clock_mhz = part["sm_clock_mean_mhz"]
        of_phases = {name for each in report["phases"] for name in each["metrics"]}
        metrics = {name: m for name, m in metrics.items() if name not in of_phases}
        metrics |= part["metrics"]
        found.estimate |= part["energy_estimate"]
        found.spoiled += [] if part["stopped"] else [f"the phase {phase} was not stopped"]
    else:
        names = ", ".join(each["name"] for each in report["phases"][:8]) or "none"
        found.spoiled.append(f"it has no phase {phase}; its phases: {names}")
    if part:
        found.time_s, found.energy_j = part["duration_s"], part["energy_j"]
        found.metrics = {name: metric["value"] for name, metric in metrics.items()}
        found.added_up = {name for name, metric in metrics.items() if metric["marks"] > 1}
    return found


def _observed_clock(run: Run) -> float | None:
    """Under load, if there was any: a power limit lowers the clock only then."""
    seen = [gpu for node in run.nodes if node.totals for gpu in node.totals.gpus.values()]
    for name in ("loaded_sm_clock_mhz", "sm_clock_mhz"):
        if means := [mean for gpu in seen if (mean := gpu.stats.get(name, Stat()).mean)]:
            return fmean(means)
    return None


def _spoilers(trial: Trial, run: Run, report: Report) -> Iterator[str]:
    if why := failure(report):
        yield why
        return
    if trial.outcome == FAILED:
        yield "it failed"
    for finding in report["findings"]:
        if finding["kind"] in _SPOILING and finding["severity"] == "warning":
            yield f"{finding['kind']}: {finding['message']}"
    if run.missing_count:
        yield f"missing node: no record from {', '.join(report['missing_nodes']) or 'some node'}"
    elif not report["complete"]:
        yield "no Epilog saw its end"
    elif report["energy_partial"] or report["energy_j"] is None:
        yield "the energy of some GPU is unknown"
    for request in trial.point.requests():
        # In observe mode, or with gpu-optional, a job runs without its setting.
        settings = (gpu["settings"].get(request.removeprefix("gpu-")) for gpu in report["gpus"])
        if not all(setting and setting["applied"] for setting in settings):
            yield f"{request} was not applied"
