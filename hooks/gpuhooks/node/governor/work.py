"""What is known of one kind of work: how it runs at the reference, and at each clock tried."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpuhooks.node.governor.choice import Point
from gpuhooks.node.governor.progress import LEAST, Sample, telling

_SAME = 0.12  # Rates that differ by more are those of other work.
_MEMORY = 12  # windows, after which the oldest fade
_MAX_CLOCKS = 24
_LEAST_SCATTER, _UNSTEADY = 0.003, 0.04
_AGREE = 0.07  # On A100s a GPU's two counters were seen this far apart, over whole runs.


def _towards(means: Sequence[float], new: Sequence[float], count: int) -> list[float]:
    return [mean + (value - mean) / min(count, _MEMORY) for mean, value in zip(means, new)]


class _Tried:
    def __init__(self, signals: int) -> None:
        self.speeds, self.power, self.windows = [0.0] * signals, 0.0, 0  # parts of the reference's


class Work:
    def __init__(self, first: Sample, others_slowdown: float) -> None:
        """`others_slowdown` is the most by which the job's other nodes may be holding it back."""
        self._signals, self._busy = telling(first.rates), first.busy
        self._others = others_slowdown
        self._means, self._peak = list(first.rates), [0.0] * len(first.rates)
        self._noise, self._variance = list(first.noise), 0.0
        self.power_w, self.clock_mhz = first.power_w, first.clock_mhz
        self.references, self.seconds = 1, 0.0
        self.best: int | None = None  # the clock that was last chosen for it
        self.suspects: dict[int, float] = {}  # the speed at each clock that has had one strike
        self.cliffs: set[int] = set()  # the clocks that have had two
        self._tried: dict[int, _Tried] = {}

    def reference(self) -> Point:
        return Point(self.clock_mhz, 1, 0, self.power_w)

    @property
    def scatter(self) -> float:
        """Of the speed, from one window to the next."""
        return max(math.sqrt(self._variance), _LEAST_SCATTER)

    @property
    def is_steady(self) -> bool:
        return self.scatter <= _UNSTEADY

    def speeds(self, sample: Sample) -> list[float]:
        """By each counter that is large enough, as a part of the speed at the reference."""
        # Were a reference slowed by another node, each would take its own next step to be free.
        return [sample.rates[at] / max(self._means[at], self._peak[at]) for at in self._signals]

    def is_like(self, sample: Sample, slowest: float = 1.0) -> bool:
        """Whether this could be the same work, at a clock that leaves it this part of its speed."""
        speeds, low = self.speeds(sample), (slowest - self._others) * (1 - _SAME)
        others = (
            pair
            for at, pair in enumerate(zip(sample.rates, self._means))
            if at not in self._signals
        )
        return (
            sample.busy == self._busy
            and all(low <= speed <= 1 + _SAME for speed in speeds)
            and all(rate < mean + LEAST for rate, mean in others)
        )

    def is_reference(self, window: Sample) -> bool:
        """A new power limit leaves the counters of some work as they were, but not its curve."""
        pairs = (window.power_w, self.power_w), (window.clock_mhz, self.clock_mhz)
        is_as_before = all(abs(new / old - 1) <= _SAME + self._others for new, old in pairs)
        return is_as_before and self.is_like(window)

    def has_left(self, sample: Sample, mhz: int, *, is_tick: bool) -> bool:
        """Whether the work no longer runs at a clock as it has done so far."""
        tried = self._tried.get(mhz)
        expected = tried.speeds if tried else [1.0] * len(self._signals)
        slack = 0 if tried else 1 - min(1, mhz / self.clock_mhz)
        for at, speed, usual in zip(self._signals, self.speeds(sample), expected):
            noise = self._noise[at] / self._means[at] if is_tick else self.scatter
            limit = max(4 * noise, _SAME if is_tick else _SAME / 3)
            if not usual - slack - limit <= speed <= usual + limit:
                return True
        return not (is_tick or self.is_like(sample, min(mhz / self.clock_mhz, *expected)))

    def add_reference(self, window: Sample) -> bool:
        """Return whether the work has kept its speed, so that the windows before this count."""
        offs = [window.rates[at] / self._means[at] - 1 for at in self._signals]
        has_kept = self.references < 3 or max(map(abs, offs)) <= max(4 * self.scatter, 0.02)
        square = sum(off * off for off in offs) / len(offs)
        self.references += 1
        (self._variance,) = _towards([self._variance], [square], self.references - 1)
        count = self.references if has_kept else 1
        self._means = _towards(self._means, window.rates, count)
        self._noise = _towards(self._noise, window.noise, self.references)
        seen = _towards([self.power_w, self.clock_mhz], [window.power_w, window.clock_mhz], count)
        self.power_w, self.clock_mhz = seen
        if self._others and has_kept and self.references >= 3:
            sure = 1 - self.scatter / math.sqrt(min(self.references, _MEMORY))
            self._peak = [max(peak, sure * mean) for peak, mean in zip(self._peak, self._means)]
        return has_kept

    def add(self, mhz: int, window: Sample) -> None:
        if mhz not in self._tried and len(self._tried) >= _MAX_CLOCKS:
            del self._tried[min(self._tried, key=lambda each: self._tried[each].windows)]
        tried = self._tried.setdefault(mhz, _Tried(len(self._signals)))
        tried.windows += 1
        self.suspects.pop(mhz, None)
        tried.speeds = _towards(tried.speeds, self.speeds(window), tried.windows)
        (tried.power,) = _towards([tried.power], [window.power_w / self.power_w], tried.windows)

    def strike(self, mhz: int, sample: Sample) -> None:
        """It ran slower than its clock explains. Once may be a pause, and twice is the clock."""
        if mhz in self.suspects:
            self.add(mhz, sample)
            self.cliffs.add(mhz)
        elif mhz not in self._tried:
            self.suspects[mhz] = max(self.speeds(sample))

    def speed_in(self, window: Sample, mhz: int) -> float:
        """By the counter that has been the slowest. The least of a noisy few would be too low."""
        speeds = self.speeds(window)
        usual = self._tried[mhz].speeds if mhz in self._tried else speeds
        return speeds[usual.index(min(usual))]

    def curve(self) -> list[Point]:
        """From the highest clock down."""
        points = []
        for mhz, tried in sorted(self._tried.items(), reverse=True):
            counts = min(tried.windows, _MEMORY), min(self.references, _MEMORY)
            error = self.scatter * math.sqrt(sum(1 / count for count in counts))
            speeds = dict(zip(self._signals, tried.speeds))
            apart = (abs(speed - speeds.get(at ^ 1, speed)) for at, speed in speeds.items())
            agrees = max(apart) <= _AGREE + 2 * error
            time = 1 / max(min(tried.speeds), 0.01)
            points.append(
                Point(mhz, time, error, tried.power * self.power_w, tried.windows, agrees)
            )
        return points
