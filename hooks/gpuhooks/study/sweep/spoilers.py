"""Why a run of a sweep can't be counted."""

from __future__ import annotations

from collections.abc import Iterator

from gpuhooks.analysis.report.evidence import some_of
from gpuhooks.analysis.report.formatting import count, known
from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.analysis.report.model import AppliedValue, GpuReport, JobReport
from gpuhooks.analysis.report.run import Run
from gpuhooks.hardware.readings import Reason
from gpuhooks.records import suspension
from gpuhooks.records.summary import CONFIG, GOVERNOR, HAND
from gpuhooks.records.sweep import FAILED, Point, Trial
from gpuhooks.system.text import duration

_FINDINGS = ("fault", "xid", "foreign", "drift")
# The driver may show a hardware slowdown while a clock changes, which every run begins with.
_EXCUSED_SAMPLES = {Reason.HEAT.value: 0, Reason.HARDWARE_SLOWDOWN.value: 1}
_NEAR = 0.05  # A request becomes the nearest clock that the GPU supports.
_SAME_W = 0.5
_GOVERNED = "it ran with gpu-clock=auto, so its clock was not fixed"


def failure(report: JobReport) -> str | None:
    if report.refusals:
        return f"refused: {report.refusals[0]}"
    if report.ended_by == "REQUEUED":
        return "it was requeued, and no later attempt has a record"
    if report.ended_by:
        return f"ended by Slurm: {report.ended_by}"
    if report.exit_signal:
        return f"killed by signal {report.exit_signal}"
    if report.exit_code:
        return f"exit code {report.exit_code}"
    return "it failed" if report.state == "FAILED" else None


def predates_slurms_word(run: Run) -> bool:
    """Versions 0.1 and 0.2 never asked Slurm, and only they have a job's name without doing so."""
    return run.job_id.isdecimal() and bool(run.name) and not run.slurm


def reasons(trial: Trial, run: Run, report: JobReport) -> list[str]:
    if why := failure(report):
        return [why]
    gpus = [gpu for gpu in report.gpus if not gpu.withheld]
    return [
        *_of_its_course(trial, run, report),
        *(f"{found.kind}: {found.message}" for found in report.warnings if found.kind in _FINDINGS),
        *_of_its_records(run, report),
        *_throttling(run),
        *_sharing(run),
        *_capping(trial.point, gpus),
        *([_GOVERNED] if _is_governed(run) else _of_settings(trial.point, gpus)),
    ]


def _of_its_course(trial: Trial, run: Run, report: JobReport) -> Iterator[str]:
    if run.job_id.isdecimal() and not predates_slurms_word(run):
        # The Epilog's exit code is not enough: a job that is cancelled or times out may give 0.
        is_told = report.state is not None and report.steps_failed is not None
    else:
        is_told = report.exit_code is not None
    if trial.outcome == FAILED:
        yield "it failed"
    elif report.complete and not is_told and not report.attempt:
        yield "Slurm has not said how it ended"
    if report.attempt:
        yield "it was requeued, so its last attempt may have done only part of the work"
    if report.steps_failed:
        yield "a step failed, though the script exited with 0"
    paused_s = report.suspended_s
    if paused_s := max(map(suspension.stopped_s, run.nodes)) if paused_s is None else paused_s:
        yield f"it was suspended for {duration(paused_s)}"


def _of_its_records(run: Run, report: JobReport) -> Iterator[str]:
    if run.missing_count:
        yield f"missing node: no record from {', '.join(report.missing_nodes) or 'some node'}"
    elif not report.complete:
        yield "no Epilog saw its end"
    elif report.energy_j is None or any(gpu.energy_j is None for gpu in report.gpus):
        yield "the energy of some GPU is unknown"
    elif report.energy_partial:
        yield "the energy of some GPU is known for only part of the time"


