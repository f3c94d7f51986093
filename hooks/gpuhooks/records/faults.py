"""What went wrong with a GPU while a job had it, such that an admin should act."""

from __future__ import annotations

from gpuhooks.hardware import xids
from gpuhooks.records import energy
from gpuhooks.records.gpu_totals import LOST, NEEDS_RESET, NEW_ECC_ERRORS, UNRESTORED, GpuTotals
from gpuhooks.records.summary import GpuRecord, Summary


def of_gpu(summary: Summary, gpu: GpuRecord, seen: GpuTotals) -> list[str]:
    found = [str(cause) for cause in xids.causes(seen.xids) if cause.blame is xids.Blame.GPU]
    found += ["uncorrected ECC errors"] * bool(seen.ecc_errors) + of_driver(seen)
    found += untold_ailments(gpu, seen)
    if problem := energy.counter_problem(summary, gpu, seen):
        found.append(problem)
    return found


def of_driver(seen: GpuTotals) -> list[str]:
    """An error that passed within a minute is none, unless it was the loss of the GPU."""
    by_cause: dict[str, str] = {}  # Each call that meets one cause names itself before it.
    for error in filter(None, [*seen.errors, seen.last_error]):
        by_cause.setdefault(error.rpartition(": ")[2], error)
    return list(by_cause.values())


def untold_ailments(gpu: GpuRecord, seen: GpuTotals) -> list[str]:
    """What made the GPU sick, but for what the job's own totals and settings already show."""
    told = [f"Xid {c.xid}:" for c in xids.causes(seen.xids) if c.blame is xids.Blame.GPU]
    told += [NEW_ECC_ERRORS] * bool(seen.ecc_errors) + [LOST, NEEDS_RESET] * seen.lost
    told += [UNRESTORED for setting in gpu.settings.values() if setting.restore == "failed"]
    causes = dict.fromkeys([*seen.ailments, *gpu.ailments])
    return [cause for cause in causes if not f"{cause}:".startswith(tuple(told))]
