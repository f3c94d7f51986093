"""A node's part of its job's summary, by the rules that its report follows."""

from __future__ import annotations

import os

from gpuhooks.records import quiet, suspension
from gpuhooks.records.admin_comment import GpuFigures, NodeFigures
from gpuhooks.records.efficiency import host_use
from gpuhooks.records.energy import weight
from gpuhooks.records.gpu_totals import GpuTotals, Stat
from gpuhooks.records.host_energy import host_energy
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import COMPLETE, GpuRecord, Summary
from gpuhooks.slurm.job_rows import JobRow
from gpuhooks.system.data import dataclass, replace


@dataclass
class Part:
    """All that the figures are made from, but for Slurm's word on the job."""

    FORMAT = 1

    format: int
    summary: Summary
    memory_installed_mib: int


def part_of(summary: Summary) -> Part:
    return Part(1, summary, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20)


def figures_of(part: Part, row: JobRow, known: SlurmFacts | None) -> NodeFigures:
    """`known` is what the controller has told this node. Most nodes have only the job's row."""
    facts = known if known and known.is_final else _facts(part.summary, row)
    summary, host = suspension.as_billed(part.summary, facts), host_use(part.summary, facts)
    drawn = host_energy(part.summary, facts)
    return NodeFigures(
        gpus=[_gpu(summary, gpu) for gpu in summary.gpus],
        duration_s=_rounded(summary.duration_s),
        complete=summary.state == COMPLETE,
        simulated=summary.simulated,
        cpus=host.cpus,
        cpu_s=_rounded(host.cpu_s, 2),
        given_cpu_s=_rounded(host.given_cpu_s, 2),
        memory_limit_mib=host.memory_limit_mib,
        memory_peak_mib=host.memory_peak_mib,
        memory_installed_mib=None if host.memory_limit_mib else part.memory_installed_mib,
        host_energy_j=drawn.joules if drawn else None,
        host_energy_source=drawn.source if drawn else None,
        host_energy_covers=drawn.covers if drawn else None,
        host_energy_missing_s=_rounded(drawn.missing_s or None) if drawn else None,
    )


def _facts(summary: Summary, row: JobRow) -> SlurmFacts:
    facts = replace(
        summary.slurm or SlurmFacts(),
        state=row.state,
        elapsed_s=row.elapsed_s,
        suspended_s=row.suspended_s,
        cpus=row.cpus,
        memory_mib=row.memory_mib,
    )
    # The row has only the whole job's memory, which nodes that are alike share equally.
    cpus, count = host_use(summary, facts).cpus or 0, row.node_count or 1
    if row.memory_mib and cpus * count == row.cpus and not facts.memory_per_node_mib:
        facts.memory_per_node_mib = row.memory_mib // count
    return facts


def _gpu(summary: Summary, gpu: GpuRecord) -> GpuFigures:
    seen = (summary.totals.gpus.get(gpu.uuid) if summary.totals else None) or GpuTotals()
    energy, util_pct = gpu.energy, seen.util_mean_pct
    sm_active_pct = quiet.mean_use_pct(gpu, seen) if util_pct is None else None
    return GpuFigures(
        minor=gpu.minor,
        index=None if gpu.unidentified else gpu.nvml_index,
        name=gpu.name,
        util_pct=_rounded(util_pct),
        sm_active_pct=_rounded(sm_active_pct),
        memory_peak_mib=seen.stats.get("memory_used_mib", Stat()).peak,
        memory_total_mib=seen.memory_total_mib or gpu.memory_total_mib,
        energy_j=energy.joules if energy else None,
        energy_method=energy.method if energy else None,
        energy_scope=energy.scope if energy else None,
        energy_missing_s=_rounded(energy.missing_s, 3) if energy else None,
        energy_idle_j=energy.idle_j if energy else None,
        energy_unattributed_j=energy.unattributed_j if energy else None,
        energy_covers=energy.covers if energy else None,
        share=round(weight(summary, gpu), 6),
        withheld=gpu.withheld or None,
    )


def _rounded(value: float | None, digits: int = 1) -> float | None:
    return None if value is None else round(value, digits)
