"""Makes each GPU's curve of energy from a node's record."""

from __future__ import annotations

import bisect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuhooks.analysis.report import power_shape
from gpuhooks.analysis.report.energy_curve import Curve, Reading, Span
from gpuhooks.analysis.report.gpus import totals_of
from gpuhooks.analysis.report.power_shape import Samples, Shape
from gpuhooks.records import counter, rows, thinning
from gpuhooks.records.energy import span
from gpuhooks.records.gpu_totals import Stat
from gpuhooks.records.summary import RUNNING, GpuRecord, Summary

Clock = tuple[float, float, bool]  # time, MHz, and whether the GPU was under load
_LINES_FOR_CLOCK = 36
_LOADED_PCT = 80
# A record of version 0.1 does not say whose power reading is a mean.
_GIVES_MEANS = re.compile(r"\b(G?H[128]00|H20|G?B[23]00|L40?S?|A(2|10|16|40))\b|RTX [345]0\d0")


@dataclass
class Rows:
    """What samples.csv has of one GPU."""

    samples: Samples = field(default_factory=Samples)
    readings: list[Reading] = field(default_factory=list)
    clocks: list[Clock] = field(default_factory=list)

    def mean_mhz(self, spans: Sequence[Span]) -> tuple[float | None, float | None]:
        """Over all the time, and over that under load. Rows need not be evenly spaced."""
        clocks, every, loaded = self.clocks, Stat(), Stat()
        for start, end in spans:
            first, last = (bisect.bisect_left(clocks, (time,)) for time in (start, end))
            until = [*(time for time, _, _ in clocks[first + 1 : last]), end]
            for (time, mhz, is_loaded), next_time in zip(clocks[first:last], until):
                every.add(mhz, next_time - time)
                if is_loaded:
                    loaded.add(mhz, next_time - time)
        return every.mean, loaded.mean


def _number(row: dict[str, str], column: str) -> float | None:
    if not (text := row.get(column)):
        return None
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value < 2**63 else None  # NaN fails this too


def zero_time(node: Summary, folder: str | None) -> float:
    """The Unix time at which the node's `elapsed_s` was 0, a little after `started_at`."""
    first = rows.read(folder, rows.SAMPLES, _LINES_FOR_CLOCK) if folder else ()
    pairs = ((_number(row, "time"), _number(row, "elapsed_s")) for row in first)
    # A row gets its Unix time only once the GPUs have answered.
    return min((a - b for a, b in pairs if a and b is not None), default=node.started_at)


def read_rows(node: Summary, folder: str, windows: Sequence[Span] | None) -> dict[str, Rows]:
    """By UUID. Outside the `windows`, if there are any, only a row now and then is read."""
    found = {gpu.uuid: Rows() for gpu in node.gpus}
    latest = dict.fromkeys(found, -math.inf)
    every = rows.read(folder, rows.SAMPLES, near=windows)
    spacing_s = node.totals.row_spacing_s.get(rows.SAMPLES, 0) if node.totals else 0
    for row in thinning.without_peaks(every, spacing_s) if spacing_s > 0 else every:
        uuid, time = row.get("gpu", ""), _number(row, "elapsed_s")
        if time is None or time <= latest.get(uuid, math.inf):
            continue
        its, util, latest[uuid] = found[uuid], _number(row, "util_pct"), time
        if (mhz := _number(row, "sm_clock_mhz")) is not None:
            its.clocks.append((time, mhz, (util or 0) >= _LOADED_PCT))
        if (counter_mj := _number(row, "energy_mj")) is not None:
            its.readings.append((time, counter_mj / 1000))
        if (watts := _number(row, "power_w")) is not None:
            its.samples.times.append(time)
            its.samples.watts.append(watts)
            its.samples.utils.append(100 if util is None else util)
    return found


def is_counted(gpu: GpuRecord) -> bool:
    """Whether its counter is believed, though the Epilog's reading may be missing."""
    return bool(gpu.energy and (gpu.energy.method == "counter" or gpu.energy.counter_j))


