"""The lines at the head of a report: whose job, on what, for how long, under which policy."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from gpuhooks.analysis.report.evidence import some_of
from gpuhooks.analysis.report.formatting import (
    count,
    joules,
    known,
    local_time,
    mean,
    outcome,
    watt_hours,
)
from gpuhooks.analysis.report.host_energy import host_lines
from gpuhooks.analysis.report.model import ACCOUNTING, ArrayReport, GpuReport, JobReport
from gpuhooks.analysis.report.nodes import fold
from gpuhooks.records.counter import MODULE
from gpuhooks.records.summary import CEILING
from gpuhooks.system.text import duration, printable

_SIMULATED = "  [SIMULATED GPUs]"
_FROM_ACCOUNTING = "From the summary in Slurm's accounting: the full record is not within reach"
_MAX_CEILINGS = 6
_STALE_S = 900
_FULL_LOAD_QUIET_PCT = 25  # at most
_SPLITS = {
    "use": "measured use",
    "activity": "its part of the activity behind a meter that serves other GPUs too",
    "grant": "the share granted",
    "mixed": "measured use where the driver showed it, else by the share granted",
}


def heading(report: JobReport) -> list[str]:
    title = f"Job {report.job_id}"
    if report.name:
        title += f" ({report.name})"
    if report.array_job_id:
        title += f", array element {report.array_job_id}_{report.array_task_id}"
    if report.het_job_id:
        title += f", component {report.het_job_id}+{report.het_job_offset}"
    if report.attempt:
        title += f", attempt {report.attempt}"
    title += f" of {report.user}: {outcome(report)}"
    if report.steps_failed and report.exit_code == 0:
        title += ", but a step failed"
    if not report.complete and not report.running:
        title += ", record incomplete"
    if report.simulated:
        title += _SIMULATED
    where = count(len(report.gpus), "GPU")
    if models := ", ".join(dict.fromkeys(gpu.name for gpu in report.gpus if not gpu.unidentified)):
        where += f" ({models})"
    where += f" on {count(len(report.nodes), 'node')}"
    when = f"{duration(report.duration_s)} from {local_time(report.started_at)}"
    if report.suspended_s:
        when += f", suspended for {duration(report.suspended_s)} of that"
    lines = (title, f"{where}, {when}", _source_line(report), _energy_line(report, report.gpus))
    return [printable(line) for line in lines if line]


def _source_line(report: JobReport) -> str | None:
    if report.source == ACCOUNTING:
        return _FROM_ACCOUNTING
    if report.age_s is None:
        return None
    line = f"These figures are {duration(round(report.age_s)).replace('.0', '')} old"
    return line + ": a node has stopped sending them" * (report.age_s > _STALE_S)


def array_heading(report: ArrayReport) -> list[str]:
    title = f"Array {report.array_job_id}"
    if report.name:
        title += f" ({report.name})"
    title += f" of {report.user}"
    if report.simulated:
        title += _SIMULATED
    # A later attempt of an element replaces an earlier one.
    ends = list({element.array_task_id: outcome(element) for element in report.elements}.values())
    counts = ", ".join(f"{end} ({ends.count(end)})" for end in dict.fromkeys(ends))
    recorded = f"{count(len(ends), 'element')} recorded: {counts}"
    if report.unrecorded_elements:
        recorded += f"; {report.unrecorded_elements:,} more with no record"
    gpus = [gpu for element in report.elements for gpu in element.gpus]
    lines = [title, recorded, _energy_line(report, gpus), *host_lines(report)]
    if any(element.source == ACCOUNTING for element in report.elements):
        lines.insert(2, _FROM_ACCOUNTING)
    return [printable(line) for line in lines]


def _energy_line(report: JobReport | ArrayReport, gpus: Sequence[GpuReport]) -> str:
    if report.energy_j is None:
        return "Energy: unknown"
    line = f"Energy: {joules(report.energy_j)} ({watt_hours(report.energy_j)})"
    if report.running:
        line += " so far"
    if report.energy_partial:
        is_short = all(gpu.energy_j is not None for gpu in gpus) and _lacking(gpus)
        line += ", of only some of the time" if is_short else ", of only some GPUs"
    if any(gpu.energy_covers == MODULE for gpu in gpus):
        line += ", of the whole module (GPU and CPU)"
    if any(gpu.energy_estimated for gpu in gpus):
        line += ", partly estimated (~)"
    return line


def _lacking(gpus: Sequence[GpuReport]) -> list[str]:
    """What the energy leaves out, and for which GPUs."""
    places: dict[str, list[str]] = {}
    for gpu in gpus:
        if gpu.unidentified:
            places.setdefault("a GPU that never answered, on", []).append(gpu.node)
        elif gpu.energy_j is None:
            places.setdefault("all of", []).append(gpu.place)
        elif gpu.energy_missing_s:
            places.setdefault(f"{duration(gpu.energy_missing_s)} of", []).append(gpu.place)
    return [f"{what} {some_of(names)}" for what, names in places.items()]


def _held_lines(gpus: Sequence[GpuReport]) -> list[str]:
    places: dict[str, list[str]] = {}
    for gpu in gpus:
        if held_w := gpu.power_held_w:
            text = f"{held_w:g} W"
            if len(limits := gpu.power_limits) > 1:
                since_s = next((limit.at_s for limit in limits if limit.power_w == held_w), 0)
                text += f" for part of the job, from {duration(round(since_s))}"
            places.setdefault(text, []).append(gpu.place)
    return [
        f"The power limit in force on {some_of(names)} was {text}: a BMC or an admin held it down"
        for text, names in places.items()
    ]


def ceiling_lines(report: JobReport) -> list[str]:
    """By the clock, so that a reader can set them beside the site's announcement."""
    places: dict[str, list[str]] = {}
    windows = {window.node: window for window in report.node_windows}
    for gpu in report.gpus:
        stretches = itertools.groupby(gpu.timeline, lambda e: e.source == CEILING and e.power_w)
        starts = [(watts, next(entries).at_s) for watts, entries in stretches]
        began_at = windows[gpu.node].started_at if gpu.node in windows else report.started_at
        for (watts, from_s), (_, to_s) in zip(starts, [*starts[1:], (None, None)]):
            if watts:
                since = local_time(began_at + from_s) if from_s else "the job's start"
                end = "now" if report.running else "the job's end"
                until = end if to_s is None else local_time(began_at + to_s)
                places.setdefault(f"{watts:g} W from {since} until {until}", []).append(gpu.place)
    lines = [
        f"The site's ceiling held {some_of(names)} to {text}" for text, names in places.items()
    ]
    if more := len(lines[_MAX_CEILINGS:]):
        lines[_MAX_CEILINGS:] = [f"--json has the ceiling's other times ({more}), in `timeline`"]
    return lines


