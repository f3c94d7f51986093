"""A node's energy and clock between any two moments of a job."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.records import counter, rows
from gpuhooks.records.energy import span
from gpuhooks.records.gpu_totals import gap_limit_s
from gpuhooks.records.summary import GpuRecord, Summary

Span = tuple[float, float]
Clock = tuple[float, float, bool]  # time, MHz, and whether the GPU was under load
_LINES_FOR_CLOCK = 36
_LOADED_PCT = 80


@dataclass
class Curve:
    """One GPU's joules so far, at seconds since its node's Prolog."""

    times: list[float]
    joules: list[float]
    estimate: bool = False
    clocks: list[Clock] = field(default_factory=list)

    def at(self, time: float) -> float:
        after = bisect.bisect_right(self.times, time)
        if after in (0, len(self.times)):
            return self.joules[-1 if after else 0]
        start, end = self.times[after - 1 : after + 1]
        low, high = self.joules[after - 1 : after + 1]
        return low + (high - low) * (time - start) / (end - start)

    def energy_j(self, spans: Sequence[Span]) -> float:
        return sum(self.at(end) - self.at(start) for start, end in spans)

    def samples_in(self, spans: Sequence[Span]) -> int:
        times = self.times
        return sum(bisect.bisect(times, end) - bisect.bisect(times, start) for start, end in spans)

    def clocks_in(self, spans: Sequence[Span]) -> list[Clock]:
        found = []
        for start, end in spans:
            first, last = (bisect.bisect_left(self.clocks, (time,)) for time in (start, end))
            found += self.clocks[first:last]
        return found


@dataclass
class _Samples:
    times: list[float] = field(default_factory=list)
    watts: list[float] = field(default_factory=list)
    counters: dict[int, float] = field(default_factory=dict)  # mJ, by position in `times`
    clocks: list[Clock] = field(default_factory=list)


def _number(row: dict[str, str], column: str) -> float | None:
    try:
        value = float(row[column])
    except (KeyError, ValueError):
        return None
    return value if math.isfinite(value) else None


def zero_time(node: Summary, folder: str | None) -> float:
    """The Unix time at which the node's `elapsed_s` was 0, a little after `started_at`."""
    first = rows.read(folder, rows.SAMPLES, _LINES_FOR_CLOCK) if folder else ()
    pairs = ((_number(row, "time"), _number(row, "elapsed_s")) for row in first)
    # A row gets its Unix time only once the GPUs have answered.
    return min((a - b for a, b in pairs if a and b is not None), default=node.started_at)


def from_rows(node: Summary, folder: str) -> dict[str, Curve]:
    """By UUID, for the GPUs that have power samples."""
    found = {gpu.uuid: _Samples() for gpu in node.gpus}
    for row in rows.read(folder, rows.SAMPLES):
        samples, time = found.get(row.get("gpu", "")), _number(row, "elapsed_s")
        if samples is None or time is None or (samples.times and time <= samples.times[-1]):
            continue
        if (mhz := _number(row, "sm_clock_mhz")) is not None:
            samples.clocks.append((time, mhz, (_number(row, "util_pct") or 0) >= _LOADED_PCT))
        if (watts := _number(row, "power_w")) is not None:
            if row.get("energy_mj") and (counter_mj := _number(row, "energy_mj")) is not None:
                samples.counters[len(samples.times)] = counter_mj
            samples.times.append(time)
            samples.watts.append(watts)
    return {
        gpu.uuid: _curve(node, gpu, found[gpu.uuid])
        for gpu in node.gpus
        if gpu.energy and found[gpu.uuid].times
    }


def _curve(node: Summary, gpu: GpuRecord, samples: _Samples) -> Curve:
    """The power samples say when the energy was used, and the counter how much."""
    assert gpu.energy
    seen, is_counted = totals_of(node, gpu), gpu.energy.method == "counter"
    from_s, until_s = span(node, gpu, seen, is_counted)
    until_s = until_s if gpu.energy.missing_s else node.duration_s or 0
    times = [min(from_s, samples.times[0]), *samples.times, max(until_s, samples.times[-1])]
    watts = [samples.watts[0], *samples.watts, samples.watts[-1]]
    widths = [end - start for start, end in zip(times, times[1:])]
    steps = [width * (a + b) / 2 for width, a, b in zip(widths, watts, watts[1:])]
    if is_counted:
        counters: dict[int, float | None] = {0: counter.start(gpu, seen)[0]}
        counters.update({at + 1: mj for at, mj in samples.counters.items()})
        counters[len(steps)] = gpu.energy_end_mj
        known = [(at, mj) for at, mj in counters.items() if mj is not None]
        for (first, low), (last, high) in zip(known, known[1:]):
            if high >= low and (integrated := sum(steps[first:last])):
                scale = (high - low) / 1000 / integrated
                steps[first:last] = [step * scale for step in steps[first:last]]
    shared = gpu.energy.scope == "share"
    if shared:
        steps = _scaled(steps, gpu.energy.joules)
    widest_s = max(times[1] - max(times[0], node.prolog_s), *widths[1:])
    estimate = shared or not is_counted or widest_s > gap_limit_s(node.interval_s)
    return Curve(times, [0.0, *itertools.accumulate(steps)], estimate, samples.clocks)


def from_totals(node: Summary, gpu: GpuRecord) -> Curve | None:
    """An estimate that reads no rows: the job's energy, spread as its few means of power are."""
    if not gpu.energy or not node.duration_s:
        return None
    series = totals_of(node, gpu).series.get("power_w")
    means = series.means() if series else []
    if not series or series.width_s <= 0 or not (known := [mean for mean in means if mean]):
        return Curve([0.0, node.duration_s], [0.0, gpu.energy.joules], estimate=True)
    usual = sum(known) / len(known)
    times = [min(at * series.width_s, node.duration_s) for at in range(len(means))]
    times.append(node.duration_s)
    steps = [(mean or usual) * (end - start) for mean, start, end in zip(means, times, times[1:])]
    joules = itertools.accumulate(_scaled(steps, gpu.energy.joules))
    return Curve(times, [0.0, *joules], estimate=True)


def total(curves: Sequence[tuple[float, Curve]]) -> Curve:
    """The sum, in Unix time, of curves that each come with their node's `zero_time`."""
    changes: dict[float, float] = {}  # of the watts
    for zero, curve in curves:
        before = 0.0
        for start, end, low, high in zip(
            curve.times, curve.times[1:], curve.joules, curve.joules[1:]
        ):
            if end > start:
                watts = (high - low) / (end - start)
                changes[zero + start] = changes.get(zero + start, 0) + watts - before
                before = watts
        changes[zero + curve.times[-1]] = changes.get(zero + curve.times[-1], 0) - before
    times = sorted(changes)
    levels = itertools.accumulate(changes[time] for time in times)
    steps = (watts * (end - start) for watts, start, end in zip(levels, times, times[1:]))
    return Curve(times, [0.0, *itertools.accumulate(steps)], estimate=True)


def _scaled(steps: list[float], total: float) -> list[float]:
    scale = total / (sum(steps) or 1)
    return [step * scale for step in steps]