def _throttling(run: Run) -> Iterator[str]:
    """A job's report lets a few such samples pass. A sweep seeks differences of a few percent."""
    gpus = [(node, gpu) for node in run.nodes for gpu in node.gpus if not gpu.withheld]
    for cause, excused in _EXCUSED_SAMPLES.items():
        slowed = {
            f"{node.node}:{gpu.nvml_index}": (seen.throttled[cause], seen.samples)
            for node, gpu in gpus
            if (seen := totals_of(node, gpu)).throttled.get(cause, 0) > excused
        }
        if slowed:
            some, of = max(slowed.values())
            yield f"throttled: {some_of([*slowed])}: {cause} in {some} of {count(of, 'sample')}"


def _sharing(run: Run) -> Iterator[str]:
    if shared := [
        f"{node.node}:{gpu.nvml_index}"
        for node in run.nodes
        for gpu in node.gpus
        if gpu.jobs_at_start > 1 or (totals_of(node, gpu).part.mean or 1) < 1
    ]:
        yield f"shared: {some_of(shared)}: another job was on it"


def _capping(point: Point, gpus: list[GpuReport]) -> Iterator[str]:
    """To reach its usual limit, or the one that it asked for, is part of the experiment."""
    is_swept = "gpu-power" in point.requests()
    # A limit that stays as it is, and that the run never reaches, changes nothing.
    felt = [gpu for gpu in gpus if is_swept or gpu.power_capped_pct or gpu.limit_varied]
    ceilings = known(
        gpu.ceiling_w
        for gpu in gpus
        if (gpu in felt or any(entry.ceiling_by != CONFIG for entry in gpu.timeline))
        and _is_below_its_own(gpu)
    )
    if ceilings:
        yield f"the site's ceiling held it to {min(ceilings):g} W"
    if held := known(gpu.power_held_w for gpu in felt):
        yield f"{'gpu-power' if is_swept else 'its power limit'} was held down to {min(held):g} W"


def _is_below_its_own(gpu: GpuReport) -> bool:
    own_w = (setting := gpu.settings.get("power")) and setting.applied and setting.applied.watts
    return not own_w or (gpu.ceiling_w or own_w) < own_w - _SAME_W


def _is_governed(run: Run) -> bool:
    clocks = (gpu.settings.get("clock") for node in run.nodes for gpu in node.gpus)
    return any(clock and clock.method == GOVERNOR for clock in clocks)


def _of_settings(point: Point, gpus: list[GpuReport]) -> Iterator[str]:
    entries = [entry for gpu in gpus for entry in gpu.timeline]
    for request in point.requests():
        name = request.removeprefix("gpu-").replace("-", "_")
        # In observe mode, or with gpu-optional, a job runs without its setting or with the site's.
        applied = [(its.applied, g) for g in gpus if (its := g.settings.get(name)) and its.applied]
        if len(applied) < len(gpus):
            yield f"{request} was not applied"
        elif other := known(_other(point, name, value, gpu) for value, gpu in applied):
            yield f"{request} became {other[0]:g} {'W' if name == 'power' else 'MHz'}"
        elif any(entry.sources.get(name) == HAND for entry in entries):
            yield f"{request} was overruled by an admin"
    if point.unlocked and (locks := known(lock for gpu in gpus for lock in _locks_mhz(gpu))):
        yield f"its clock was to be left alone, but was locked to {min(locks):g} MHz"
    if any(len({(e.clock_mhz, e.mem_clock_mhz) for e in gpu.timeline}) > 1 for gpu in gpus):
        yield "a clock was changed while it ran"


def _other(point: Point, name: str, applied: AppliedValue, gpu: GpuReport) -> float | None:
    """The value that was applied, if it is not the setting's."""
    got: float | None = applied.max_mhz
    asked = point.clock_mhz if name == "clock" else point.mem_clock_mhz
    if name == "power":
        of_default = (point.power_limit_pct or 0) / 100 * (gpu.power_default_w or 0)
        got, asked = applied.watts, point.power_limit_w or of_default
    return got if got and asked and abs(got / asked - 1) > _NEAR else None


def _locks_mhz(gpu: GpuReport) -> Iterator[int | None]:
    """A range that reaches the GPU's top clock holds nothing back."""
    for entry in gpu.timeline:
        if entry.clock_min_mhz == entry.clock_mhz or entry.clock_mhz != gpu.sm_clock_max_mhz:
            yield entry.clock_mhz
