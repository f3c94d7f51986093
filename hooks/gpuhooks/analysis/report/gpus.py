"""A report's entries for the job's GPUs, and for its processes."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.analysis.report.model import (
    AppliedValue,
    GpuReport,
    ProcessReport,
    SettingReport,
    TimelineEntry,
)
from gpuhooks.records.energy import weight
from gpuhooks.records.summary import GpuRecord, Setting, Summary
from gpuhooks.records.totals import POWER_CAP, GpuTotals, ProcessTotals, Stat


def totals_of(node: Summary, gpu: GpuRecord) -> GpuTotals:
    """They are empty for a GPU that no sampler saw."""
    return (node.totals.gpus.get(gpu.uuid) if node.totals else None) or GpuTotals()


def gpu_report(node: Summary, gpu: GpuRecord) -> GpuReport:
    seen, energy = totals_of(node, gpu), gpu.energy

    def stat(column: str) -> Stat:
        return seen.stats.get(column, Stat())

    capped = seen.throttled.get(POWER_CAP, 0)
    watts = stat("power_w").mean
    if energy and node.duration_s and not seen.failing:
        watts = energy.joules / node.duration_s
    return GpuReport(
        node=node.node,
        uuid=gpu.uuid,
        name=gpu.name,
        nvml_index=gpu.nvml_index,
        minor=gpu.minor,
        mig_uuids=gpu.mig_uuids,
        driver_version=gpu.driver_version,
        vbios_version=gpu.vbios_version,
        mode=gpu.mode,
        rule=gpu.rule,
        baseline=gpu.baseline,
        vendor=gpu.vendor,
        share=round(weight(node, gpu), 6),
        timeline=[TimelineEntry(**vars(entry)) for entry in gpu.timeline],
        samples=seen.samples,
        energy_j=energy.joules if energy else None,
        energy_method=energy.method if energy else None,
        energy_scope=energy.scope if energy else None,
        energy_split=energy.split if energy else None,
        energy_idle_j=energy.idle_j if energy else None,
        energy_unattributed_j=energy.unattributed_j if energy else None,
        energy_integrated_j=energy.integrated_j if energy else None,
        energy_missing_s=energy.missing_s if energy else None,
        energy_covers=energy.covers if energy else None,
        power_mean_w=_rounded(watts),
        power_peak_w=_rounded(stat("power_w").peak),
        power_default_w=gpu.power_default_w,
        power_capped_pct=_rounded(capped / seen.samples * 100) if seen.samples else None,
        util_mean_pct=_rounded(stat("util_pct").mean),
        sm_active_mean_pct=_rounded(stat("sm_active_pct").mean),
        tensor_active_mean_pct=_rounded(stat("tensor_active_pct").mean),
        dram_active_mean_pct=_rounded(stat("dram_active_pct").mean),
        memory_peak_mib=stat("memory_used_mib").peak,
        memory_total_mib=seen.memory_total_mib or gpu.memory_total_mib,
        sm_clock_mean_mhz=_rounded(stat("sm_clock_mhz").mean),
        mem_clock_mean_mhz=_rounded(stat("mem_clock_mhz").mean),
        temperature_peak_c=stat("gpu_temp_c").peak,
        settings={name: _setting(setting) for name, setting in gpu.settings.items()},
        series={name: [*map(_rounded, series.means())] for name, series in seen.series.items()},
    )


def _setting(setting: Setting) -> SettingReport:
    applied = None
    if value := setting.applied:
        applied = AppliedValue(value.min_mhz, value.max_mhz, value.watts, value.mode)
    return SettingReport(
        setting.requested, setting.source, applied, setting.method, setting.error, setting.restore
    )


def process_reports(nodes: Sequence[Summary]) -> list[ProcessReport]:
    """Those that held the most GPU memory come first."""
    found = [
        _process(node, process)
        for node in nodes
        if node.totals
        for process in node.totals.processes.values()
    ]
    return sorted(found, key=lambda p: (-(p.gpu_memory_peak_mib or 0), not p.gpus, -p.cpu_s))


def _process(node: Summary, process: ProcessTotals) -> ProcessReport:
    return ProcessReport(
        node=node.node,
        pid=process.pid,
        user=process.user,
        name=process.name,
        gpus=process.gpus,
        gpu_memory_peak_mib=process.gpu_memory_peak_mib,
        gpu_util_mean_pct=_rounded(process.gpu_util.mean),
        cpu_s=process.cpu_s,
        rss_peak_mib=process.rss_peak_mib,
        first_seen_s=process.first_s,
        last_seen_s=process.last_s,
        command_line=process.command_line,
    )


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)
