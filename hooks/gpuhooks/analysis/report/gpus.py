"""A report's entries for the job's GPUs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from gpuhooks.analysis.report.formatting import known, percent, rounded
from gpuhooks.analysis.report.model import (
    AppliedValue,
    GpuReport,
    LimitEntry,
    SettingReport,
    TimelineEntry,
)
from gpuhooks.analysis.report.use_model import TimeSplit
from gpuhooks.records import quiet
from gpuhooks.records.counter import MODULE
from gpuhooks.records.energy import weight
from gpuhooks.records.gpu_totals import POWER_CAP, QUIET, GpuTotals, Series, Stat
from gpuhooks.records.summary import HAND, GpuRecord, Setting, Summary

_SLOWED_PART = 0.1  # of the samples


def totals_of(node: Summary, gpu: GpuRecord) -> GpuTotals:
    """They are empty for a GPU that no sampler saw."""
    return (node.totals.gpus.get(gpu.uuid) if node.totals else None) or GpuTotals()


def gpu_report(node: Summary, gpu: GpuRecord) -> GpuReport:
    seen, energy = totals_of(node, gpu), gpu.energy

    def stat(column: str) -> Stat:
        return seen.stats.get(column, Stat())

    capped = seen.throttled.get(POWER_CAP, 0)
    watts = stat("power_w").mean
    waited_s = gpu.late_start_s if gpu.late_start_s <= node.prolog_s else 0
    metered_s = (node.duration_s or 0) - waited_s - (energy.missing_s if energy else 0)
    if energy and metered_s > 0 and energy.covers != MODULE and not seen.failing:
        watts = energy.joules / metered_s
    util_pct = seen.util_mean_pct
    series = dict(seen.series)
    if quiet_series := quiet.series(seen):
        series[QUIET] = quiet_series
    memory_total_mib = seen.memory_total_mib or gpu.memory_total_mib
    slowed = (cause for cause, n in seen.throttled.items() if n >= _SLOWED_PART * seen.samples)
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
        power_limits=[LimitEntry(**vars(limit)) for limit in seen.limits],
        power_held_w=_held_w(gpu, seen),
        xids=list(seen.xids),
        unidentified=gpu.unidentified,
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
        power_mean_w=rounded(watts),
        power_peak_w=rounded(stat("power_w").peak),
        power_default_w=gpu.power_default_w,
        power_capped_pct=rounded(capped / seen.samples * 100) if seen.samples else None,
        util_mean_pct=rounded(util_pct),
        sm_active_mean_pct=rounded(stat("sm_active_pct").mean),
        tensor_active_mean_pct=rounded(stat("tensor_active_pct").mean),
        dram_active_mean_pct=rounded(stat("dram_active_pct").mean),
        memory_peak_mib=stat("memory_used_mib").peak,
        memory_total_mib=memory_total_mib,
        sm_clock_mean_mhz=rounded(stat("sm_clock_mhz").mean),
        mem_clock_mean_mhz=rounded(stat("mem_clock_mhz").mean),
        temperature_peak_c=stat("gpu_temp_c").peak,
        settings={name: _setting(setting) for name, setting in gpu.settings.items()},
        series=means_of(series),
        series_step_s=steps_of(series),
        withheld=gpu.withheld,
        use_pct=rounded(quiet.mean_use_pct(gpu, seen)),
        memory_pct=percent(stat("memory_used_mib").peak, memory_total_mib),
        quiet_pct=rounded(quiet.quiet_pct([(1, seen)])),
        time_split=_time_split(seen),
        sm_clock_loaded_mhz=rounded(stat("loaded_sm_clock_mhz").mean),
        sm_clock_peak_mhz=stat("sm_clock_mhz").peak,
        sm_clock_max_mhz=gpu.sm_clock_max_mhz,
        power_limit_w=_limit_w(gpu, seen),
        slowed_by=[cause for cause in slowed if cause != POWER_CAP],
        power_limit_gpus=len(gpu.power_group) or 1,
    )


def _held_w(gpu: GpuRecord, seen: GpuTotals) -> float | None:
    applied = [setting.applied for setting in gpu.settings.values() if setting.applied]
    by_hand = known(entry.power_w for entry in gpu.timeline if entry.sources.get("power") == HAND)
    ours = known([*(entry.power_w for entry in gpu.timeline), *(a.watts for a in applied)])
    ours = [watts for watts in ours if watts not in by_hand]
    expected_w = min(ours, default=gpu.power_default_w or 0)
    in_force = [limit.power_w for limit in seen.limits] + known(a.enforced_watts for a in applied)
    return min((watts for watts in in_force + by_hand if watts < expected_w - 0.5), default=None)


def _setting(setting: Setting) -> SettingReport:
    applied = None
    if value := setting.applied:
        applied = AppliedValue(
            value.min_mhz, value.max_mhz, value.watts, value.mode, value.enforced_watts
        )
    return SettingReport(
        setting.requested, setting.source, applied, setting.method, setting.error, setting.restore
    )


# A wide job has millions of means, and few different ones. Equal ones become one object.
_shared = functools.lru_cache(2**15)(float)


def means_of(series: Mapping[str, Series]) -> dict[str, list[float | None]]:
    return {name: [m and _shared(round(m, 1)) for m in its.means()] for name, its in series.items()}


def steps_of(series: Mapping[str, Series]) -> dict[str, float]:
    return {name: its.width_s for name, its in series.items()}


def _time_split(seen: GpuTotals) -> TimeSplit | None:
    if not seen.measured_s:
        return None
    if not seen.worked_s:
        return TimeSplit(0, 0, 0, 0, unused_s=round(seen.measured_s, 3))
    its = quiet.split(seen)
    parts = (its.start_up_s, its.work_s, its.pauses_s, its.tail_s)
    return TimeSplit(*(round(seconds, 3) for seconds in parts))


def _limit_w(gpu: GpuRecord, seen: GpuTotals) -> float | None:
    """The driver's word counts. A job that was too short for a reading has only ours."""
    applied = [setting.applied for setting in gpu.settings.values() if setting.applied]
    enforced = [limit.power_w for limit in seen.limits] + known(a.enforced_watts for a in applied)
    ours = known([*(entry.power_w for entry in gpu.timeline), *(a.watts for a in applied)])
    return min(enforced or ours, default=None)


def cores(gpus: Iterable[GpuReport]) -> str:
    """Whose clock it is. Only NVIDIA's GPUs have SMs."""
    return "SM" if all(gpu.vendor == "nvidia" for gpu in gpus) else "GPU"
