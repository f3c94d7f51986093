"""When a GPU drew its energy, as its power samples tell it, and how much they leave open."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

MEAN_S = 1.0  # what a mean reading covers, up to the moment at which it is read
_STEADY_PCT = 95  # A GPU that is less busy than this, and not at rest, works in bursts.
_RESTING_PART = 0.15  # of the way from its least power to its most
_NEARBY = 15  # samples on each side, from which the noise of a reading is judged
_HIDDEN_S = 12.0  # Between samples this far apart, the GPU may have done anything.


def interpolate(times: Sequence[float], values: Sequence[float], time: float) -> float:
    after = bisect.bisect_right(times, time)
    if after in (0, len(times)):
        return values[-1 if after else 0]
    start, low = times[after - 1], values[after - 1]
    return low + (values[after] - low) * (time - start) / (times[after] - start)


@dataclass
class Samples:
    """One GPU's rows that have a power, at seconds since its node's Prolog."""

    times: list[float] = field(default_factory=list)
    watts: list[float] = field(default_factory=list)
    utils: list[float] = field(default_factory=list)


class Shape:
    """The time is cut into bins, each with its mean power."""

    def __init__(
        self,
        edges: list[float],
        watts: list[float],
        spreads: list[float],  # By how many watts the power may vary within each bin.
        variances: list[float],  # of each bin's joules
        steps: Sequence[bool] = (),  # Which bins were measured whole, as their neighbours were.
        peak_w: float = 0,
    ) -> None:
        self.edges, self._watts, self._spreads = edges, watts, spreads
        self.peak_w = max([peak_w, *watts])
        whole_s = ((b - a) * is_whole for a, b, is_whole in zip(edges, edges[1:], steps))
        self._whole_s = [0.0, *itertools.accumulate(whole_s)] if steps else [0.0] * len(edges)
        self._variances = [0.0, *itertools.accumulate(variances)]
        self.times, self.joules = [edges[0]], [0.0]
        for at, (start, end, mean) in enumerate(zip(edges, edges[1:], watts)):
            before_j = self.joules[-1]
            if steps and steps[at]:
                # A mean between those of its neighbours says when the power went from one to the
                # other. Work begins and ends far more sharply than a straight line would have it.
                before, after = watts[at - 1], watts[at + 1]
                if (before - mean) * (mean - after) > 0:
                    seconds = (end - start) * (mean - after) / (before - after)
                    self.times.append(start + seconds)
                    self.joules.append(before_j + before * seconds)
            self.times.append(end)
            self.joules.append(before_j + mean * (end - start))

    def at(self, time: float) -> float:
        return interpolate(self.times, self.joules, time)

    def variance(self, start: float, end: float) -> float:
        """Of the joules of the bins between two moments."""
        low, high = (interpolate(self.edges, self._variances, time) for time in (start, end))
        return max(0, high - low)

    def is_seen_whole(self, start: float, end: float) -> bool:
        """Whether the samples are means that cover all this time, but for a record's two ends."""
        low, high = (interpolate(self.edges, self._whole_s, time) for time in (start, end))
        return high > low and high - low >= 0.9 * (end - start) - 3 * MEAN_S

    def has_gap(self, start: float, end: float) -> bool:
        """Whether they cover some of this time whole, and leave the rest open."""
        low, high = (interpolate(self.edges, self._whole_s, time) for time in (start, end))
        return high > low and not self.is_seen_whole(start, end) and self.variance(start, end) > 1

    def doubt_j(self, time: float) -> float:
        """How many of a bin's joules may lie on the other side of this moment."""
        at = self._bin(time)
        start, end = self.edges[at : at + 2]
        return self._spreads[at] * math.sqrt(max(0, (time - start) * (end - time))) / 2

    def highest_w(self, time: float) -> float:
        at = self._bin(time)
        within_w = min(self.peak_w, self._watts[at] + self._spreads[at])
        return max(within_w, *self._watts[max(0, at - 1) : at + 2])

    def _bin(self, time: float) -> int:
        return min(max(0, bisect.bisect_right(self.edges, time) - 1), len(self._watts) - 1)


