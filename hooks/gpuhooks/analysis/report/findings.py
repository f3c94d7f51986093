"""What a reader should know: waste, settings that did not hold, and holes in the data."""

from __future__ import annotations

import functools
import pwd
from collections.abc import Iterator, Sequence

from gpuhooks.analysis.report import waste
from gpuhooks.analysis.report.evidence import Found, mib, tenths
from gpuhooks.analysis.report.parts import Report
from gpuhooks.analysis.report.words import joules
from gpuhooks.records import faults
from gpuhooks.records.energy import counter_restarted, weight
from gpuhooks.records.summary import GpuRecord, Summary
from gpuhooks.records.totals import (
    HOLDING_MIB,
    POWER_CAP,
    ForeignProcess,
    GpuTotals,
    Totals,
    gap_limit_s,
)
from gpuhooks.system.text import duration

# In the order in which they are listed.
ADVICE = {
    "fault": "tell the admins, with the job's id, and check the job's results",
    "idle": "ask only for the GPUs that the job uses, and do long CPU work in a job without one",
    "holding": "look for a hang or a forgotten session, and end the job when its work is done",
    "shallow": "give each kernel more to do, as with a larger batch, and profile it",
    "cpu-bound": "feed it faster: more data-loader workers and CPUs, or less work on the host",
    "oversized": "ask for a smaller GPU, a MIG slice or a shard, or run several tasks on it",
    "straggler": "",  # each cause has its own
    "foreign": "ask its owner or the admins to end it; timings from this run may be off",
    "leftover": "make the job script wait for, or end, all that it starts",
    "throttled": "tell the admins: its cooling or power supply may be at fault",
    "drift": "don't count this run as one at that setting",
    "gap": "read the figures as those of the part that was seen",
}
_NOTABLE_PART, _NOTABLE_S = 0.1, 600  # of a GPU's time
_ENERGY_TOLERANCE = 0.15
_ENERGY_CHECK_S = 30  # in less, the power reading's one-second lag is too large a part
_STRANGERS_WORK_PCT = 5
_UNSEEN = GpuTotals()

_Sighting = tuple[Found, Summary, "GpuRecord | None"]


def findings(nodes: Sequence[Summary]) -> list[Report]:
    """A finding that holds for several GPUs or nodes is given once, and names them."""
    sightings: list[_Sighting] = []
    places: list[waste.Place] = []
    for node in nodes:
        totals = node.totals or Totals(node.format)
        sightings += [(found, node, None) for found in _of_node(node, totals)]
        for gpu in node.gpus:
            place = node, gpu, totals.gpus.get(gpu.uuid, _UNSEEN)
            places += [] if gpu.withheld else [place]
            # The job could not use one that the site hides, such as a card that drives a display.
            of_use = () if gpu.withheld else (waste.of_gpu, _of_others)
            for look in (*of_use, _of_settings, _of_faults, _of_gaps):
                sightings += [(found, node, gpu) for found in look(*place)]
    sightings += [(found, node, gpu) for (node, gpu, _), found in waste.stragglers(places)]
    groups: dict[tuple[str, str], list[_Sighting]] = {}
    for sighting in sightings:
        groups.setdefault((sighting[0].kind, sighting[0].text), []).append(sighting)
    order = {kind: at for at, kind in enumerate(ADVICE)}
    return sorted(map(_finding, groups.values()), key=lambda f: order.get(f["kind"], len(order)))


def _finding(group: list[_Sighting]) -> Report:
    first = group[0][0]
    nodes = list(dict.fromkeys(node.node for _, node, _ in group))
    gpus = list(dict.fromkeys(f"{node.node}:{gpu.nvml_index}" for _, node, gpu in group if gpu))
    timed = [(f.seconds, weight(node, gpu)) for f, node, gpu in group if f.seconds and gpu]
    seconds = max((seconds for seconds, _ in timed), default=None)
    hours = sum(seconds * part for seconds, part in timed) / 3600 if timed else None
    energy_j = sum(found.joules or 0 for found, _, _ in group) or None
    facts = dict(first.facts or {})
    evidence = [] if seconds is None else [f"for {'up to ' * (len(timed) > 1)}{duration(seconds)}"]
    if "memory_mib" in facts:
        held = [(found.facts or {})["memory_mib"] for found, _, _ in group]
        facts["memory_mib"] = most = max((n for n in held if isinstance(n, int)), default=None)
        evidence = [mib(most), *evidence] if most else evidence
    if first.wasted and hours and hours >= 0.01:
        evidence.append(f"{hours:,.2f} GPU-hours")
    evidence += [joules(energy_j)] if energy_j else []
    harmless = all(found.harmless for found, _, _ in group)
    text = f"{first.text} ({', '.join(evidence)})" if evidence else first.text
    return {
        "kind": first.kind,
        "message": f"{_list(gpus or nodes)}: {text}",
        "advice": first.advice or ADVICE.get(first.kind) or ADVICE["fault"],
        "severity": "note" if first.kind == "gap" or harmless else "warning",
        "nodes": nodes,
        "gpus": gpus,
        "duration_s": None if seconds is None else round(seconds, 1),
        "gpu_hours": None if hours is None else round(hours, 6),
        "energy_j": None if energy_j is None else round(energy_j, 1),
        **facts,
    }


def _list(places: list[str]) -> str:
    return ", ".join(places[:4]) + (f" and {len(places) - 4} more" if places[4:] else "")


