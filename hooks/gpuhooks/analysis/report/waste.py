"""Findings about how a job used its GPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuhooks.analysis.report import peers, quiet_time
from gpuhooks.analysis.report.evidence import Evidence, wasted
from gpuhooks.analysis.report.formatting import count
from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.analysis.report.place import Place
from gpuhooks.records import quiet, suspension
from gpuhooks.records.efficiency import host_use
from gpuhooks.records.energy import weight
from gpuhooks.records.gpu_totals import FED_PAUSE_S, START_UP_S, UNDERFED_PCT, Spent, Stat
from gpuhooks.records.process_digest import digest_of
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import RUNNING, Summary

KINDS = ("idle", "holding", "shallow", "cpu-bound", "low-use", "oversized", "uneven", "straggler")
_SMALLER_AMD = "ask for a smaller GPU, a partition of one or a shard, or run several tasks on it"
_MIN_SAMPLES = 3
_CPU_BOUND_S, _SMALL_S = 10, 30
_SMALL_PCT, _TINY_PCT = 25, 10
_KNOWN_PART, _CLEAR_QUIET_PART, _CLEAR_USED_PART = 0.75, 0.15, 0.5


def places_of(nodes: Sequence[Summary]) -> list[Place]:
    """The job could not use a GPU that the site hides, such as a card that drives a display."""
    facts = next((node.slurm for node in nodes if node.slurm and node.slurm.state), None)
    if facts:
        ended_well = facts.state == "COMPLETED"
    else:
        ended_well = all(
            node.state != RUNNING
            and node.exit_code == 0
            and not (node.exit_signal or node.ended_by)
            for node in nodes
        )
    return [
        Place(node, gpu, totals_of(node, gpu), cpus, _ran_s(node, facts), ended_well)
        for node in nodes
        for cpus in [host_use(node, facts).cpus]
        for gpu in node.gpus
        if not gpu.withheld
    ]


def _ran_s(node: Summary, facts: SlurmFacts | None) -> float:
    lasted_s = node.duration_s or (node.totals.elapsed_s if node.totals else 0)
    paused_s = suspension.suspended_s(node, facts)
    return lasted_s - node.prolog_s - (suspension.stopped_s(node) if paused_s is None else paused_s)


def of_job(places: Sequence[Place]) -> Iterator[tuple[Place, Evidence]]:
    sampled = [place for place in places if place.seen.samples >= _MIN_SAMPLES]
    left_out = peers.left_out(sampled) if len(sampled) == len(places) else {}
    models = peers.by_model([place for place in sampled if place not in left_out])
    lighter = dict(pair for model in models for pair in peers.lighter(model))
    for place in sampled:
        if place in left_out:
            found = left_out[place]
        elif place in lighter:
            found = [*quiet_time.findings(place, pauses_s=0), lighter[place]]
        else:
            found = _of_gpu(place)
        # What a job does in its first minutes says little of the rest.
        is_starting = place.is_running and place.seen.measured_s < START_UP_S
        yield from ((place, replace(e, harmless=True) if is_starting else e) for e in found)
    for model in models:
        yield from peers.stragglers(model)


def is_well_used(place: Place) -> bool:
    node, seen = place.node, place.seen
    if seen.samples < _MIN_SAMPLES or seen.measured_s < _KNOWN_PART * place.ran_s:
        return False
    part = weight(node, place.gpu)
    return (
        quiet.quiet_s(seen) < _CLEAR_QUIET_PART * seen.measured_s
        and quiet.use_at_work_pct(seen) is not None
        and quiet.unused_s(place.gpu, seen, part) <= (1 - _CLEAR_USED_PART) * part * seen.measured_s
    )


def _of_gpu(place: Place) -> list[Evidence]:
    if _is_shallow(place):
        text = "looks busy, but its SMs were nearly empty"
        return [*quiet_time.findings(place), wasted("shallow", text, place.seen.shallow)]
    if cpu_bound := _cpu_bound(place):
        # Its short pauses are that same wait.
        long_s = min(place.split.pauses_s, place.seen.long_quiet.seconds)
        return [*quiet_time.findings(place, pauses_s=long_s), cpu_bound]
    found = quiet_time.findings(place)
    small = (None if found else _oversized(place)) or _low_use(place)
    return [*found, small] if small else found


def _is_shallow(place: Place) -> bool:
    node, seen = place.node, place.seen
    if seen.shallow.seconds <= max(seen.worked_s / 2, (_MIN_SAMPLES - 1) * node.interval_s):
        return False
    if not node.mps_pct:
        return True
    # gres/mps keeps a job to its percentage of the SMs, and GPM counts them all.
    of_its_own = (place.mean("sm_active_pct") or 0) * 100 / node.mps_pct
    return of_its_own < (place.mean("util_pct") or 0) / 10


def _cpu_bound(place: Place) -> Evidence | None:
    seen, cpus = place.seen, place.cpus or 0
    # The first seconds of the tail looked like a wait for input.
    least_s = max(_CPU_BOUND_S, seen.measured_s / 2) + min(place.split.tail_s, FED_PAUSE_S)
    underfed, cpus_busy = _underfed(place)
    if underfed.seconds >= least_s and (cause := _want_of_cpus(place, cpus_busy or 0)):
        return wasted("cpu-bound", f"under half busy, while {cause[0]}", underfed, cause[1])
    if seen.cpu_bound.seconds < least_s:
        return None
    text = "under half busy, while a process of the job kept a CPU core full"
    found = wasted("cpu-bound", text, seen.cpu_bound)
    if (known := seen.underfed_cpus_busy.mean) is not None and cpus - known >= 1:
        found.advice = (
            f"it kept only about {max(1, round(known))} of its {count(cpus, 'CPU')} busy, so more "
            "would not help: start more data-loader workers, or take work off that process"
        )
    return found


def _want_of_cpus(place: Place, cpus_busy: float) -> tuple[str, str] | None:
    """What the job's processes lacked, and the advice."""
    cpus, runnable = place.cpus, place.seen.underfed_runnable.mean or 0
    more = "ask for more CPUs, with --cpus-per-task, and run a data-loader worker on each"
    if place.fills_its_cpus(cpus_busy):
        return f"the job kept {'its one CPU' if cpus == 1 else f'all its {cpus} CPUs'} full", more
    # They can get less than the job was given: through their binding, or on an oversubscribed node.
    if not cpus or runnable < max(cpus_busy + 1, 2 * cpus_busy):
        return None
    unbind = (
        "they got only some of its CPUs: check the binding (taskset, --cpu-bind, OMP_PROC_BIND), "
        "and whether other jobs share its cores"
    )
    is_short = runnable > cpus and cpus - cpus_busy < 1
    return "the job's processes queued for a CPU", more if is_short else unbind


