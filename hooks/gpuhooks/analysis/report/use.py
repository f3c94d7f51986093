"""What a job used against what it was given, and where its time went."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterable, Sequence

from gpuhooks.analysis.report.formatting import known, percent, rounded, weighted_mean
from gpuhooks.analysis.report.gpus import means_of, steps_of, totals_of
from gpuhooks.analysis.report.model import GpuReport
from gpuhooks.analysis.report.nodes import ended_at
from gpuhooks.analysis.report.run import Run
from gpuhooks.analysis.report.use_model import Efficiency, HostReport, TimeSplit
from gpuhooks.records import quiet, store, suspension
from gpuhooks.records.efficiency import HostUse, host_use
from gpuhooks.records.energy import weight
from gpuhooks.records.host_energy import host_energy
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import RUNNING, Summary


def host_report(node: Summary, facts: SlurmFacts | None) -> HostReport:
    use, host = host_use(node, facts), node.totals.host if node.totals else None
    series = host.series if host else {}
    drawn = host_energy(node, facts)
    return HostReport(
        node=node.node,
        cpus=use.cpus,
        cpu_s=rounded(use.cpu_s),
        cpu_pct=rounded(use.cpu_pct),
        cpu_source=use.cpu_source,
        memory_limit_mib=use.memory_limit_mib,
        memory_peak_mib=use.memory_peak_mib,
        memory_upper_mib=use.memory_upper_mib,
        memory_pct=rounded(use.memory_pct),
        memory_source=use.memory_source,
        oom_kills=use.oom_kills if use.memory_source == "cgroup" else None,
        series=means_of(series),
        series_step_s=steps_of(series),
        energy_j=drawn.joules if drawn else None,
        energy_source=drawn.source if drawn else None,
        energy_covers=drawn.covers if drawn else None,
        energy_share=round(drawn.share, 6) if drawn and drawn.share else None,
        energy_missing_s=round(drawn.missing_s, 3) if drawn and not drawn.problem else None,
        energy_problem=drawn.problem if drawn else None,
    )


def efficiency(
    nodes: Sequence[Summary], gpus: Sequence[GpuReport], facts: SlurmFacts | None, duration_s: float
) -> Efficiency:
    uses = [host_use(node, facts) for node in nodes]
    # A sum of what some nodes used is set only against what those nodes were given.
    timed = [use for use in uses if use.cpu_s is not None] or uses
    weighed = [use for use in uses if use.memory_peak_mib is not None] or uses
    limit_mib = _sum(use.memory_limit_mib for use in weighed)
    peak_mib = _sum(use.memory_peak_mib for use in weighed)
    cpus, cpu_s = _sum(use.cpus for use in timed), _sum(use.cpu_s for use in timed)
    told = facts or SlurmFacts()
    if cpu_s is None:
        cpus = cpus or told.cpus
    if peak_mib is None:
        limit_mib = limit_mib or told.memory_mib
    usable = [gpu for gpu in gpus if not gpu.withheld]
    places = [(n, gpu) for n in nodes for gpu in n.gpus if not gpu.withheld]
    elapsed_s = _elapsed_s(nodes, told, duration_s)
    return Efficiency(
        cpus=None if cpus is None else round(cpus),
        cpu_s=rounded(cpu_s),
        cpu_pct=percent(cpu_s, _given_cpu_s(timed)),
        memory_limit_mib=None if limit_mib is None else round(limit_mib),
        memory_peak_mib=None if peak_mib is None else round(peak_mib),
        gpu_util_pct=rounded(weighted_mean((gpu.use_pct, gpu.share) for gpu in usable)),
        gpu_memory_pct=rounded(weighted_mean((gpu.memory_pct, gpu.share) for gpu in usable)),
        quiet_pct=rounded(quiet.quiet_pct((weight(n, g), totals_of(n, g)) for n, g in places)),
        time_limit_s=told.time_limit_s,
        memory_pct=percent(peak_mib, limit_mib),
        elapsed_s=rounded(elapsed_s),
        time_pct=percent(elapsed_s, told.time_limit_s),
    )


def _given_cpu_s(uses: Sequence[HostUse]) -> float | None:
    return _sum(use.given_cpu_s for use in uses)


def _sum(values: Iterable[float | None]) -> float | None:
    """It is unknown if any of them is."""
    every = list(values)
    return None if None in every else sum(known(every))


def _elapsed_s(nodes: Sequence[Summary], facts: SlurmFacts, duration_s: float) -> float:
    if facts.state and facts.elapsed_s is not None:
        return facts.elapsed_s
    return max(0, duration_s - max(suspension.suspended_s(node, facts) or 0 for node in nodes))


def time_split(gpus: Sequence[GpuReport]) -> TimeSplit | None:
    splits = [dataclasses.astuple(g.time_split) for g in gpus if g.time_split and not g.withheld]
    return TimeSplit(*(round(sum(s) / len(s), 1) for s in zip(*splits))) if splits else None


def age_s(run: Run) -> float | None:
    """A node's clock may be ahead of ours, so the date of its totals has a say too."""
    running = [node for node in run.nodes if node.state == RUNNING]
    ends = [ended_at(node) for node in running]
    for folder in filter(None, (run.folders.get(node.node) for node in running)):
        with contextlib.suppress(OSError):  # It has no totals yet.
            ends.append(os.stat(f"{folder}/{store.TOTALS}").st_mtime)
    return round(max(0, time.time() - min(ends)), 1) if ends else None
