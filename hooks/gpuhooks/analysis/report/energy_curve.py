"""One GPU's energy between any two moments, and its error.

The counter's readings say how much was drawn, and the power samples when, between two readings.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Sequence

from gpuhooks.analysis.report.power_shape import MEAN_S, Shape

Span = tuple[float, float]
Reading = tuple[float, float]  # a time, and the counter's joules
UPDATE_S = 0.1  # The driver renews the counter this often, so a reading is up to this old.
_SENSOR = 0.05  # the error of power samples that no counter checks
_SPLIT = 0.1  # the error of a job's share of a GPU
_MISSED = 1.25  # Samples miss more than the counter shows, since some of it cancels.
_UNTIMED_S = 2.0  # A busy node reads the counter and the clock up to this far apart.


class Curve:
    def __init__(self, shape: Shape, readings: Sequence[Reading] = ()) -> None:
        """`readings` are root's own, in their order."""
        self.shape, self.own_part = shape, 1.0
        self._job_j: float | None = None
        self._pin(readings)

    def _pin(self, readings: Iterable[Reading]) -> None:
        by_time = dict(readings)
        self._times = sorted(by_time)
        self._counted = [by_time[time] for time in self._times]
        self._sampled = [self.shape.at(time) for time in self._times]

    def add_marked(self, readings: Sequence[Reading], least_w: float, most_w: float) -> int:
        """Take those of the job's own readings that root's allow. Return how many are left out."""
        own = list(zip(self._times, self._counted))
        if not own:  # The counter is not believed, whoever reads it.
            return 0

        def may_follow(before: Reading, after: Reading, slack_s: float) -> bool:
            seconds, joules = after[0] - before[0], after[1] - before[1]
            return least_w * seconds - most_w * slack_s <= joules <= most_w * (seconds + slack_s)

        taken: list[Reading] = []
        for reading in sorted(readings):
            at = bisect.bisect(own, reading)
            if (
                all(may_follow(other, reading, _UNTIMED_S) for other in own[max(0, at - 1) : at])
                and all(may_follow(reading, other, _UNTIMED_S) for other in own[at : at + 1])
                and all(may_follow(other, reading, 3 * UPDATE_S) for other in taken[-1:])
                and self._fits_samples(reading, own[max(0, at - 1)][0])
            ):
                taken.append(reading)
        self._pin([*own, *taken])
        return len(readings) - len(taken)

    def _fits_samples(self, reading: Reading, since: float) -> bool:
        """Only samples that miss nothing can tell. `since` is the time of root's last reading."""
        time, joules = reading
        if not self.shape.is_seen_whole(since, time):
            return True
        allowed_j = 3 * self._error_j([(since, time)]) + self.shape.highest_w(time) * MEAN_S
        return abs(joules - self.at(time)) <= allowed_j

    def share(self, job_j: float) -> None:
        """Of all that the GPU drew, only so much was this job's."""
        self._job_j = job_j
        self._whole_j = self._drawn_j([(self.shape.edges[0], self.shape.edges[-1])])
        self.own_part = job_j / (self._whole_j or 1)

    @property
    def is_counted(self) -> bool:
        return bool(self._times)

    def at(self, time: float) -> float:
        sampled, after = self.shape.at(time), bisect.bisect_right(self._times, time)
        if not self._times:
            return sampled
        if after in (0, len(self._times)):
            nearest = -1 if after else 0
            return self._counted[nearest] + sampled - self._sampled[nearest]
        since_j = sampled - self._sampled[after - 1]
        part = self._part(after, self._times[after - 1], time)
        return self._counted[after - 1] + since_j + part * self._missed_j(after)

    def _missed_j(self, after: int) -> float:
        """What the counter has and the samples lack, between this reading and the one before."""
        counted, sampled = (j[after] - j[after - 1] for j in (self._counted, self._sampled))
        return counted - sampled

    def _part(self, after: int, start: float, end: float) -> float:
        """How much of what the samples missed belongs between these two moments."""
        shape, (first, last) = self.shape, self._times[after - 1 : after + 1]
        if shape.has_gap(first, last):
            return shape.variance(start, end) / shape.variance(first, last)
        if whole_j := self._sampled[after] - self._sampled[after - 1]:
            return (self.shape.at(end) - self.shape.at(start)) / whole_j
        return (end - start) / (self._times[after] - self._times[after - 1])

    def _drawn_j(self, spans: Iterable[Span], shift_s: float = 0) -> float:
        return max(
            0, sum(self.at(end + shift_s) - self.at(start + shift_s) for start, end in spans)
        )

    def measure(self, spans: Sequence[Span], offset_s: float = 0) -> tuple[float, float]:
        """The joules and their error. The spans' clock may be `offset_s` from this GPU's."""
        joules = self._drawn_j(spans)
        error_j = self._error_j(spans)
        if offset_s:
            error_j += max(abs(self._drawn_j(spans, by) - joules) for by in (-offset_s, offset_s))
        if self._job_j is None:
            return joules, error_j
        # No row says when the job used its share: it may be all within the spans, or all outside.
        own_j = joules * self.own_part
        least_j = max(0, self._job_j - (self._whole_j - joules) - error_j)
        most_j = min(self._job_j, joules + error_j)
        return own_j, max(own_j - least_j, most_j - own_j) + _SPLIT * own_j

    def _error_j(self, spans: Sequence[Span]) -> float:
        """What may be the same in every span adds up, and what is chance adds as squares."""
        shape = self.shape
        variance = steady_j = lag_j = lag_variance = most_lag_j = 0.0
        for start, end in spans:
            for after, first, last in self._open_parts(start, end):
                its_variance, its_steady_j = self._between_readings(after, first, last)
                variance, steady_j = variance + its_variance, steady_j + its_steady_j
            doubts = [self._doubt_j(start), self._doubt_j(end)]
            high = [shape.highest_w(start), shape.highest_w(end)]
            # The edges of a very short span lie in one bin, and err together.
            doubt_j = min(math.hypot(*doubts), 4 * max(doubts) * (end - start))
            variance += (doubt_j / 2) ** 2
            # The counter puts the last moments before a mark on its other side.
            before = [shape.at(time) - shape.at(time - UPDATE_S) for time in (start, end)]
            lag_j += (before[0] - before[1]) / 2
            lag_variance += (UPDATE_S * math.hypot(*high)) ** 2 / 12
            most_lag_j += UPDATE_S * max(high)
        lag_j = min(most_lag_j, abs(lag_j) + 2 * math.sqrt(lag_variance))
        return math.hypot(2 * math.sqrt(variance), steady_j, lag_j)

    def _open_parts(self, start: float, end: float) -> list[tuple[int, float, float]]:
        """The ends of a span that lie outside its first and last reading."""
        first, last = (bisect.bisect_right(self._times, time) for time in (start, end))
        if first == last:
            return [(first, start, end)]
        return [(first, start, self._times[first]), (last, self._times[last - 1], end)]

    def _between_readings(self, after: int, start: float, end: float) -> tuple[float, float]:
        """A variance, and an error that does not average out."""
        shape = self.shape
        inside = shape.variance(start, end)
        if after in (0, len(self._times)):
            return inside, _SENSOR * (shape.at(end) - shape.at(start))
        part, (first, last) = self._part(after, start, end), self._times[after - 1 : after + 1]
        outside = max(0, shape.variance(first, last) - inside)
        missed_j = abs(self._missed_j(after))
        if shape.has_gap(first, last):
            steady_j = 2 * missed_j * part * (1 - part)
        elif shape.is_seen_whole(first, last):
            steady_j = missed_j * part * (1 - part)
        else:  # A load with the samples' own period hides between them, all in one place.
            room_j = shape.peak_w * min(end - start, last - first - (end - start)) / 2
            steady_j = min(_MISSED * missed_j * max(part, 1 - part), room_j)
        return inside * (1 - part) ** 2 + outside * part**2, steady_j

    def _doubt_j(self, time: float) -> float:
        at = bisect.bisect_right(self._times, time)
        away_s = min(
            (abs(time - t) for t in self._times[max(0, at - 1) : at + 1]), default=math.inf
        )
        return min(self.shape.doubt_j(time), away_s * self.shape.highest_w(time))
