"""Compares a sweep's settings by time and energy, and finds the best."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from gpuhooks.analysis.report.formatting import count, known
from gpuhooks.analysis.report.host_energy import MIXED, one_of
from gpuhooks.records.sweep import Point
from gpuhooks.study.sweep import doubts
from gpuhooks.study.sweep.intervals import change_interval, mean_and_margin
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.study.sweep.result import (
    MeanMetric,
    Measured,
    Optima,
    Optimum,
    Question,
    Setting,
    SpoiledRun,
    Study,
    StudyRun,
    Unmeasured,
)

_MAX_OUTLIERS = 5
_AXES = {
    "clock_mhz": "clock",
    "mem_clock_mhz": "memory clock",
    "power_limit_w": "power limit",
    "power_limit_pct": "power limit",
}


def studies(runs: Iterable[Measurement], question: Question) -> list[Study]:
    """One for each experiment. Only a table can hold more than one."""
    groups: dict[tuple[str, ...], list[Measurement]] = {}
    for run in runs:
        its = _with_host(run) if question.host_measured else run
        groups.setdefault(tuple(run.group.values()), []).append(its)
    return [_study(group, question) for group in groups.values()]


def _with_host(run: Measurement) -> Measurement:
    """A run that lacks its host's energy would look the cheapest, so it has no energy at all."""
    if run.energy_j is None:
        return run
    if run.host_energy_j is None:
        why = "its host's energy is not known for all of it"
        return replace(run, energy_j=None, spoiled=[*run.spoiled, why])
    errors = known((run.energy_error_j, run.host_energy_error_j))
    return replace(run, energy_error_j=sum(errors) if errors else None)


def _rest_j(run: Measurement, question: Question) -> float:
    """What its nodes drew besides its GPUs, as far as that is to count."""
    if question.host_measured:
        return run.host_energy_j or 0
    return question.node_watts * run.node_count * (run.time_s or 0)


def _study(runs: Sequence[Measurement], question: Question) -> Study:
    by_point: dict[Point, list[Measurement]] = {}
    wanted = [run for run in runs if not run.is_warm_up]
    for run in sorted(wanted, key=lambda run: run.point.rank()):
        by_point.setdefault(run.point, []).append(run)
    used = [run for run in runs if _is_usable(run, question)]
    outliers = doubts.outliers(used)
    each_run = [_study_run(r, question, r.source in outliers) for r in runs if not r.waiting]
    settings = _with_changes([_setting(p, its, question) for p, its in by_point.items()], each_run)
    measured = [setting for setting in settings if isinstance(setting, Measured)]
    optima = _optima(measured, question) if measured else None
    warnings: list[str] = []
    source = one_of(run.host_energy_source for run in used)
    if question.host_measured and source == MIXED:
        warnings.append(
            "the runs' hosts have different kinds of meter, which count different parts"
        )
    if optima:
        warnings += _warnings(optima, measured, settings[-1])
        warnings += doubts.of_hardware(used, optima.reference.point)
        warnings += doubts.of_rounding(used)
        warnings += doubts.of_work(used)
        warnings += doubts.of_neighbours(runs, used)
        warnings += _of_single_runs(used, outliers)
    return Study(
        question=question,
        group=runs[0].group,
        swept=list(runs[0].point.columns()),
        simulated=any(run.simulated for run in runs),
        estimate=any(run.estimate for run in used),
        runs=len(used),
        waiting=sum(run.waiting for run in wanted),
        replaced=sum(run.replaced for run in runs),
        settings=settings,
        optima=optima,
        spoiled=[
            SpoiledRun(str(r.point), r.source, r.job_id, r.spoiled) for r in wanted if r.spoiled
        ],
        warnings=warnings,
        each_run=each_run,
        gpu_models=sorted({model for run in used for model in run.gpu_models}),
        energy_covers=sorted({what for run in used for what in run.energy_covers}),
        host_energy_source=source,
        host_energy_covers=one_of(run.host_energy_covers for run in used),
    )