def remarks(report: JobReport) -> list[str]:
    """What is worth a line, and is no finding."""
    moves: dict[str, list[str]] = {}

    def note(node: str, what: str, at_s: float) -> None:
        moves.setdefault(f"{what} the job after {duration(round(at_s))}", []).append(node)

    for window in report.node_windows:
        start_s = window.started_at - report.started_at
        if window.joined_late:
            note(window.node, "joined", start_s)
        if window.left_early:
            note(window.node, "left", start_s + (window.duration_s or 0))
    lines = [share_line(report.gpus), *ceiling_lines(report), *_held_lines(report.gpus)]
    lines.append(power_cap_line(report.gpus))
    if report.energy_j is not None and (lacking := _lacking(report.gpus)):
        lines.insert(0, f"The energy lacks {some_of(lacking, '; ')}")
    lines += [f"{fold(names)} {move}" for move, names in moves.items()]
    return [printable(line) for line in lines if line]


def power_cap_line(gpus: Sequence[GpuReport]) -> str | None:
    """Hard work runs at the cap, so this is no finding."""
    if not (capped := [gpu for gpu in gpus if (gpu.power_capped_pct or 0) >= 10]):
        return None
    which = f"{len(capped)} of {len(gpus)} GPUs ran" if len(gpus) > 1 else "The GPU ran"
    mean_pct = mean(gpu.power_capped_pct for gpu in capped) or 0
    held = known(watts for gpu in capped for watts in (gpu.power_held_w, gpu.ceiling_w))
    held += known(gpu.power_limit_w for gpu in capped if gpu.limit_lowered)
    if not held and (mean(gpu.quiet_pct for gpu in gpus) or 0) > _FULL_LOAD_QUIET_PCT:
        return None
    why = f"held down to {min(held):g} W" if held else "as is usual under full load"
    if held and any(gpu.limit_varied for gpu in capped):
        why = f"and for part of the job that was {why}"
    return f"{which} at the power cap for {mean_pct:.0f} % of the time, {why}"


def share_line(gpus: Sequence[GpuReport]) -> str | None:
    if not (splits := {gpu.energy_split for gpu in gpus if gpu.energy_split is not None}):
        return None
    if all(gpu.energy_scope != "share" for gpu in gpus):
        return "Its GPUs share meters: the total is theirs, and each GPU's part is an estimate"
    method = _SPLITS.get(splits.pop() if len(splits) == 1 else "mixed")
    line = f"Shared GPU: the energy is an estimate, by {method}"
    rest = {
        "idle": sum(gpu.energy_idle_j or 0 for gpu in gpus),
        "unattributed": sum(gpu.energy_unattributed_j or 0 for gpu in gpus),
    }
    if named := [f"{energy_j:,.0f} J {kind}" for kind, energy_j in rest.items() if energy_j >= 0.5]:
        line += f"; beside it, {' and '.join(named)}"
    return line


def setup(report: JobReport) -> list[str]:
    """The driver, VBIOS and policy in force."""
    driver = _by_gpu(report, "Driver", lambda gpu: gpu.driver_version)
    vbios = _by_gpu(report, "VBIOS", lambda gpu: gpu.vbios_version)
    policy = _by_gpu(report, "Policy:", _policy)
    if policy and report.config_sha256:
        policy += f" (config {report.config_sha256[:8]})"
    versions = ", ".join(filter(None, (driver, vbios)))
    return [printable(line) for line in (versions, policy) if line]


def _policy(gpu: GpuReport) -> str | None:
    rule = f"rule {gpu.rule}" if gpu.rule else "no rule"
    baseline = f", baseline {gpu.baseline}" if gpu.baseline else ""
    return f"{gpu.mode}, {rule}{baseline}" if gpu.mode else None


def _by_gpu(
    report: JobReport, title: str, text_of: Callable[[GpuReport], str | None]
) -> str | None:
    """Where the GPUs differ, this says which had what. It is None if nothing is known."""
    groups: dict[str, list[GpuReport]] = {}
    for gpu in report.gpus:
        if not gpu.unidentified:
            groups.setdefault(text_of(gpu) or "unknown", []).append(gpu)
    if set(groups) <= {"unknown"}:
        return None
    texts = list(groups)
    if len(groups) > 1:
        texts = [f"{text} on {_places(gpus, report)}" for text, gpus in groups.items()]
    return f"{title} {'; '.join(texts)}"


def _places(gpus: Sequence[GpuReport], report: JobReport) -> str:
    nodes = {gpu.node for gpu in gpus}
    if sum(gpu.node in nodes for gpu in report.gpus) == len(gpus):
        return fold(nodes)
    return ", ".join(gpu.place for gpu in gpus) if len(gpus) <= 4 else count(len(gpus), "GPU")
