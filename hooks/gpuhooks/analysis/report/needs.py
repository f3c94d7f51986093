"""What a rerun of a job would need, with head-room, or why its record can't tell.

A wrong figure here kills someone's job, so every doubt is a reason to give none.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from gpuhooks.analysis.report.evidence import mib
from gpuhooks.analysis.report.formatting import known, outcome
from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.analysis.report.model import JobReport
from gpuhooks.records.efficiency import host_use
from gpuhooks.records.gpu_totals import HOLDING_MIB, gap_limit_s
from gpuhooks.records.process_digest import digest_of
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import Summary
from gpuhooks.records.totals import HostTotals

HEAD_ROOM = 1.5
_SHORTEST_S, _SHORTEST_FOR_MEMORY_S, _FEWEST_READINGS = 30, 10, 10
_OVER_KERNELS_PEAK, _OVER_SAMPLED_PEAK = 1.1, 1.25  # where the two peaks are close
_BESIDE_MIB = 128  # The limit also covers the kernel's own memory.
_UNSEEN_MIB = 4096  # about what a process can fill and free between two readings
_RISE, _RISE_MIB = 1.05, 32
_SLOWDOWN_PART = 0.02  # of the job's time, that its bursts may lose on fewer CPUs
_MOST_CPUS = 4096  # on a node
_LEAST_SPARE_S = 600


class Doubt(Exception):
    """Its text says why there is no figure."""


@dataclass(frozen=True)
class MemoryNeed:
    mib: float
    has_cache: bool  # which it may miss, and which can hide a short peak


def check_the_run(report: JobReport) -> None:
    """Only a run that did all its work, and was seen to, shows what that work needs."""
    if report.running:
        raise Doubt("the job is still running")
    if report.ended_by == "OUT_OF_MEMORY" or any(host.oom_kills for host in report.hosts):
        raise Doubt("it ran out of memory. Ask for more: no record can show how much it lacked")
    if report.ended_by == "TIMEOUT":
        raise Doubt("it ran out of time. Ask for more: no record can show how much it lacked")
    if report.refusals or report.ended_by or report.exit_signal or report.exit_code:
        raise Doubt(f"it did not finish its work ({outcome(report)})")
    if report.state != "COMPLETED" or report.elapsed_s is None:
        raise Doubt("Slurm has not said how it ended")
    if report.steps_failed:
        raise Doubt("a step failed, so it may not have done all its work")
    if not report.complete:
        raise Doubt("the records lack a node, or the job's end")
    if any(window.joined_late or window.left_early for window in report.node_windows):
        raise Doubt("its nodes were not all there from start to end")
    if report.attempt:
        raise Doubt("it was requeued, so this attempt may have done only a part of the work")
    if any(finding.kind == "fault" for finding in report.findings):
        raise Doubt("a GPU had a fault, so this was no usual run")
    if report.elapsed_s < _SHORTEST_FOR_MEMORY_S:
        raise Doubt("it was too short to tell")


def _check_the_length(facts: SlurmFacts) -> None:
    if (facts.elapsed_s or 0) < _SHORTEST_S:
        raise Doubt("it was too short to tell")


def _host(node: Summary, facts: SlurmFacts) -> HostTotals:
    if not node.totals or not node.totals.host:
        raise Doubt("its use was not measured")
    if host_use(node, facts).unmeasured_s or node.totals.sampler_restarts:
        raise Doubt("the samples have a gap")
    return node.totals.host


def memory(node: Summary, facts: SlurmFacts) -> MemoryNeed:
    host = _host(node, facts)
    if (peak_mib := host.memory_peak_mib) is None:
        raise Doubt("its use was not measured")
    if host.memory_source != "cgroup":
        raise Doubt("with no cgroup, the peak may lack files in /dev/shm")
    if host.memory_readings < _FEWEST_READINGS:
        raise Doubt("there were too few readings")
    if _rises_at_the_end(host):
        raise Doubt("its use was still rising at the end")
    upper_mib = host.memory_upper_mib
    if upper_mib is not None and upper_mib <= _OVER_SAMPLED_PEAK * peak_mib + _BESIDE_MIB:
        need_mib = max(_OVER_SAMPLED_PEAK * peak_mib, _OVER_KERNELS_PEAK * upper_mib)
        return MemoryNeed(need_mib + _BESIDE_MIB, has_cache=False)
    # What the kernel's peak has over the highest reading came and went between two readings.
    with_cache_mib = host.memory_with_cache_peak_mib or peak_mib
    peak_mib += max(0, (upper_mib or 0) - with_cache_mib)
    has_cache = with_cache_mib > _OVER_SAMPLED_PEAK * peak_mib + _BESIDE_MIB
    # A spike does not move the kernel's peak while it stays below the cache's highest point.
    unseen_mib = min(_OVER_KERNELS_PEAK * (upper_mib or math.inf), peak_mib + _UNSEEN_MIB)
    return MemoryNeed(max(HEAD_ROOM * peak_mib, unseen_mib) + _BESIDE_MIB, has_cache)


def _rises_at_the_end(host: HostTotals) -> bool:
    """The very last readings may be of a job that is letting its memory go."""
    series = host.series.get("memory_mib")
    means = known(series.means()) if series else []
    earlier, last = means[: len(means) * 3 // 4], means[-max(2, len(means) // 8) :]
    return not earlier or max(last) > _RISE * max(earlier) + _RISE_MIB


def close_to_its_memory(node: Summary, facts: SlurmFacts) -> None:
    use = host_use(node, facts)
    if use.memory_peak_mib and (use.memory_pct or 0) >= 90:
        raise Doubt(f"it reached {mib(use.memory_peak_mib)}, so it would be safer with more")


def cpus(node: Summary, facts: SlurmFacts, tasks: int) -> int:
    """Enough for its bursts too, which a mean would hide."""
    _check_the_length(facts)
    host = _host(node, facts)
    if not host.busy_s:
        raise Doubt("its use was not measured")

    def lost_s(count: int) -> float:
        return sum(s * (busy / count - 1) for busy, s in host.busy_s.items() if busy > count)

    allowed_s = _SLOWDOWN_PART * (facts.elapsed_s or 0)
    most = min(host.cpus or 1, _MOST_CPUS)
    enough = next((count for count in range(1, most) if lost_s(count) <= allowed_s), most)
    # Slurm may bind each task to its own CPUs, so all must have as many as the busiest needs.
    lasting = (pace for pace in digest_of(node.totals).busiest if pace.seconds >= allowed_s)
    busiest = max((pace.cpus for pace in lasting), default=0)
    return math.ceil(HEAD_ROOM * max(enough, busiest * tasks))


def gpus(node: Summary, facts: SlurmFacts) -> int:
    """Those that it never touched can go, if the rest keep their numbers."""
    usable = [gpu for gpu in node.gpus if not gpu.withheld]
    seen = [totals_of(node, gpu) for gpu in usable]
    peaks = [
        its.stats["memory_used_mib"].peak if "memory_used_mib" in its.stats else None
        for its in seen
    ]
    touched = [
        at
        for at, (its, peak_mib) in enumerate(zip(seen, peaks))
        if its.worked_s or not its.measured_s or peak_mib is None or peak_mib >= HOLDING_MIB
    ]
    if len(touched) == len(usable):
        return len(node.gpus)
    _check_the_length(facts)
    if not any(its.worked_s for its in seen):
        raise Doubt("none did any work: see whether the job needs one at all")
    unseen_s = max((node.duration_s or 0) - node.prolog_s - its.measured_s for its in seen)
    if unseen_s > 2 * gap_limit_s(node.interval_s) + (facts.suspended_s or 0):
        raise Doubt("the samples have a gap")
    if len(usable) < len(node.gpus) or node.shards or any(gpu.mig_uuids for gpu in usable):
        raise Doubt("they were not all whole GPUs of its own")
    # A task numbers them in Slurm's order or in the driver's, by how the site confines it.
    by_driver = sorted(range(len(usable)), key=lambda at: usable[at].nvml_index)
    if touched[-1] >= len(touched) and touched != sorted(by_driver[: len(touched)]):
        raise Doubt("it left some unused, but picks the others by number")
    return len(touched)


def time_s(report: JobReport, facts: SlurmFacts) -> float:
    _check_the_length(facts)
    if report.het_job_id:
        raise Doubt("the other components may need longer")
    # A script can end with exit 0 after its program has failed at once.
    if not (report.time_split and report.time_split.work_s):
        raise Doubt("its GPUs were not seen to work, so this may have been no usual run")
    elapsed_s = facts.elapsed_s or 0
    return max(HEAD_ROOM * elapsed_s, elapsed_s + _LEAST_SPARE_S)
