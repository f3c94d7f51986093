"""A job's part of what one node drew outside its GPUs' own counters."""

from __future__ import annotations

from gpuhooks.records import suspension
from gpuhooks.records.counter import MODULE
from gpuhooks.records.efficiency import host_use
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import Summary
from gpuhooks.records.totals import COARSE_S, MeterTotals
from gpuhooks.system.data import dataclass

BELOW_THE_GPUS = "the meter showed less than the GPUs alone drew, so it can't have them in it"
_FILLED_S = 60.0  # at most, at either end of the job, with the nearest window's watts


@dataclass(frozen=True)
class HostEnergy:
    source: str
    covers: str
    joules: float | None = None
    share: float | None = None  # of the node's CPUs
    missing_s: float = 0.0  # of the job's time, which the joules leave out
    problem: str | None = None  # why they are unknown


def host_energy(summary: Summary, facts: SlurmFacts | None = None) -> HostEnergy | None:
    """None if the node has no meter. Pass Slurm's facts for a job's other nodes."""
    if not (meter := summary.totals and summary.totals.meter):
        return None
    duration_s, share = summary.duration_s or 0, share_of(summary, meter, facts)
    if (problem := _problem(summary, meter)) or share is None:
        problem = problem or "it is not known how many of the node's CPUs the job had"
        return HostEnergy(meter.source, meter.covers, share=share, problem=problem)
    joules, missing_s = meter.joules, 0.0
    # A window that closed after the job's end makes the second of these negative.
    ends = (meter.from_s, meter.first_w), (duration_s - meter.until_s, meter.last_w)
    for seconds, watts in ends:
        if seconds <= _FILLED_S:
            joules += seconds * max(0, watts)
        else:
            missing_s += seconds
    # Slurm gives a suspended job's CPUs to another.
    suspended_s = suspension.suspended_s(summary, facts or summary.slurm) or 0
    joules *= share * max(0, 1 - suspended_s / (duration_s or 1))
    return HostEnergy(meter.source, meter.covers, round(max(0, joules), 3), share, missing_s)


def share_of(summary: Summary, meter: MeterTotals, facts: SlurmFacts | None = None) -> float | None:
    cpus = host_use(summary, facts).cpus
    return min(1, cpus / meter.node_cpus) if cpus and meter.node_cpus else None


def _problem(summary: Summary, meter: MeterTotals) -> str | None:
    if meter.problem:
        return meter.problem
    if meter.has_cpus and any(gpu.energy and gpu.energy.covers == MODULE for gpu in summary.gpus):
        return "the meter has the CPUs in it, which the GPUs' energy has already"
    if meter.source == "rapl" and (summary.duration_s or 0) < COARSE_S:
        return f"RAPL is shown only over {COARSE_S:.0f} s or more"
    if meter.until_s <= meter.from_s:
        return meter.last_error or "the job has been too short for the meter"
    return BELOW_THE_GPUS if meter.joules <= 0 else None