def from_samples(
    samples: Samples, is_mean: bool, start: float, end: float, range_w: tuple[float, float]
) -> Shape:
    """`range_w` is the least and the most that the GPU may have drawn while nobody looked."""
    times, seen_s = samples.times, MEAN_S if is_mean else 0
    kept = [0]
    for at, time in enumerate(times):
        # Means that overlap would only blur each other.
        if at and time - times[kept[-1]] >= 0.95 * seen_s:
            kept.append(at)
    edges = [times[at] for at in kept]
    utils = [samples.utils[at] for at in kept]
    readings = [samples.watts[at] for at in kept]
    if start < edges[0]:
        edges, utils, readings = [start, *edges], [utils[0], *utils], [readings[0], *readings]
    edges.append(max(end, times[-1], edges[-1] + 1e-3))
    utils.append(utils[-1])
    readings.append(samples.watts[-1])
    bins = list(zip(edges, edges[1:]))
    # A mean is the power of half a second ago.
    watts = [interpolate(times, samples.watts, (a + b + seen_s) / 2) for a, b in bins]
    is_whole = [is_mean and b - a < 1.25 * MEAN_S and b <= times[-1] for a, b in bins]
    noise = _noise(readings)
    spreads, variances = [], []
    resting_w = range_w[0] + _RESTING_PART * (range_w[1] - range_w[0])
    for at, ((first, last), mean) in enumerate(zip(bins, watts)):
        near = watts[max(0, at - 1) : at + 2] if is_whole[at] else readings[at : at + 2]
        spread, reach = max(near) - min(near), max(range_w[1] - mean, mean - range_w[0])
        # Utilisation is a glance, and may always fall between two bursts. The power shows them.
        if mean > resting_w and any(pct < _STEADY_PCT for pct in utils[at : at + 2]):
            spread = max(spread, reach * 0.85)
        unseen_s = max(0, last - first - (seen_s if last <= times[-1] else 0))
        hidden = min(1, max(0, unseen_s - MEAN_S) / _HIDDEN_S)
        if last > times[-1] or first < times[0]:  # It has a sample on one side only.
            hidden = min(1, unseen_s / MEAN_S)
        spreads.append(max(spread, 4 * math.sqrt(noise[at]), reach * hidden))
        # A change may have come at any moment of the unseen time.
        variances.append(unseen_s**2 * (spread**2 / 9 + noise[at] + (reach * hidden / 2) ** 2))
    steps = [False, *map(all, zip(is_whole, is_whole[1:], is_whole[2:])), False]
    return Shape(edges, watts, spreads, variances, steps, range_w[1])


def _noise(watts: Sequence[float]) -> list[float]:
    """For each reading, the variance of those nearby. A change that lasts is no noise."""
    spikes = (
        min(abs(mid - before), abs(mid - after)) ** 2 if (mid - before) * (mid - after) > 0 else 0
        for before, mid, after in zip(watts, watts[1:], watts[2:])
    )
    sums = [0.0, 0.0, *itertools.accumulate(spikes)]
    found = []
    for at in range(len(watts)):
        first, last = max(0, at - _NEARBY), min(len(sums) - 1, at + _NEARBY)
        found.append(max(0, 2 * (sums[last] - sums[first]) / (last - first)))
    return found


def from_means(means: Sequence[float | None], width_s: float, end: float, range_w: float) -> Shape:
    """From the few means of power that a record's totals keep, however long its job is."""
    known = [mean for mean in means if mean]
    edges = [at * width_s for at in range(len(means)) if at * width_s < end] + [end]
    watts = [mean or sum(known) / len(known) for mean in means[: len(edges) - 1]]
    # The last may be much wider than what its samples cover.
    unseen_s = [
        min(b - a, MEAN_S + max(0, b - a - width_s)) if mean else b - a
        for mean, a, b in zip(means, edges, edges[1:])
    ]
    variances = [(range_w * seconds / 2) ** 2 for seconds in unseen_s]
    return Shape(edges, watts, [range_w] * len(watts), variances)
