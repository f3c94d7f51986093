"""What a reader should know: waste, settings that did not hold, and holes in the data."""

from __future__ import annotations

import functools
import pwd
from collections.abc import Iterator, Sequence

from gpuhooks.analysis.report import waste
from gpuhooks.analysis.report.evidence import Evidence, mib, some_of, tenths
from gpuhooks.analysis.report.formatting import count, joules
from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.analysis.report.model import Facts, Finding
from gpuhooks.hardware import xids
from gpuhooks.records import faults
from gpuhooks.records.energy import counter_problem, weight
from gpuhooks.records.gpu_totals import (
    HOLDING_MIB,
    POWER_CAP,
    ForeignProcess,
    GpuTotals,
    gap_limit_s,
)
from gpuhooks.records.summary import RUNNING, GpuRecord, Summary
from gpuhooks.records.totals import Totals
from gpuhooks.system.text import duration

# In the order in which they are listed.
ADVICE = {
    "fault": "tell the admins, with the job's id, and check the job's results",
    "xid": "it is usually the program's own: try it under compute-sanitizer",
    "idle": "ask only for the GPUs that the job uses, and do long CPU work in a job without one",
    "holding": "look for a hang or a forgotten session, and end the job when its work is done",
    "shallow": "give each kernel more to do, as with a larger batch, and profile it",
    "cpu-bound": "feed it faster: more data-loader workers and CPUs, or less work on the host",
    "low-use": "give it more at once, as with larger batches, and profile what it waits for",
    "oversized": "ask for a smaller GPU, a MIG slice or a shard, or run several tasks on it",
    "uneven": "if it has a lighter role, let that share a GPU; if not, split the work evenly",
    "straggler": "",  # each cause has its own
    "foreign": "ask its owner or the admins to end it; timings from this run may be off",
    "leftover": "make the job script wait for, or end, all that it starts",
    "throttled": "tell the admins: its cooling or power supply may be at fault",
    "drift": "don't count this run as one at that setting",
    "gap": "read the figures as those of the part that was seen",
}
_NOT_ITS_FAULT = (
    "this was not your job's fault: the GPU failed. Tell the admins, and don't trust what this "
    "attempt computed"
)
_NOTABLE_PART, _NOTABLE_S = 0.1, 600  # of a GPU's time
_STRANGERS_WORK_PCT = 5

_Sighting = tuple[Evidence, Summary, "GpuRecord | None"]


def findings(nodes: Sequence[Summary]) -> list[Finding]:
    """A finding that holds for several GPUs or nodes is given once, and names them."""
    groups: dict[tuple[str, str], list[_Sighting]] = {}
    for found, node, gpu in _sightings(nodes):
        groups.setdefault((found.kind, found.text), []).append((found, node, gpu))
    order = {kind: at for at, kind in enumerate(ADVICE)}
    return sorted(map(_finding, groups.values()), key=lambda f: order.get(f.kind, len(order)))


def earns_all_clear(nodes: Sequence[Summary], found: Sequence[Finding]) -> bool:
    """To have no finding is not enough: a short job or a slow start is excused, and still idle."""
    if any(finding.severity == "warning" or finding.kind in waste.KINDS for finding in found):
        return False
    if any(node.state == RUNNING or node.refusals for node in nodes):
        return False
    places = waste.places_of(nodes)
    return bool(places) and all(map(waste.is_well_used, places))


def _sightings(nodes: Sequence[Summary]) -> Iterator[_Sighting]:
    for node in nodes:
        for found in _of_node(node, node.totals or Totals(node.format)):
            yield found, node, None
    for place, found in waste.of_job(waste.places_of(nodes)):
        yield found, place.node, place.gpu
    for node in nodes:
        for gpu in node.gpus:
            its = node, gpu, totals_of(node, gpu)
            evidence = [] if gpu.withheld else [*_of_others(*its)]
            evidence += [*_of_settings(*its), *_of_xids(its[2]), *_of_faults(*its), *_of_gaps(*its)]
            yield from ((found, node, gpu) for found in evidence)


