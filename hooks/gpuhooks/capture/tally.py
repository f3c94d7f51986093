"""Adds one reading to a job's totals for that GPU."""

from __future__ import annotations

from gpuhooks.gpu.telemetry import Reading
from gpuhooks.records.summary import GpuRecord
from gpuhooks.records.totals import GpuTotals, Series, Stat, gap_limit_s

_SUMMED = (
    "power_w", "util_pct", "mem_util_pct", "memory_used_mib", "sm_clock_mhz", "mem_clock_mhz",
    "gpu_temp_c", "sm_active_pct", "tensor_active_pct", "dram_active_pct",
)  # fmt: skip
_DRAWN = ("power_w", "util_pct", "memory_used_mib", "sm_clock_mhz")
_SLOWDOWNS = {"power cap": 0x4, "heat": 0x20 | 0x40, "hardware slowdown": 0x8 | 0x80}
_IDLE = 0x1
_CLOCK_TOLERANCE_MHZ = 15
_MAX_ERRORS = 5


def add_reading(
    totals: GpuTotals,
    gpu: GpuRecord,
    reading: Reading,
    elapsed_s: float,
    interval_s: float,
    share: float | None,
) -> None:
    """`share` is the job's part of the GPU just now, or None if it has the GPU to itself."""
    values, step_s = reading.values, elapsed_s - totals.last_s
    is_gap = step_s > gap_limit_s(interval_s)
    totals.gap_s += step_s if is_gap else 0
    power_w = values.get("power_w")
    if power_w is not None and totals.last_power_w is not None and not is_gap:
        joules = (power_w + totals.last_power_w) / 2 * step_s
        totals.integrated_j += joules
        totals.integrated_s += step_s
        totals.share_j += joules * (1 if share is None else share)
        totals.shared_s += 0 if share is None else step_s
    if (util := values.get("util_pct")) is not None and not is_gap:
        totals.measured_s += step_s
        totals.wasted_s += step_s if not util or share == 0 else 0
    totals.samples += 1
    totals.last_s, totals.last_power_w, totals.failing = elapsed_s, power_w, False

    for column in _SUMMED:
        if (value := values.get(column)) is not None:
            totals.stats.setdefault(column, Stat()).add(value)
            if column in _DRAWN:
                totals.series.setdefault(column, Series(interval_s)).add(elapsed_s, value)
    if reading.energy_mj is not None:
        before = gpu.energy_start_mj if totals.counter_mj is None else totals.counter_mj
        totals.counter_resets += before is not None and reading.energy_mj < before
        totals.counter_mj, totals.integrated_j_at_counter = reading.energy_mj, totals.integrated_j
    reasons = int(values.get("event_reasons") or 0)
    _count(totals.throttled, [cause for cause, bits in _SLOWDOWNS.items() if reasons & bits])
    if share is None:  # while it is shared, the settings have lapsed on purpose
        _count(totals.drifted, _drifted(gpu, reading, reasons))
    for error in reading.errors:
        add_error(totals, error)


def add_error(totals: GpuTotals, error: str) -> None:
    if error not in totals.errors and len(totals.errors) < _MAX_ERRORS:
        totals.errors.append(error)


def _count(counts: dict[str, int], names: list[str]) -> None:
    for name in names:
        counts[name] = counts.get(name, 0) + 1


def _drifted(gpu: GpuRecord, reading: Reading, reasons: int) -> list[str]:
    """A lock can't be read back, so the clock itself is the witness."""
    excused = reasons & (_IDLE | sum(_SLOWDOWNS.values()))
    drifted = []
    for name, setting in gpu.settings.items():
        if (applied := setting.applied) is None:
            continue
        mhz = reading.values.get("sm_clock_mhz" if name == "clock" else "mem_clock_mhz")
        if applied.watts is not None and reading.power_limit_w is not None:
            off = abs(reading.power_limit_w - applied.watts) > 0.5
        elif applied.min_mhz is not None and applied.max_mhz is not None and mhz is not None:
            low = mhz < applied.min_mhz - _CLOCK_TOLERANCE_MHZ and not excused
            off = low or mhz > applied.max_mhz + _CLOCK_TOLERANCE_MHZ
        else:
            continue
        drifted += [name] if off else []
    return drifted