def _study_run(run: Measurement, question: Question, is_outlier: bool) -> StudyRun:
    return StudyRun(
        point=run.point,
        source=run.source,
        job_id=run.job_id,
        repeat=run.repeat,
        used=_is_usable(run, question),
        spoiled=run.spoiled,
        outlier=is_outlier,
        started_at=run.started_at,
        time_s=run.time_s,
        energy_j=None if run.energy_j is None else run.energy_j + _rest_j(run, question),
        energy_error_j=run.energy_error_j,
        observed_clock_mhz=run.observed_clock_mhz,
        nodes=run.nodes,
        gpus=run.gpus,
        gpu_uuids=run.gpu_uuids,
        metrics=run.metrics,
        host_energy_j=run.host_energy_j,
    )


def _is_usable(run: Measurement, question: Question) -> bool:
    counts = not run.is_warm_up and (question.keep_spoiled or not run.spoiled)
    return counts and bool(run.time_s and run.energy_j)


def _setting(point: Point, runs: list[Measurement], question: Question) -> Setting:
    spoiled_runs = sum(bool(run.spoiled) for run in runs)
    if not (used := [run for run in runs if _is_usable(run, question)]):
        return Unmeasured(point, spoiled_runs)
    times = [run.time_s or 0 for run in used]
    joules = [(run.energy_j or 0) + _rest_j(run, question) for run in used]
    of_hosts = known(run.host_energy_j for run in used)
    clocks = [run.observed_clock_mhz for run in used if run.observed_clock_mhz]
    errors = known(run.energy_error_j for run in used)
    time_s, time_ci_s = mean_and_margin(times)
    energy_j, energy_ci_j = mean_and_margin(joules)
    return Measured(
        point=point,
        runs=len(used),
        spoiled_runs=spoiled_runs,
        observed_clock_mhz=round(fmean(clocks), 1) if clocks else None,
        time_s=time_s,
        time_ci_s=time_ci_s,
        energy_j=energy_j,
        energy_ci_j=energy_ci_j,
        power_mean_w=energy_j / time_s,
        edp_js=energy_j * time_s,
        time_change_pct=0.0,
        energy_change_pct=0.0,
        metrics=_metrics(used, energy_j, question),
        job_ids=[run.job_id for run in used if run.job_id],
        energy_error_j=fmean(errors) if errors else None,
        host_energy_j=fmean(of_hosts) if len(of_hosts) == len(used) else None,
    )


def _metrics(runs: list[Measurement], energy_j: float, question: Question) -> dict[str, MeanMetric]:
    """Only those that every run has, and as the same kind."""
    metrics = {}
    for name in runs[0].metrics:
        if not all(name in run.metrics for run in runs):
            continue
        value = fmean(run.metrics[name] for run in runs)
        if not any(name in run.rate_watts for run in runs):
            metrics[name] = MeanMetric(value, value / energy_j, None, "amount")
        elif all(name in run.rate_watts for run in runs):
            watts = [
                gpus_w + _rest_j(run, question) / (run.time_s or 1)
                for run in runs
                if (gpus_w := run.rate_watts[name])
            ]
            per_watt = value / fmean(watts) if len(watts) == len(runs) else None
            metrics[name] = MeanMetric(value, None, per_watt, "rate")
    return metrics


