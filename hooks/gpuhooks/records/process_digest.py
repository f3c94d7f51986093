"""Sums up a node's processes, so that a wide job's report need not read each of them."""

from __future__ import annotations

from collections.abc import Iterable

from gpuhooks.records.totals import Pace, ProcessDigest, ProcessSums, ProcessTotals, Totals


def digest_of(totals: Totals | None) -> ProcessDigest:
    if totals and totals.process_digest:
        return totals.process_digest
    processes = totals.processes.values() if totals else ()
    return ProcessDigest(_groups(processes), _busiest(processes))


def util_mean_pct(process: ProcessTotals) -> float | None:
    mean = process.gpu_util.mean
    return None if mean is None or (process.gpu_util_missed and not mean) else round(mean, 1)


def rank(memory_mib: int | None, gpus: list[str], cpu_s: float) -> tuple[float, bool, float]:
    """A sort key. Those that held the most GPU memory come first."""
    return -(memory_mib or 0), not gpus, -cpu_s


def _groups(processes: Iterable[ProcessTotals]) -> list[ProcessSums]:
    """A trainer and the loaders that it forks have one name, so those on a GPU are kept apart."""
    groups: dict[tuple[str, bool], list[ProcessTotals]] = {}
    for its in sorted(processes, key=lambda p: rank(p.gpu_memory_peak_mib, p.gpus, p.cpu_s)):
        groups.setdefault((its.name, bool(its.gpus)), []).append(its)
    return list(map(_sums, groups.values()))


def _sums(group: list[ProcessTotals]) -> ProcessSums:
    held = [its.gpu_memory_peak_mib for its in group if its.gpu_memory_peak_mib is not None]
    utils = [pct for pct in map(util_mean_pct, group) if pct is not None]
    return ProcessSums(
        name=group[0].name,
        count=len(group),
        cpu_s=sum(its.cpu_s for its in group),
        rss_peak_mib=max(its.rss_peak_mib for its in group),
        first_cpu_s=group[0].cpu_s,
        gpus=sorted({uuid for its in group for uuid in its.gpus}),
        gpu_memory_peak_mib=max(held, default=None),
        util_sum_pct=sum(utils),
        util_count=len(utils),
    )


def _busiest(processes: Iterable[ProcessTotals]) -> list[Pace]:
    lives = ((its.last_s - its.first_s, its.cpu_s) for its in processes)
    found: list[Pace] = []
    for seconds, cpu_s in sorted(lives, reverse=True):
        if seconds >= 1 and (not found or cpu_s / seconds > found[-1].cpus):
            found.append(Pace(seconds, cpu_s / seconds))
    return found
