"""The part of a ledger's line that says how well a job used a node, and under which settings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpuhooks.records import efficiency, energy, quiet, receipts
from gpuhooks.records.gpu_totals import GpuTotals, Stat
from gpuhooks.records.summary import JOB, GpuRecord, InForce, Summary

NO_PROFILE, UNLOCKED = "(none)", "unlocked"  # no profile's name has a bracket
JOINT = " + "  # between the labels of GPUs that differ


def figures(summary: Summary) -> dict[str, float | None]:
    """Pass the summary as it is billed."""
    totals = summary.totals.gpus if summary.totals else {}
    gpus = [
        (gpu, totals.get(gpu.uuid) or GpuTotals(), energy.weight(summary, gpu))
        for gpu in summary.gpus
        if not gpu.withheld
    ]
    is_measured = any(seen.measured_s for _, seen, _ in gpus)
    host = efficiency.host_use(summary)
    has_cpu, has_memory = host.cpu_pct is not None, host.memory_pct is not None
    return {
        "unused_s": sum(quiet.unused_s(*each) for each in gpus) if is_measured else None,
        "util_pct": _mean(
            (quiet.mean_use_pct(gpu, seen), part * seen.measured_s) for gpu, seen, part in gpus
        ),
        "gpu_memory_pct": _mean((_memory_pct(gpu, seen), part) for gpu, seen, part in gpus),
        "cpu_s": host.cpu_s if has_cpu else None,
        "given_cpu_s": host.given_cpu_s if has_cpu else None,
        "peak_mib": host.memory_peak_mib if has_memory else None,
        "given_mib": host.memory_limit_mib if has_memory else None,
    }


def _memory_pct(gpu: GpuRecord, seen: GpuTotals) -> float | None:
    peak = seen.stats.get("memory_used_mib", Stat()).peak
    capacity = seen.memory_total_mib or gpu.memory_total_mib
    return 100 * peak / capacity if peak is not None and capacity else None


def _mean(weighted: Iterable[tuple[float | None, float]]) -> float | None:
    found = Stat()
    for value, weight in weighted:
        if value is not None:
            found.add(value, weight)
    return found.mean and round(found.mean, 1)


def labels(summary: Summary) -> dict[str, str | None]:
    """The settings are those that were in force, and not those that the job asked for."""
    gpus = [gpu for gpu in summary.gpus if not (gpu.withheld or gpu.unidentified)]
    in_force = [(gpu, _longest(gpu.timeline, summary.duration_s or 0)) for gpu in gpus]
    return {
        "model": _joined([gpu.name for gpu in gpus]),
        "profile": _joined([name for each in in_force for name in _profiles(*each)]),
        "clock": _joined([_clock(*each) for each in in_force]),
    }


def _longest(timeline: Sequence[InForce], duration_s: float) -> InForce | None:
    ends = [*(entry.at_s for entry in timeline[1:]), duration_s]
    spans = zip(timeline, ends)
    return max(spans, key=lambda span: span[1] - span[0].at_s)[0] if timeline else None


def _profiles(gpu: GpuRecord, in_force: InForce | None) -> Sequence[str | None]:
    if gpu.profiles is None:
        return [None]
    sources = in_force.sources if in_force else {}
    if receipts.is_governed(gpu):  # whichever clock the governor had chosen
        sources = {**sources, "clock": JOB}
    names = (gpu.profiles.get(f"{source} {setting}") for setting, source in sources.items())
    return list(filter(None, names)) or [NO_PROFILE]


def _clock(gpu: GpuRecord, in_force: InForce | None) -> str:
    if receipts.is_governed(gpu):
        return receipts.AUTO
    if in_force:
        ends = in_force.clock_min_mhz, in_force.clock_mhz
    else:  # version 0.1 kept no timeline
        applied = gpu.settings["clock"].applied if "clock" in gpu.settings else None
        ends = (applied.min_mhz, applied.max_mhz) if applied else (None, None)
    return "-".join(str(mhz) for mhz in dict.fromkeys(ends) if mhz is not None) or UNLOCKED


def _joined(names: Sequence[str | None]) -> str | None:
    return None if None in names else JOINT.join(sorted(set(filter(None, names)))) or None
