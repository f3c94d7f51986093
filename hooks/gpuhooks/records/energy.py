"""A job's joules on one GPU, from the counter or else from its power samples."""

from __future__ import annotations

from gpuhooks.records.summary import COMPLETE, RUNNING, Energy, GpuRecord, Summary
from gpuhooks.records.totals import GpuTotals, Share, Totals
from gpuhooks.system.data import replace


def add_totals(summary: Summary, totals: Totals | None) -> None:
    """Fill in the energy. A job that no Epilog timed is known to have lasted to its last row."""
    summary.totals = totals = totals or summary.totals
    if summary.duration_s is None and totals:
        summary.duration_s = totals.elapsed_s
    for gpu in summary.gpus:
        seen = (totals.gpus.get(gpu.uuid) if totals else None) or GpuTotals()
        gpu.energy = _energy(gpu, seen, summary)


def weight(summary: Summary, gpu: GpuRecord) -> float:
    """The part of the GPU that the job had: times its hours, that gives its GPU-hours.

    Until Slurm has told a job's shards, the jobs on a GPU count as equals.
    """
    if summary.slurm and gpu.uuid in summary.slurm.gpu_shares:
        return summary.slurm.gpu_shares[gpu.uuid]
    if gpu.mig_share is not None:
        return gpu.mig_share
    if summary.mps_pct:
        return min(1, summary.mps_pct / 100)
    seen = summary.totals.gpus.get(gpu.uuid) if summary.totals else None
    return (seen and seen.part.mean) or 1 / max(1, gpu.jobs_at_start)


def _energy(gpu: GpuRecord, seen: GpuTotals, summary: Summary) -> Energy | None:
    # Nothing is known of a GPU after it fell off the bus.
    integrated = _integrated(seen, seen.last_s if seen.failing else summary.duration_s or 0)
    counted = _counted(gpu, seen, summary.state == COMPLETE)
    stuck = counted == 0 and seen.integrated_s > 1 and bool(integrated)
    if counted is not None and not stuck:
        joules, method = counted, "counter"
    elif integrated is not None:
        joules, method = integrated, "integrated"
    else:
        return None
    checked = None if integrated is None else round(integrated, 3)
    energy = Energy(round(joules, 3), method, "device", checked, counted)
    if seen.share:
        share = replace(seen.share)
        if not (share.is_open and summary.state == RUNNING):  # else the next cut will tell
            share.catch_up(joules)
        energy.joules = round(max(0, share.alone_j + share.by_use_j + share.by_grant_j), 3)
        energy.idle_j = round(max(0, share.idle_j), 3)
        energy.unattributed_j = round(share.unattributed_j, 3)
        energy.scope, energy.split = "share", _split(share)
    elif (fraction := _granted_fraction(gpu)) is not None:
        energy.joules = round(joules * fraction, 3)
        energy.scope, energy.split = "share", "grant"
    return energy


def _split(share: Share) -> str:
    """A few per cent by the other method, as in the moment before a first reading, don't count."""
    by_grant = share.by_grant_j / ((share.by_use_j + share.by_grant_j) or 1)
    return "use" if by_grant < 0.05 else "grant" if by_grant > 0.95 else "mixed"


def counter_restarted(gpu: GpuRecord, seen: GpuTotals) -> bool:
    last = gpu.energy_start_mj if seen.counter_mj is None else seen.counter_mj
    if seen.counter_resets:
        return True
    return last is not None and gpu.energy_end_mj is not None and gpu.energy_end_mj < last


def _counted(gpu: GpuRecord, seen: GpuTotals, complete: bool) -> float | None:
    if gpu.energy_start_mj is None or counter_restarted(gpu, seen):
        return None
    if gpu.energy_end_mj is not None:
        return (gpu.energy_end_mj - gpu.energy_start_mj) / 1000
    if seen.counter_mj is None or complete:
        return None
    since_j = seen.integrated_j - seen.integrated_j_at_counter  # a minute's worth at most
    return (seen.counter_mj - gpu.energy_start_mj) / 1000 + since_j


def _integrated(seen: GpuTotals, span_s: float) -> float | None:
    """The mean power stands in for the gaps, and for the ends beyond the first and last row."""
    mean_w = seen.integrated_j / seen.integrated_s if seen.integrated_s else seen.last_power_w
    return None if mean_w is None else mean_w * span_s


def _granted_fraction(gpu: GpuRecord) -> float | None:
    """For a job that no sampler saw. None if it had the whole GPU."""
    if gpu.mig_share is not None:
        return gpu.mig_share
    return 1 / gpu.jobs_at_start if gpu.jobs_at_start > 1 else None