def _finding(group: list[_Sighting]) -> Finding:
    evidence = [found for found, _, _ in group]
    first = evidence[0]
    nodes = list(dict.fromkeys(node.node for _, node, _ in group))
    gpus = list(dict.fromkeys(f"{node.node}:{gpu.nvml_index}" for _, node, gpu in group if gpu))
    timed = [(f.seconds, weight(node, gpu)) for f, node, gpu in group if f.seconds and gpu]
    seconds = max((seconds for seconds, _ in timed), default=None)
    hours = sum(seconds * share for seconds, share in timed) / 3600 if timed else None
    energy_j = sum(found.joules or 0 for found in evidence) or None
    facts = first.facts.copy() if first.facts else Facts()
    figures = []
    if percents := [found.percent for found in evidence if found.percent]:
        percent = sum(percent for percent, _ in percents) / len(percents)
        figures.append(f"{f'{percent:.0f}' if percent >= 1 else 'under 1'} % {percents[0][1]}")
    if "memory_mib" in facts:
        held = (found.facts.get("memory_mib") for found in evidence if found.facts)
        facts["memory_mib"] = most = max((n for n in held if n is not None), default=None)
        if most:
            figures.append(mib(most))
    if seconds is not None:
        figures.append(f"{'for up to' if len(timed) > 1 else 'for'} {duration(seconds)}")
    if first.wasted and hours and hours >= 0.01:
        figures.append(f"{hours:,.2f} GPU-hours")
    if energy_j:
        figures.append(joules(energy_j))
    is_note = first.kind == "gap" or all(found.harmless for found in evidence)
    text = f"{first.text} ({', '.join(figures)})" if figures else first.text
    return Finding(
        kind=first.kind,
        message=f"{some_of(gpus or nodes)}: {text}",
        advice=first.advice or ADVICE.get(first.kind) or ADVICE["fault"],
        severity="note" if is_note else "warning",
        nodes=nodes,
        gpus=gpus,
        duration_s=None if seconds is None else round(seconds, 1),
        gpu_hours=None if hours is None else round(hours, 6),
        energy_j=None if energy_j is None else round(energy_j, 1),
        facts=facts,
    )


def _of_node(node: Summary, totals: Totals) -> Iterator[Evidence]:
    yield from (Evidence(note.kind, note.message) for note in node.notes)
    if totals.sampler_restarts:
        yield Evidence("gap", "the sampler died and was restarted")
    if totals.rows_lost:
        advice = "tell the admins: the node's spool may be full, or capture.max_bytes too small"
        yield Evidence("gap", f"{totals.rows_lost} rows could not be written", advice=advice)
    if totals.thinned:
        spacing_s = max(totals.row_spacing_s.values(), default=0)
        how = f"to one in {spacing_s:g} s and the peaks, " if spacing_s else ""
        text = f"rows were thinned {how}to stay within the size limit; totals count them all"
        yield Evidence("gap", text, advice="ask for a longer gpu-sample interval")
    if totals.process_limit_reached:
        text = "there were more processes than are tracked; the least active are left out"
        yield Evidence("gap", text, advice="the admins can raise capture.max_processes")
    if totals.attribution is None and any(gpu.foreign_samples for gpu in totals.gpus.values()):
        text = "neither a cgroup nor a slurmstepd of the job was found, so no process is its"
        yield Evidence("gap", text)