def _with_changes(settings: list[Setting], runs: list[StudyRun]) -> list[Setting]:
    """Set each measured setting against the highest one."""
    measured = [setting for setting in settings if isinstance(setting, Measured)]

    times: dict[Point, list[float]] = {}
    joules: dict[Point, list[float]] = {}
    for run in runs:
        if run.used:
            times.setdefault(run.point, []).append(run.time_s or 0)
            joules.setdefault(run.point, []).append(run.energy_j or 0)

    def compared(setting: Measured) -> Measured:
        if setting is (reference := measured[-1]):
            return setting
        time_low, time_high = change_interval(times[setting.point], times[reference.point])
        bias = math.hypot(*((s.energy_error_j or 0) / s.energy_j for s in (setting, reference)))
        energy_low, energy_high = change_interval(
            joules[setting.point], joules[reference.point], bias
        )
        return replace(
            setting,
            time_change_pct=round(100 * (setting.time_s / reference.time_s - 1), 6),
            energy_change_pct=round(100 * (setting.energy_j / reference.energy_j - 1), 6),
            time_change_low_pct=time_low,
            time_change_high_pct=time_high,
            energy_change_low_pct=energy_low,
            energy_change_high_pct=energy_high,
        )

    return [compared(each) if isinstance(each, Measured) else each for each in settings]


def _optima(measured: list[Measured], question: Question) -> Optima:
    def least(cost: Callable[[Measured], float], among: list[Measured]) -> Optimum:
        best = min(among, key=lambda setting: (cost(setting), setting.time_s))
        return Optimum(best, _edges(best, measured))

    quick = [s for s in measured if s.time_change_pct <= question.max_slowdown_pct]
    return Optima(
        reference=measured[-1],
        least_energy=least(lambda setting: setting.energy_j, measured),
        best_edp=least(lambda setting: setting.edp_js, measured),
        best_within_slowdown=least(lambda setting: setting.energy_j, quick),
    )


def _edges(setting: Measured, measured: list[Measured]) -> list[str]:
    edges = []
    for axis, value in setting.point.swept().items():
        values = [other.point.swept().get(axis, math.inf) for other in measured]  # if unlocked
        ends = {min(values): "lowest", max(values): "highest"}
        if len(ends) > 1 and value in ends:
            edges.append(f"the {ends[value]} {_AXES[axis]}")
    return edges


def _warnings(optima: Optima, measured: list[Measured], highest: Setting) -> Iterator[str]:
    if len(measured) == 1:
        yield "only one setting is measured, so there is nothing to compare it with"
    if isinstance(highest, Unmeasured):
        yield f"{highest.point} has no usable run, so is not the reference"
    named = {"least energy": optima.least_energy, "best energy-delay product": optima.best_edp}
    for what, optimum in named.items():
        if optimum.edges:
            yield (
                f"the {what} is on the edge of the range, at {' and '.join(optimum.edges)}: "
                "a better setting may lie beyond it"
            )
    best = optima.least_energy.setting
    if best.energy_ci_j is not None:
        top = best.energy_j + best.energy_ci_j
        others = (setting for setting in measured if setting is not best)
        if near := [str(s.point) for s in others if s.energy_j - (s.energy_ci_j or 0) <= top]:
            names = "; ".join(near[:4]) + (f" and {len(near) - 4} more" if near[4:] else "")
            yield f"the least energy's interval overlaps that of {names}: repeat more often"
    saved_j = optima.reference.energy_j - best.energy_j
    error_j = math.hypot(best.energy_error_j or 0, optima.reference.energy_error_j or 0)
    if 0 < saved_j <= error_j:
        yield (
            f"the least energy saves {saved_j:,.1f} J, and the phase's energies may be off by "
            f"{error_j:,.1f} J: measure a longer phase"
        )


def _of_single_runs(used: Sequence[Measurement], outliers: Mapping[str, str]) -> Iterator[str]:
    for run in [run for run in used if run.source in outliers][:_MAX_OUTLIERS]:
        yield (
            f"{run.source} is an outlier, and is counted: it took {outliers[run.source]} "
            f"than the median at {run.point}"
        )
    if len(outliers) > _MAX_OUTLIERS:
        yield f"{len(outliers)} runs in all are outliers, which --json marks"
    if old := sum(run.steps_unknown for run in used):
        yield f"records from before version 0.3 don't say if a step failed: {count(old, 'run')}"
