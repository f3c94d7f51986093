"""Findings about how a job used its GPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuhooks.analysis.report.evidence import Evidence, tenths
from gpuhooks.analysis.report.model import Facts
from gpuhooks.records import quiet
from gpuhooks.records.energy import weight
from gpuhooks.records.gpu_totals import HOLDING_MIB, GpuTotals, Spent, Stat
from gpuhooks.records.summary import RUNNING, GpuRecord, Summary

_MIN_SAMPLES = 3
_STILL_STARTING_S = 60
_NOTABLE_PART, _NOTABLE_S = 0.1, 1800  # of the job's time, or at one stretch
_NEXT_TO_ALL = 0.98
_CPU_BOUND_S, _OVERSIZED_S, _STRAGGLER_S = 10, 30, 10
_SMALL_PART = 0.25
_SLOWER_PART, _UTIL_APART_PCT, _WORK_APART_PCT = 0.1, 30, 20
_KIND_OF_WORK = ("tensor_active_pct", "mem_util_pct")  # the first needs GPM
_KNOWN_PART, _CLEAR_PART = 0.5, 0.25
_NONE = Stat()

Place = tuple[Summary, GpuRecord, GpuTotals]


def of_gpu(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> list[Evidence]:
    if seen.samples < _MIN_SAMPLES:
        return []
    found = [*_quiet(node, seen)]
    if _is_shallow(node, seen):
        found.append(_spent("shallow", "looks busy, but its SMs were nearly empty", seen.shallow))
    elif seen.cpu_bound.seconds >= max(_CPU_BOUND_S, seen.measured_s / 2):
        text = "under half busy, while a process of the job kept a CPU core full"
        found.append(_spent("cpu-bound", text, seen.cpu_bound))
    return found or list(_oversized(node, gpu, seen))


def is_well_used(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> bool:
    if seen.samples < _MIN_SAMPLES or seen.measured_s < _KNOWN_PART * seen.last_s:
        return False
    unused_s = quiet.unused_s(gpu, seen, part := weight(node, gpu))
    is_fed = unused_s < part * seen.measured_s / 2
    return is_fed and quiet.quiet_s(seen) < _CLEAR_PART * seen.measured_s


def _is_shallow(node: Summary, seen: GpuTotals) -> bool:
    if seen.shallow.seconds <= max(seen.worked_s / 2, (_MIN_SAMPLES - 1) * node.interval_s):
        return False
    if not node.mps_pct:
        return True
    # gres/mps keeps a job to its percentage of the SMs, and GPM counts them all.
    of_its_own = (_mean(seen, "sm_active_pct") or 0) * 100 / node.mps_pct
    return of_its_own < (_mean(seen, "util_pct") or 0) / 10


def _spent(kind: str, text: str, spent: Spent, facts: Facts | None = None) -> Evidence:
    return Evidence(kind, text, spent.seconds, spent.joules or None, wasted=True, facts=facts)


def _quiet(node: Summary, seen: GpuTotals) -> Iterator[Evidence]:
    hardly_worked = seen.wasted_s >= _NEXT_TO_ALL * seen.measured_s > 0
    if node.state == RUNNING and seen.measured_s < _STILL_STARTING_S and not seen.worked_s:
        return
    if not seen.worked_s:
        quiet = seen.long_quiet.plus(seen.quiet)
        texts = "allocated, but no work was seen", "memory was held, but no work was done"
    else:
        went_quiet = seen.quiet_counts(node.state == RUNNING)
        quiet = seen.long_quiet.plus(seen.quiet) if went_quiet else seen.long_quiet
        longest_s = max(seen.longest_quiet_s, seen.quiet.seconds)
        texts = "unused for part of the job", "memory was held with no work for part of the job"
        if quiet.seconds < _NOTABLE_PART * seen.measured_s and longest_s < _NOTABLE_S:
            if hardly_worked and seen.measured_s >= _STILL_STARTING_S:
                yield _token_work(seen)
            return
        if went_quiet and not seen.long_quiet.seconds:
            texts = "went quiet, and did no more work", "went quiet, and went on holding memory"
    # A job that holds memory has had a moment without, at its start and its end.
    moment_s = max(_STILL_STARTING_S, quiet.seconds / 10) if quiet.holding.seconds else 0
    if quiet.idle.seconds > moment_s:
        yield _spent("idle", texts[0], quiet.idle)
    if quiet.holding.seconds:
        yield _spent("holding", texts[1], quiet.holding, {"memory_mib": quiet.memory_peak_mib})


def _token_work(seen: GpuTotals) -> Evidence:
    """A kernel now and then, as from a keep-alive loop, leaves no long stretch."""
    # Records of 0.1 and 0.2 have only the memory of the whole GPU.
    held = seen.held_mib if seen.held_mib.weight else seen.stats.get("memory_used_mib", _NONE)
    memory_mib = held.mean or 0
    joules = seen.integrated_j * seen.wasted_s / seen.measured_s if seen.share is None else 0
    spent = Spent(seen.wasted_s, joules)
    if memory_mib < HOLDING_MIB:
        return _spent("idle", "allocated, but next to no work was seen", spent)
    facts: Facts = {"memory_mib": round(memory_mib)}
    return _spent("holding", "memory was held, but next to no work was done", spent, facts)


def _is_own(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> bool:
    """A job that asked for a part of a GPU may happen to have no neighbour."""
    return not (gpu.mig_uuids or node.mps_pct or node.shards) and seen.share is None


def _oversized(node: Summary, gpu: GpuRecord, seen: GpuTotals) -> Iterator[Evidence]:
    memory_mib = seen.stats.get("memory_used_mib", _NONE).peak
    activity = seen.stats.get("sm_active_pct") or seen.stats.get("util_pct", _NONE)
    if not _is_own(node, gpu, seen) or not gpu.memory_total_mib or not seen.worked_s:
        return
    if memory_mib is None or activity.mean is None or seen.measured_s < _OVERSIZED_S:
        return
    # Its start-up is left out of the mean.
    fed_s = max(seen.worked_s, seen.measured_s - seen.start_up_s - seen.quiet.seconds)
    active_pct = activity.mean * seen.measured_s / fed_s
    is_small = max(memory_mib / gpu.memory_total_mib, active_pct / 100) < _SMALL_PART
    if is_small and fed_s >= _OVERSIZED_S:
        text = "used under a quarter of both its memory and its compute"
        yield _spent("oversized", text, Spent(seen.measured_s, seen.integrated_j))


def stragglers(places: Sequence[Place]) -> Iterator[tuple[Place, Evidence]]:
    """Among the job's working GPUs of one model, each is compared with their median."""
    models: dict[str, list[Place]] = {}
    for node, gpu, seen in places:
        if _is_own(node, gpu, seen) and seen.worked_s >= _STRAGGLER_S and _mean(seen, "util_pct"):
            models.setdefault(gpu.name, []).append((node, gpu, seen))
    for peers in models.values():
        usual = {
            column: _median([_mean(seen, column) for _, _, seen in peers])
            for column in ("loaded_sm_clock_mhz", "util_pct", *_KIND_OF_WORK)
        }
        clock, util = usual["loaded_sm_clock_mhz"], usual["util_pct"]
        for place in peers:
            seen = place[2]
            its_clock, its_util = _mean(seen, "loaded_sm_clock_mhz"), _mean(seen, "util_pct") or 0
            # Other work draws other power, and so runs at another clock.
            apart = (abs((_mean(seen, c) or 0) - (usual[c] or 0)) for c in _KIND_OF_WORK)
            alike = max(apart) < _WORK_APART_PCT
            if clock and its_clock and alike and its_clock < (1 - _SLOWER_PART) * clock:
                lower = tenths(1 - its_clock / clock)
                text = f"under load, its clock was {lower} below its peers' {clock:,.0f} MHz"
                advice = "the other ranks may wait for it: tell the admins, or --exclude its node"
            elif len(peers) > 2 and util and abs(its_util - util) >= _UTIL_APART_PCT:
                text = f"was {tenths(its_util / 100)} busy, where its peers were {util:.0f} % busy"
                advice = "look for work that is split unevenly, or a rank that waits for its input"
            else:
                continue
            energy_j = seen.integrated_j or None
            yield place, Evidence("straggler", text, seen.measured_s, energy_j, advice=advice)


def _mean(seen: GpuTotals, column: str) -> float | None:
    return seen.stats.get(column, _NONE).mean


def _median(values: Sequence[float | None]) -> float | None:
    """Of two, the higher."""
    known = sorted(value for value in values if value is not None)
    return known[len(known) // 2] if known else None