def _of_others(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> Iterator[Evidence]:
    # A process that was seen only once may have been one of the job's that was ending.
    yield from (_foreign(stranger) for stranger in seen.strangers if stranger.samples > 1)
    for cause, samples in seen.throttled.items():
        part = samples / max(1, seen.samples)
        if cause != POWER_CAP and (
            part >= _NOTABLE_PART or samples * node.interval_s >= _NOTABLE_S
        ):
            text = f"slowed by {cause} in {tenths(part) if part >= 0.05 else 'some'} of the samples"
            yield Evidence("throttled", text, samples * node.interval_s, facts={"cause": cause})


def _foreign(stranger: ForeignProcess) -> Evidence:
    user = None if stranger.uid is None else _user(stranger.uid)
    what = "a gpuhooks hold" if stranger.is_hold else stranger.name
    text = f"PID {stranger.pid} ({what}{', a zombie' * stranger.is_zombie})"
    text += f" of {user}" if user else ", which has ended or is out of sight,"
    if stranger.place:
        text += f", in {stranger.place},"
    text += f" was on it from {duration(stranger.first_s)} into the job"
    advice = f"ask {user} to run gpuhooks hold --release" if stranger.is_hold else None
    util, held_mib = stranger.util_peak_pct, stranger.memory_peak_mib
    harmless = False
    if util is not None and util >= _STRANGERS_WORK_PCT:
        advice = f"{ADVICE['foreign']}, and a whole GPU's utilisation and energy include its work"
    elif held_mib is not None and held_mib < HOLDING_MIB:
        # A display server is like this.
        advice, harmless = "it held little memory, and next to no work of its was seen", True
    elif stranger.is_zombie or not user:
        advice = "tell the admins: it is not this job's, and the GPU may need a reset to be free"
    facts: Facts = {
        "pid": stranger.pid, "user": user, "name": stranger.name, "place": stranger.place,
        "hold": stranger.is_hold, "memory_mib": stranger.memory_peak_mib,
        "first_seen_s": stranger.first_s, "last_seen_s": stranger.last_s, "util_peak_pct": util,
    }  # fmt: skip
    return Evidence(
        "foreign", text, stranger.seconds, advice=advice, facts=facts, harmless=harmless
    )


@functools.cache
def _user(uid: int) -> str:
    """Looked up here, since a directory server that hangs must not stop the sampler."""
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return f"uid {uid}"


def _of_settings(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> Iterator[Evidence]:
    for name, setting in gpu.settings.items():
        # The first reading of a clock can be from before it had settled.
        excused = 0 if name == "power" else 1
        if (samples := seen.drifted.get(name, 0)) > excused:
            text = f"{name} {setting.requested} did not hold"
            # The power limit is read only now and then, so its samples give no duration.
            seconds = None if name == "power" else samples * node.interval_s
            yield Evidence("drift", text, seconds, facts={"setting": name})
        if setting.restore == "failed":
            advice = "tell the admins: gpuhooks recover on that node tries again"
            yield Evidence("fault", f"{name} could not be put back: {setting.error}", advice=advice)


def _of_xids(seen: GpuTotals) -> Iterator[Evidence]:
    for cause in xids.causes(seen.xids):
        text, facts = str(cause), Facts(xid=cause.xid, count=cause.count)
        if cause.blame is xids.Blame.GPU:
            advice = _NOT_ITS_FAULT if cause.xid in (*xids.GRAVE, xids.CONTAINED) else None
            yield Evidence("fault", text, advice=advice, facts=facts)
        elif cause.blame is xids.Blame.CHANCE:
            advice = "run the job again; if that keeps happening on this GPU, report it"
            if cause.xid == xids.CONTAINED:
                advice = f"this was not your job's fault: {advice}"
            yield Evidence("xid", text, advice=advice, facts=facts)
        elif cause.xid in seen.shared_xids:
            text += "; the GPU was shared, and the driver does not say who caused it"
            advice = "if this job saw no CUDA error, it was someone else's"
            yield Evidence("xid", text, advice=advice, facts=facts, harmless=True)
        else:
            yield Evidence("xid", text, facts=facts)


def _of_faults(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> Iterator[Evidence]:
    if seen.ecc_errors:
        text = count(seen.ecc_errors, "uncorrected ECC error")
        yield Evidence("fault", text, advice=_NOT_ITS_FAULT, facts={"ecc_errors": seen.ecc_errors})
    for error in faults.of_driver(seen):
        yield Evidence("fault", error, advice=_NOT_ITS_FAULT if seen.lost else None)
    for cause in faults.untold_ailments(gpu, seen):
        yield Evidence("fault", f"the GPU was sick: {cause}", advice=_NOT_ITS_FAULT)
    if problem := counter_problem(node, gpu, seen):
        yield Evidence(
            "fault", problem, advice="read its energy as an estimate, and tell the admins"
        )


def _missing_s(node: Summary, seen: GpuTotals) -> float:
    """The time of a slow Prolog is not missed, since the job had not begun."""
    limit_s, gap_s = gap_limit_s(node.interval_s), seen.gap_s
    ends_s = [(node.duration_s or 0) - max(seen.last_s, node.prolog_s)]
    if seen.first_s and seen.first_s > limit_s:
        gap_s = max(0, round(gap_s - seen.first_s, 3))
        ends_s.append(seen.first_s - node.prolog_s)
    return gap_s + sum(end_s for end_s in ends_s if end_s > limit_s)


def _of_gaps(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> Iterator[Evidence]:
    if gpu.captured and (missing_s := _missing_s(node, seen)):
        yield Evidence("gap", "no samples for some of the time", missing_s)
    if seen.unseen_pids:
        text = "the driver lists processes that can't be seen from here"
        advice = "tell the admins: they have ended, or the sampler is in another PID namespace"
        yield Evidence("gap", text, advice=advice)
