"""Adds readings to a job's totals for that GPU."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.hardware.readings import Reading, Reason, Values
from gpuhooks.records import counter
from gpuhooks.records.gpu_totals import (
    FED_PAUSE_S,
    HOLDING_MIB,
    QUIET,
    UNDERFED_PCT,
    GpuTotals,
    Limit,
    Series,
    Stat,
    gap_limit_s,
)
from gpuhooks.records.summary import GpuRecord
from gpuhooks.records.totals import HostTotals

_SUMMED = (
    "power_w", "util_pct", "mem_util_pct", "memory_used_mib", "sm_clock_mhz", "mem_clock_mhz",
    "gpu_temp_c", "sm_active_pct", "tensor_active_pct", "dram_active_pct",
)  # fmt: skip
_DRAWN = (
    "power_w", "util_pct", "memory_used_mib", "sm_clock_mhz", "mem_util_pct", "sm_active_pct",
    "tensor_active_pct", "dram_active_pct",
)  # fmt: skip
_WHEN_LOADED = ("sm_clock_mhz", "gpu_temp_c")
VIDEO_ENGINES = ("enc_pct", "dec_pct", "jpg_pct", "ofa_pct")
_ENGINES = ("mem_util_pct", *VIDEO_ENGINES)
_OTHER_USE = ("sm_active_pct", *VIDEO_ENGINES)
_MAX_LIMITS = 32
_LOADED_PCT, _FULL_CORE_PCT = 80, 90

Tick = tuple[float, Values, "bool | None"]  # the time, the readings, and whether the job worked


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
    held_mib: float | None = None,
    unseen_pct: float = 0,
    host: HostTotals | None = None,
) -> float:
    """Add all but what `add_values` does. Return the seconds that it stands for.

    `cpu_pct` is that of the job's busiest process, and `held_mib` what all its processes hold.
    `unseen_pct` is the utilisation of processes whose bursts all fell between the samples.
    """
    values, step_s = share.values if share else reading.values, elapsed_s - totals.last_s
    if step_s > gap_limit_s(interval_s):
        totals.gap_s += step_s
        totals.quiet_from_s = totals.quiet.seconds  # it may have worked meanwhile
        step_s, totals.last_power_w = 0, None
    if (power_w := values.get("power_w")) is not None:
        totals.least_power_w = min(power_w, totals.least_power_w or power_w)
        if totals.last_power_w is not None:
            totals.integrated_j += (power_w + totals.last_power_w) / 2 * step_s
            totals.integrated_s += step_s
        if even_w := reading.even_power_w:
            totals.meter_part.add(power_w / even_w, even_w)
    if reading.module_power_w is not None:
        totals.module_power_w.add(reading.module_power_w)
    if not totals.samples:
        totals.first_s = elapsed_s
    totals.samples += 1
    totals.last_s, totals.last_power_w = elapsed_s, power_w
    totals.failing, totals.last_error = False, None
    totals.part.add(1 / share.jobs if share else 1)
    if reading.energy_mj is not None:
        _add_counter(totals, gpu, reading.energy_mj, elapsed_s)

    worked = share.worked if share else busy or is_busy(values)
    # What a shared GPU draws is not this job's waste.
    joules = 0 if share else (power_w or 0) * step_s
    if worked is False:
        held_mib = values.get("memory_used_mib") if held_mib is None else held_mib
        _add_quiet(totals, int(held_mib or 0), step_s, joules)
        if host and host.cpus_busy is not None:
            totals.quiet.cpus_busy.add(host.cpus_busy, step_s)
    else:
        _add_work(totals, values, step_s, joules)
        if worked and (use_pct := _use_pct(values, share)) is not None:
            totals.use_pct.add(use_pct or unseen_pct, step_s)
    totals.measured_s += 0 if worked is None else step_s
    if not share and totals.worked_s and _is_underfed(totals, values):
        totals.underfed.add(step_s, joules)
        if host and host.cpus_busy is not None:
            totals.underfed_cpus_busy.add(host.cpus_busy, step_s)
            totals.underfed_runnable.add(host.runnable, step_s)
        if cpu_pct >= _FULL_CORE_PCT:
            totals.cpu_bound.add(step_s, joules)
    if reasons := reading.reasons:
        _count(totals.throttled, [why.value for why in reasons if why is not Reason.IDLE])
    return step_s


def _is_underfed(totals: GpuTotals, values: Values) -> bool:
    util = values.get("util_pct")
    if util is None or util >= UNDERFED_PCT or totals.quiet.seconds >= FED_PAUSE_S:
        return False
    return all((values.get(name) or 0) < UNDERFED_PCT for name in _OTHER_USE)


def _use_pct(values: Values, share: Part | None) -> float | None:
    """Utilisation leaves out the video engines, and a MIG slice has none."""
    if (util := values.get("util_pct")) is None:
        return values.get("sm_active_pct")
    return util if share else max((util, *filter(None, map(values.get, VIDEO_ENGINES))))


def _add_counter(totals: GpuTotals, gpu: GpuRecord, counter_mj: int, elapsed_s: float) -> None:
    totals.counter_resets += counter.went_backwards(gpu, totals, counter_mj, elapsed_s)
    totals.counter_leaps += counter.leapt(gpu, totals, counter_mj, elapsed_s)
    if counter.start(gpu, totals)[0] is None:
        totals.counter_start_mj = counter_mj - round(1000 * totals.integrated_j)
    totals.counter_mj, totals.counter_s = counter_mj, elapsed_s
    totals.integrated_j_at_counter = totals.integrated_j


def add_limit(totals: GpuTotals, watts: float) -> None:
    """Of a limit that never rests, the first changes are kept, the lowest and the latest."""
    limits = totals.limits
    if len(limits) >= _MAX_LIMITS:
        limits.remove(max(limits[-2:], key=lambda limit: limit.power_w))
    limits.append(Limit(totals.last_s, watts))


def add_values(totals: GpuTotals, ticks: Sequence[Tick], interval_s: float) -> None:
    """The means, peaks and series. Many ticks at once cost a fraction of one at a time."""
    if not ticks:
        return
    totals.latest = {c: v for c in _SUMMED if (v := ticks[-1][1].get(c)) is not None}
    every = [values for _, values, _ in ticks]
    loaded = [values for values in every if (values.get("util_pct") or 0) >= _LOADED_PCT]
    for prefix, columns, rows in (("", _SUMMED, every), ("loaded_", _WHEN_LOADED, loaded)):
        for column in columns:
            if known := [v for values in rows if (v := values.get(column)) is not None]:
                name = prefix + column
                (totals.stats.get(name) or totals.stats.setdefault(name, Stat())).add_all(known)
    drawn = {
        column: [(at, v) for at, values, _ in ticks if (v := values.get(column)) is not None]
        for column in _DRAWN
    }
    drawn[QUIET] = [(at, 0 if worked else 100) for at, _, worked in ticks if worked is not None]
    for column, points in drawn.items():
        if points:
            series = totals.series.get(column) or Series(interval_s)
            totals.series[column] = series
            series.add_all(points)


def _add_quiet(totals: GpuTotals, memory_mib: int, step_s: float, joules: float) -> None:
    quiet = totals.quiet
    totals.wasted_s += step_s
    totals.held_mib.add(memory_mib)
    (quiet.holding if memory_mib >= HOLDING_MIB else quiet.idle).add(step_s, joules)
    quiet.memory_peak_mib = max(quiet.memory_peak_mib, memory_mib)


def _add_work(totals: GpuTotals, values: Values, step_s: float, joules: float) -> None:
    if totals.quiet.seconds:
        totals.end_quiet()
    totals.worked_s += step_s  # unknown is given the benefit of the doubt
    util, sm_active = values.get("util_pct") or 0, values.get("sm_active_pct")
    if util >= UNDERFED_PCT and sm_active is not None and sm_active < util / 10:
        totals.shallow.add(step_s, joules)


def _count(counts: dict[str, int], names: list[str]) -> None:
    for name in names:
        counts[name] = counts.get(name, 0) + 1
