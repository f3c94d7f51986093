"""A report's entry for one GPU, and for one process."""

from __future__ import annotations

from typing import Any

from gpuhooks.records.summary import GpuRecord, Setting, Summary
from gpuhooks.records.totals import GpuTotals, ProcessTotals, Stat

Report = dict[str, Any]
_COPIED = ("driver_version", "vbios_version", "mode", "rule", "baseline")


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)


def gpu_part(node: Summary, gpu: GpuRecord) -> Report:
    seen = (node.totals.gpus.get(gpu.uuid) if node.totals else None) or GpuTotals()
    energy = gpu.energy

    def stat(column: str) -> Stat:
        return seen.stats.get(column, Stat())

    watts = stat("power_w").mean
    if energy and node.duration_s and not seen.failing:
        watts = energy.joules / node.duration_s
    return {
        "node": node.node,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "nvml_index": gpu.nvml_index,
        "minor": gpu.minor,
        "mig_uuids": gpu.mig_uuids,
        **{name: getattr(gpu, name) for name in _COPIED},
        "samples": seen.samples,
        "energy_j": energy and energy.joules,
        "energy_method": energy and energy.method,
        "energy_scope": energy and energy.scope,
        "energy_integrated_j": energy and energy.integrated_j,
        "power_mean_w": _rounded(watts),
        "power_peak_w": _rounded(stat("power_w").peak),
        "power_default_w": gpu.power_default_w,
        "util_mean_pct": _rounded(stat("util_pct").mean),
        "sm_active_mean_pct": _rounded(stat("sm_active_pct").mean),
        "tensor_active_mean_pct": _rounded(stat("tensor_active_pct").mean),
        "dram_active_mean_pct": _rounded(stat("dram_active_pct").mean),
        "memory_peak_mib": stat("memory_used_mib").peak,
        "memory_total_mib": gpu.memory_total_mib,
        "sm_clock_mean_mhz": _rounded(stat("sm_clock_mhz").mean),
        "mem_clock_mean_mhz": _rounded(stat("mem_clock_mhz").mean),
        "temperature_peak_c": stat("gpu_temp_c").peak,
        "settings": {name: _setting(setting) for name, setting in gpu.settings.items()},
        "series": {name: [*map(_rounded, s.means())] for name, s in seen.series.items()},
    }


def _setting(setting: Setting) -> Report:
    applied = setting.applied and {k: v for k, v in vars(setting.applied).items() if v is not None}
    return {**vars(setting), "applied": applied}


def process_part(node: Summary, process: ProcessTotals) -> Report:
    found = {
        "node": node.node,
        "pid": process.pid,
        "user": process.user,
        "name": process.name,
        "gpus": process.gpus,
        "gpu_memory_peak_mib": process.gpu_memory_peak_mib,
        "gpu_util_mean_pct": _rounded(process.gpu_util.mean),
        "cpu_s": process.cpu_s,
        "rss_peak_mib": process.rss_peak_mib,
        "first_seen_s": process.first_s,
        "last_seen_s": process.last_s,
    }
    return found | ({"command_line": process.command_line} if process.command_line else {})
