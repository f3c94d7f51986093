"""Adds readings to a job's totals for that GPU."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.hardware.readings import Reading, Reason, Values
from gpuhooks.records.summary import JOB, GpuRecord, InForce
from gpuhooks.records.totals import HOLDING_MIB, GpuTotals, Series, Stat, gap_limit_s

_SUMMED = (
    "power_w", "util_pct", "mem_util_pct", "memory_used_mib", "sm_clock_mhz", "mem_clock_mhz",
    "gpu_temp_c", "sm_active_pct", "tensor_active_pct", "dram_active_pct",
)  # fmt: skip
_DRAWN = ("power_w", "util_pct", "memory_used_mib", "sm_clock_mhz")
_WHEN_LOADED = ("sm_clock_mhz", "gpu_temp_c")
VIDEO_ENGINES = ("enc_pct", "dec_pct", "jpg_pct", "ofa_pct")
_ENGINES = ("mem_util_pct", *VIDEO_ENGINES)
_CLOCK_TOLERANCE_MHZ = 15
_MAX_ERRORS = 5
_LOADED_PCT, _UNDERFED_PCT, _FULL_CORE_PCT = 80, 50, 90
_PAUSE_S = 10  # a GPU that waits for longer than this is no longer being fed at all


class Part:
    """A job's own view of a GPU that it shares."""

    def __init__(self, values: Values, worked: bool | None, jobs: int) -> None:
        self.values, self.worked, self.jobs = values, worked, jobs


def is_busy(values: Values) -> bool | None:
    """Utilisation is a glance, and misses bursts. GPM covers all the time since the last tick."""
    util, sm_active = values.get("util_pct"), values.get("sm_active_pct")
    if util or sm_active or any(map(values.get, _ENGINES)):
        return True
    return None if util is None and sm_active is None else False


def add_reading(
    totals: GpuTotals,
    gpu: GpuRecord,
    reading: Reading,
    elapsed_s: float,
    interval_s: float,
    share: Part | None,
    busy: bool | None = None,
    cpu_pct: float = 0,
    others_mib: int = 0,
) -> float:
    """Add all but what `add_values` does. Return the seconds that it stands for.

    `cpu_pct` is that of the job's busiest process, and `others_mib` what foreign processes hold.
    """
    values, step_s = share.values if share else reading.values, elapsed_s - totals.last_s
    if step_s > gap_limit_s(interval_s):
        totals.gap_s += step_s
        totals.quiet_from_s = totals.quiet.seconds  # it may have worked meanwhile
        step_s, totals.last_power_w = 0, None
    power_w = values.get("power_w")
    if power_w is not None and totals.last_power_w is not None:
        totals.integrated_j += (power_w + totals.last_power_w) / 2 * step_s
        totals.integrated_s += step_s
    totals.samples += 1
    totals.last_s, totals.last_power_w, totals.failing = elapsed_s, power_w, False
    totals.part.add(1 / share.jobs if share else 1)
    if reading.energy_mj is not None:
        before = gpu.energy_start_mj if totals.counter_mj is None else totals.counter_mj
        totals.counter_resets += before is not None and reading.energy_mj < before
        totals.counter_mj, totals.integrated_j_at_counter = reading.energy_mj, totals.integrated_j

    worked = share.worked if share else busy or is_busy(values)
    # What a shared GPU draws is not this job's waste.
    joules = 0 if share else (power_w or 0) * step_s
    if worked is False:
        _add_quiet(totals, int(values.get("memory_used_mib") or 0) - others_mib, step_s, joules)
    else:
        _add_work(totals, values, step_s, joules)
    totals.measured_s += 0 if worked is None else step_s
    if (
        not share
        and cpu_pct >= _FULL_CORE_PCT
        and totals.worked_s
        and totals.quiet.seconds < _PAUSE_S
    ):
        util = values.get("util_pct")
        if util is not None and max(util, values.get("sm_active_pct") or 0) < _UNDERFED_PCT:
            totals.cpu_bound.add(step_s, joules)
    if reasons := reading.reasons:
        _count(totals.throttled, [why.value for why in reasons if why is not Reason.IDLE])
    # A sharer's settings lapse a moment before the timeline says so.
    if gpu.timeline and not share:
        _count(totals.drifted, _drifted(gpu.timeline[-1], reading))
    return step_s


def add_values(totals: GpuTotals, ticks: Sequence[tuple[float, Values]], interval_s: float) -> None:
    """The means, peaks and series. Many ticks at once cost a fraction of one at a time."""
    if not ticks:
        return
    totals.latest = {c: v for c in _SUMMED if (v := ticks[-1][1].get(c)) is not None}
    every = [values for _, values in ticks]
    loaded = [values for values in every if (values.get("util_pct") or 0) >= _LOADED_PCT]
    for prefix, columns, rows in (("", _SUMMED, every), ("loaded_", _WHEN_LOADED, loaded)):
        for column in columns:
            if known := [v for values in rows if (v := values.get(column)) is not None]:
                name = prefix + column
                (totals.stats.get(name) or totals.stats.setdefault(name, Stat())).add_all(known)
    for column in _DRAWN:
        if points := [(at, v) for at, values in ticks if (v := values.get(column)) is not None]:
            series = totals.series.get(column) or Series(interval_s)
            totals.series[column] = series
            series.add_all(points)


def _add_quiet(totals: GpuTotals, memory_mib: int, step_s: float, joules: float) -> None:
    quiet = totals.quiet
    totals.wasted_s += step_s
    (quiet.holding if memory_mib >= HOLDING_MIB else quiet.idle).add(step_s, joules)
    quiet.memory_peak_mib = max(quiet.memory_peak_mib, memory_mib)


def _add_work(totals: GpuTotals, values: Values, step_s: float, joules: float) -> None:
    if totals.quiet.seconds:
        totals.end_quiet()
    totals.worked_s += step_s  # unknown is given the benefit of the doubt
    util, sm_active = values.get("util_pct") or 0, values.get("sm_active_pct")
    if util >= _UNDERFED_PCT and sm_active is not None and sm_active < util / 10:
        totals.shallow.add(step_s, joules)


def add_error(totals: GpuTotals, error: str) -> None:
    if error not in totals.errors and len(totals.errors) < _MAX_ERRORS:
        totals.errors.append(error)


def _count(counts: dict[str, int], names: list[str]) -> None:
    for name in names:
        counts[name] = counts.get(name, 0) + 1


def _drifted(in_force: InForce, reading: Reading) -> list[str]:
    """The job's own settings that the GPU does not show. A lock's only witness is the clock."""
    drifted = []
    for name, column, lowest, highest in (
        ("clock", "sm_clock_mhz", in_force.clock_min_mhz, in_force.clock_mhz),
        ("mem_clock", "mem_clock_mhz", in_force.mem_clock_min_mhz, in_force.mem_clock_mhz),
    ):
        if lowest is None or highest is None or (mhz := reading.values.get(column)) is None:
            continue
        too_low = mhz < lowest - _CLOCK_TOLERANCE_MHZ and not reading.reasons
        if too_low or mhz > highest + _CLOCK_TOLERANCE_MHZ:
            drifted.append(name)
    limit_w, wanted_w = reading.power_limit_w, in_force.power_w
    if limit_w is not None and wanted_w is not None and abs(limit_w - wanted_w) > 0.5:
        drifted.append("power")
    return [name for name in drifted if in_force.sources.get(name) == JOB]
