"""A job's joules on one GPU, from the counter or else from its power samples."""

from __future__ import annotations

from gpuhooks.records import counter
from gpuhooks.records.gpu_totals import GpuTotals, Share, gap_limit_s
from gpuhooks.records.summary import ACTIVITY, COMPLETE, RUNNING, Energy, GpuRecord, Summary
from gpuhooks.records.totals import Totals
from gpuhooks.system.data import replace

_FILLED_S = 30.0  # at most, before the first sample and after the last, with their mean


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
    if (counted := _counted(gpu, seen, summary)) is not None:
        counted *= _meter_part(summary, gpu)
    is_counted = counted is not None and not counter_problem(summary, gpu, seen)
    from_s, until_s = span(summary, gpu, seen, is_counted)
    # The mean power stands in for the gaps, and for the ends beyond the first and last row.
    mean_w = seen.mean_power_w
    integrated = None if mean_w is None else round(mean_w * (until_s - from_s), 3)
    if (joules := counted if is_counted else integrated) is None:
        return None
    is_exact = is_counted and (summary.state != COMPLETE or _is_read_at_end(summary, gpu, seen))
    method = "counter" if is_exact else "integrated"
    energy = Energy(round(joules, 3), method, "device", integrated, counted if is_counted else None)
    # A counter that answered within the Prolog has missed none of the job's work.
    owed_s = (summary.duration_s or 0) - (from_s if from_s <= summary.prolog_s else 0)
    energy.missing_s = round(max(0, owed_s - (until_s - from_s)), 3)
    if is_counted:
        energy.covers = counter.covers(gpu, seen, joules, until_s - from_s)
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
    elif gpu.power_group:  # With all of the meter, only the split between its GPUs is an estimate.
        energy.scope = "device" if summary.has_whole_meter(gpu) else "share"
        energy.split = ACTIVITY if seen.meter_part.weight else "grant"
    return energy


def _meter_part(summary: Summary, gpu: GpuRecord) -> float:
    """How many even parts of a shared meter are this GPU's. A whole group's come to the meter."""
    if not (gpu.power_group and summary.totals):
        return 1
    totals = summary.totals.gpus
    parts = {uuid: totals[uuid].meter_part.mean for uuid in gpu.power_group if uuid in totals}
    if not summary.has_whole_meter(gpu):
        return parts.get(gpu.uuid) or 1
    known = [part for part in parts.values() if part]
    if len(known) < len(gpu.power_group):
        return 1
    return (parts[gpu.uuid] or 0) * len(known) / sum(known)


def _is_read_at_end(summary: Summary, gpu: GpuRecord, seen: GpuTotals) -> bool:
    """The sampler reads the counter for an Epilog that the driver keeps waiting."""
    if gpu.energy_end_mj is not None and not gpu.late_end_s:
        return True
    return seen.counter_mj is not None and seen.counter_s >= (summary.duration_s or 0)


def _split(share: Share) -> str:
    """A few per cent by the other method, as in the moment before a first reading, don't count."""
    by_grant = share.by_grant_j / ((share.by_use_j + share.by_grant_j) or 1)
    return "use" if by_grant < 0.05 else "grant" if by_grant > 0.95 else "mixed"


def span(
    summary: Summary, gpu: GpuRecord, seen: GpuTotals, is_counted: bool
) -> tuple[float, float]:
    """From when to when the GPU's energy is known. Nothing is, after it fell off the bus."""
    from_s, until_s = counter.start(gpu, seen)[1], summary.duration_s or 0
    filled_s = max(_FILLED_S, gap_limit_s(summary.interval_s))
    if not is_counted and (seen.first_s or 0) > from_s + filled_s:
        from_s = seen.first_s or 0
    if not (is_counted and _has_end(gpu, seen)):
        until_s = seen.last_s if seen.failing or until_s > seen.last_s + filled_s else until_s
    return min(from_s, until_s), until_s


def counter_problem(summary: Summary, gpu: GpuRecord, seen: GpuTotals) -> str | None:
    """Why the counter is not believed, if it is not."""
    if gpu.energy_end_mj is not None and _has_end(gpu, seen):
        counter_mj, at_s = gpu.energy_end_mj, (summary.duration_s or 0) + gpu.late_end_s
    elif seen.counter_mj is not None:
        counter_mj, at_s = seen.counter_mj, seen.counter_s or seen.last_s
    else:
        return None
    return counter.problem(gpu, seen, summary.interval_s, counter_mj, at_s)


def _has_end(gpu: GpuRecord, seen: GpuTotals) -> bool:
    """A late reading has the next job's energy too, so the sampler's last one is better."""
    return gpu.energy_end_mj is not None and not (gpu.late_end_s and seen.counter_mj is not None)


def _counted(gpu: GpuRecord, seen: GpuTotals, summary: Summary) -> float | None:
    start_mj, _ = counter.start(gpu, seen)
    if start_mj is None or seen.counter_resets:
        return None
    from_s, until_s = span(summary, gpu, seen, is_counted=True)
    if gpu.energy_end_mj is not None and _has_end(gpu, seen):
        late_part = gpu.late_end_s and gpu.late_end_s / (until_s - from_s + gpu.late_end_s)
        joules = (gpu.energy_end_mj - start_mj) / 1000 * (1 - late_part)
    elif seen.counter_mj is not None:
        since_j = seen.integrated_j - seen.integrated_j_at_counter  # a minute's worth at most
        since_j += (seen.last_power_w or 0) * max(0, until_s - seen.last_s)
        since_j += counter.beside_the_board_w(gpu, seen) * max(0, until_s - seen.counter_s)
        joules = (seen.counter_mj - start_mj) / 1000 + since_j / (seen.meter_part.mean or 1)
    else:
        return None
    return joules if joules >= 0 else None


def _granted_fraction(gpu: GpuRecord) -> float | None:
    """For a job that no sampler saw. None if it had the whole GPU."""
    if gpu.mig_share is not None:
        return gpu.mig_share
    return 1 / gpu.jobs_at_start if gpu.jobs_at_start > 1 else None