def _underfed(place: Place) -> tuple[Spent, float | None]:
    """The time under half busy, and how many CPUs the job kept busy in it."""
    seen, totals = place.seen, place.node.totals
    if seen.underfed_cpus_busy.weight or not (totals and seen.last_s and place.is_own):
        return seen.underfed, seen.underfed_cpus_busy.mean
    # A record before 0.4 has only the whole job's means, and the CPU time of its processes.
    is_low = (quiet.use_at_work_pct(seen) or UNDERFED_PCT) < UNDERFED_PCT
    cpu_s = sum(group.cpu_s for group in digest_of(totals).groups)
    return Spent(place.fed_s if is_low else 0), cpu_s / seen.last_s


def _oversized(place: Place) -> Evidence | None:
    seen, total_mib = place.seen, place.gpu.memory_total_mib
    memory_mib = seen.stats.get("memory_used_mib", Stat()).peak
    util_pct, sm_pct = place.mean("util_pct"), place.mean("sm_active_pct")
    activity = util_pct if sm_pct is None else sm_pct
    if not place.is_own or not total_mib or place.fed_s < _SMALL_S:
        return None
    if memory_mib is None or activity is None:
        return None
    when_fed = seen.measured_s / place.fed_s
    video_pct = (place.use_pct or 0) - (util_pct or 0) * when_fed
    if max(100 * memory_mib / total_mib, activity * when_fed, video_pct) >= _SMALL_PCT:
        return None
    text = "used under a quarter of both its memory and its compute"
    advice = _SMALLER_AMD if place.gpu.vendor == "amd" else None
    return wasted("oversized", text, Spent(seen.measured_s, seen.integrated_j), advice)


def _low_use(place: Place) -> Evidence | None:
    """A shard or a slice is the cure for low use, so a job that has one is left alone."""
    use_pct, work_s = quiet.use_at_work_pct(place.seen), place.split.work_s
    if not place.is_own or use_pct is None or work_s < _SMALL_S:
        return None
    if use_pct >= (_SMALL_PCT if work_s >= START_UP_S else _TINY_PCT):
        return None
    found = wasted("low-use", "did little work", Spent(work_s))
    found.percent = use_pct, "busy"
    return found
