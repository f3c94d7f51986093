"""A report's entry for one GPU, and for one process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpuhooks.records.summary import GpuRecord, Setting, Summary
from gpuhooks.records.totals import POWER_CAP, GpuTotals, ProcessTotals, Stat

Report = dict[str, Any]
_COPIED = ("driver_version", "vbios_version", "mode", "rule", "baseline")
_SPLITS = {
    "use": "measured use",
    "grant": "the share granted",
    "mixed": "measured use where the driver showed it, else by the share granted",
}


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)


def gpu_part(node: Summary, gpu: GpuRecord) -> Report:
    seen = (node.totals.gpus.get(gpu.uuid) if node.totals else None) or GpuTotals()
    energy = gpu.energy

    def stat(column: str) -> Stat:
        return seen.stats.get(column, Stat())

    capped = seen.throttled.get(POWER_CAP, 0)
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
        "energy_split": energy and energy.split,
        "energy_idle_j": energy and energy.idle_j,
        "energy_unattributed_j": energy and energy.unattributed_j,
        "energy_integrated_j": energy and energy.integrated_j,
        "power_mean_w": _rounded(watts),
        "power_peak_w": _rounded(stat("power_w").peak),
        "power_default_w": gpu.power_default_w,
        "power_capped_pct": _rounded(capped / seen.samples * 100) if seen.samples else None,
        "util_mean_pct": _rounded(stat("util_pct").mean),
        "sm_active_mean_pct": _rounded(stat("sm_active_pct").mean),
        "tensor_active_mean_pct": _rounded(stat("tensor_active_pct").mean),
        "dram_active_mean_pct": _rounded(stat("dram_active_pct").mean),
        "memory_peak_mib": stat("memory_used_mib").peak,
        "memory_total_mib": seen.memory_total_mib or gpu.memory_total_mib,
        "sm_clock_mean_mhz": _rounded(stat("sm_clock_mhz").mean),
        "mem_clock_mean_mhz": _rounded(stat("mem_clock_mhz").mean),
        "temperature_peak_c": stat("gpu_temp_c").peak,
        "settings": {name: _setting(setting) for name, setting in gpu.settings.items()},
        "series": {name: [*map(_rounded, s.means())] for name, s in seen.series.items()},
    }


def power_cap_line(gpus: Sequence[Report]) -> str | None:
    """Hard work runs at the cap, so this is no finding."""
    if not (capped := [pct for gpu in gpus if (pct := gpu["power_capped_pct"] or 0) >= 10]):
        return None
    which = f"{len(capped)} of {len(gpus)} GPUs ran" if len(gpus) > 1 else "The GPU ran"
    part = sum(capped) / len(capped)
    return f"{which} at the power cap for {part:.0f} % of the time, as is usual under full load"


def share_line(gpus: Sequence[Report]) -> str | None:
    if not (splits := {gpu["energy_split"] for gpu in gpus} - {None}):
        return None
    method = _SPLITS.get(splits.pop() if len(splits) == 1 else "mixed")
    line = f"Shared GPU: the energy is an estimate, by {method}"
    rest = {
        kind: sum(gpu[f"energy_{kind}_j"] or 0 for gpu in gpus) for kind in ("idle", "unattributed")
    }
    named = [f"{joules:,.0f} J {kind}" for kind, joules in rest.items() if joules >= 0.5]
    return line + f"; beside it, {' and '.join(named)}" * bool(named)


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