def _of_node(node: Summary, totals: Totals) -> Iterator[Found]:
    yield from (Found(note.kind, note.message) for note in node.notes)
    if totals.sampler_restarts:
        yield Found("gap", "the sampler died and was restarted")
    if totals.rows_lost:
        advice = "tell the admins: the node's spool may be full"
        yield Found("gap", f"{totals.rows_lost} rows could not be written", advice=advice)
    if totals.thinned:
        text = "rows were thinned to stay within the size limit; totals count them all"
        yield Found("gap", text, advice="ask for a longer gpu-sample interval")
    if totals.process_limit_reached:
        text = "there were more processes than are tracked; the least active are left out"
        yield Found("gap", text, advice="the admins can raise capture.max_processes")
    if totals.attribution is None and any(gpu.foreign_samples for gpu in totals.gpus.values()):
        text = "neither a cgroup nor a slurmstepd of the job was found, so no process is its"
        yield Found("gap", text)


def _of_others(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> Iterator[Found]:
    # Once may be a process of the job's that was ending.
    yield from (_foreign(stranger) for stranger in seen.strangers if stranger.samples > 1)
    if seen.foreign_samples > 1 and not seen.strangers:
        text = "a process outside the job used it, and is counted in its figures"
        yield Found("foreign", text, seen.foreign_samples * node.interval_s)
    for cause, samples in seen.throttled.items():
        part = samples / max(1, seen.samples)
        if cause != POWER_CAP and (
            part >= _NOTABLE_PART or samples * node.interval_s >= _NOTABLE_S
        ):
            text = f"slowed by {cause} in {tenths(part) if part >= 0.05 else 'some'} of the samples"
            yield Found("throttled", text, samples * node.interval_s, facts={"cause": cause})


def _foreign(stranger: ForeignProcess) -> Found:
    user = _user(stranger.uid)
    what = "a gpuhooks hold" if stranger.is_hold else stranger.name
    text = f"PID {stranger.pid} ({what}) of {user}"
    text += f", in {stranger.place}," if stranger.place else ""
    text += f" was on it from {duration(stranger.first_s)} into the job"
    advice = f"ask {user} to run gpuhooks hold --release" if stranger.is_hold else None
    util, held_mib = stranger.util_peak_pct, stranger.memory_peak_mib
    harmless = False  # as a display server is
    if util is not None and util >= _STRANGERS_WORK_PCT:
        advice = f"{ADVICE['foreign']}, and a whole GPU's utilisation and energy include its work"
    elif util is not None and held_mib is not None and held_mib < HOLDING_MIB:
        advice, harmless = "it held little memory and did next to no work", True
    facts = {
        "pid": stranger.pid, "user": user, "name": stranger.name, "place": stranger.place,
        "hold": stranger.is_hold, "memory_mib": stranger.memory_peak_mib,
        "first_seen_s": stranger.first_s, "last_seen_s": stranger.last_s, "util_peak_pct": util,
    }  # fmt: skip
    return Found(
        "foreign", text, stranger.seconds, advice=advice, facts=dict(facts), harmless=harmless
    )


@functools.cache
def _user(uid: int) -> str:
    """Looked up here, since a directory server that hangs must not stop the sampler."""
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return f"uid {uid}"


def _of_settings(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> Iterator[Found]:
    for name, setting in gpu.settings.items():
        # The first reading of a clock can be from before it had settled.
        if (samples := seen.drifted.get(name, 0)) > (name != "power"):
            text = f"{name} {setting.requested} did not hold"
            seconds = None if name == "power" else samples * node.interval_s  # it is read seldom
            yield Found("drift", text, seconds, facts={"setting": name})
        if setting.restore == "failed":
            advice = "tell the admins: gpuhooks recover on that node tries again"
            yield Found("fault", f"{name} could not be put back: {setting.error}", advice=advice)


def _of_faults(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> Iterator[Found]:
    for xid, count in seen.xids.items():
        ours = faults.is_the_applications(xid)
        advice = "it is usually the program's own: try it under compute-sanitizer" if ours else None
        text = faults.xid_text(xid) + f", {count} times" * (count > 1)
        yield Found("fault", text, advice=advice, facts={"xid": xid, "count": count})
    if count := seen.ecc_errors:
        text = f"{count} uncorrected ECC error{'s' * (count > 1)}"
        yield Found("fault", text, facts={"ecc_errors": count})
    yield from (Found("fault", error) for error in seen.errors)
    energy, advice = gpu.energy, "read its energy as an estimate, and tell the admins"
    if counter_restarted(gpu, seen):
        text = "the energy counter went backwards, as it does when the driver reloads"
        yield Found("fault", text, advice=advice)
    elif energy and energy.counter_j is not None and energy.integrated_j:
        off = abs(energy.counter_j / energy.integrated_j - 1)
        trusted = seen.last_s >= _ENERGY_CHECK_S and node.interval_s <= 1
        if energy.method != "counter" or (
            trusted and off > _ENERGY_TOLERANCE and not _missing_s(node, seen)
        ):
            text = f"the energy counter and the power samples differ by {off:.0%}"
            yield Found("fault", text, advice=advice)


def _missing_s(node: Summary, seen: GpuTotals) -> float:
    tail_s = (node.duration_s or 0) - seen.last_s
    return seen.gap_s + (tail_s if tail_s > gap_limit_s(node.interval_s) else 0)


def _of_gaps(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> Iterator[Found]:
    if gpu.captured and (missing_s := _missing_s(node, seen)):
        yield Found("gap", "no samples for some of the time", missing_s)
    if seen.unseen_pids:
        text = "the driver lists processes that can't be seen from here, as in a container"
        yield Found("gap", text, advice="the sampler must run in the host's PID namespace")