def range_w(node: Summary, gpu: GpuRecord) -> tuple[float, float]:
    """The least and the most that it is likely to have drawn at a moment that no row shows."""
    seen = totals_of(node, gpu)
    series = seen.series.get("power_w")
    known = [mean for mean in (series.means() if series else ()) if mean]
    known += filter(None, [seen.least_power_w, seen.stats.get("power_w", Stat()).peak])
    if not known or seen.gap_s or node.state == RUNNING:  # The totals have not seen it all.
        return 0, max([*known, gpu.power_default_w or 0]) or counter.most_w(gpu, seen)
    return min(known), max(known)


def curve_of(node: Summary, gpu: GpuRecord, its: Rows | None, until_s: float) -> Curve | None:
    """With no rows it goes by the totals. A running job's is carried on to `until_s`."""
    if not gpu.energy:
        return None
    seen = totals_of(node, gpu)
    start, end = span(node, gpu, seen, is_counted(gpu))
    if not gpu.energy.missing_s:
        end = max(node.duration_s or 0, until_s if node.state == RUNNING else 0)
    low_w, high_w = range_w(node, gpu)
    beside_w = counter.beside_the_board_w(gpu, seen) if is_counted(gpu) else 0
    if its and (watts := its.samples.watts):
        is_mean = seen.power_is_mean or bool(_GIVES_MEANS.search(gpu.name))
        samples = Samples(its.samples.times, [w + beside_w for w in watts], its.samples.utils)
        extremes = min(low_w, *watts) + beside_w, max(high_w, *watts) + beside_w
        shape = power_shape.from_samples(samples, is_mean, start, end, extremes)
    elif end > 0:
        series = seen.series.get("power_w")
        if series and series.width_s > 0 and any(means := series.means()):
            levels = [mean and mean + beside_w for mean in means]
            shape = power_shape.from_means(levels, series.width_s, end, high_w - low_w)
        else:
            mean_w = gpu.energy.joules / (node.duration_s or end)
            spread_w = max(mean_w, high_w)
            shape = Shape([0, end], [mean_w], [spread_w], [(spread_w * end / 2) ** 2])
    else:
        return None
    readings = _readings(node, gpu, its) if is_counted(gpu) else []
    if readings and not node.has_whole_meter(gpu):  # They have a neighbour's work in them.
        readings = [(start, 0), (end, gpu.energy.counter_j or 0)]
    curve = Curve(shape, readings)
    if gpu.energy.scope == "share":
        curve.share(gpu.energy.joules)
    return curve


def _readings(node: Summary, gpu: GpuRecord, its: Rows | None) -> list[Reading]:
    """Root's own: those of the Prolog, the sampler and the Epilog."""
    seen = totals_of(node, gpu)
    start_mj, start_s = counter.start(gpu, seen)
    found = [] if start_mj is None else [(start_s, start_mj / 1000)]
    found += its.readings if its else []
    if seen.counter_mj is not None and seen.counter_s:
        found.append((seen.counter_s, seen.counter_mj / 1000))
    if gpu.energy_end_mj is not None and not gpu.late_end_s:
        found.append((node.duration_s or 0, gpu.energy_end_mj / 1000))
    rising: list[Reading] = []
    for reading in sorted(found):
        if not rising or reading[1] >= rising[-1][1]:
            rising.append(reading)
    return rising


def total(curves: Sequence[tuple[float, Curve]]) -> Shape:
    """The sum of curves that each come with the time of their node's Prolog."""
    changes: dict[float, float] = {}  # of the watts
    for zero, curve in curves:
        before, edges = 0.0, curve.shape.edges
        joules = [curve.at(time) * curve.own_part for time in edges]
        for start, end, low, high in zip(edges, edges[1:], joules, joules[1:]):
            watts = (high - low) / (end - start)
            changes[zero + start] = changes.get(zero + start, 0) + watts - before
            before = watts
        changes[zero + edges[-1]] = changes.get(zero + edges[-1], 0) - before
    times, levels = sorted(changes), [0.0]
    for time in times[:-1]:
        levels.append(levels[-1] + changes[time])
    return Shape(times, levels[1:], [], [])
