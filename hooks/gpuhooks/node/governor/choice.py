"""The decision: which clock of a measured curve takes the least energy within the bound."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuhooks.system.data import dataclass

_WORTH = 0.01  # A smaller saving is within the error of the readings.
_WORTH_MOVING = 0.003
_PAST_THE_LEAST = 0.03


@dataclass(frozen=True)
class Point:
    mhz: float
    time: float  # that the same work takes, where the reference has 1
    error: float  # the standard error of that
    power_w: float
    windows: int = 0
    agrees: bool = True  # the counters do

    def energy(self, host_w: float) -> float:
        return (self.power_w + host_w) * self.time


def choose(
    reference: Point,
    curve: Sequence[Point],
    clocks_mhz: Sequence[int],
    bound: float,
    host_w: float,
    held_mhz: int | None,
) -> int | None:
    """None is the reference. `curve` goes from the highest clock down, and is not extended."""
    energies = {
        int(point.mhz): point.energy(host_w) / reference.energy(host_w)
        for point in _between(reference, curve, clocks_mhz)
        if point.time + point.error / 2 <= 1 + bound
    }
    best = min(energies, key=energies.__getitem__, default=None)
    if best is None or energies[best] > 1 - _WORTH:
        return None
    is_as_good = held_mhz in energies and energies[held_mhz] <= energies[best] + _WORTH_MOVING
    return held_mhz if is_as_good else best


def _between(
    reference: Point, curve: Sequence[Point], clocks_mhz: Sequence[int]
) -> Iterator[Point]:
    """Time is convex in the clock's period, so a straight line errs on the safe side."""
    above = reference
    for below in (point for point in curve if point.mhz < reference.mhz):
        if not below.agrees:
            return
        # Nothing runs faster for a lower clock, beyond what chance explains.
        time = max(below.time, above.time - 2 * above.error)
        for mhz in (mhz for mhz in clocks_mhz if below.mhz <= mhz < above.mhz):
            part = (1 / mhz - 1 / above.mhz) / (1 / below.mhz - 1 / above.mhz)
            yield Point(
                mhz,
                above.time + part * (time - above.time),
                above.error + part * (below.error - above.error),
                above.power_w + part * (below.power_w - above.power_w),
            )
        above = Point(below.mhz, time, below.error, below.power_w)


def is_worth_trying(
    mhz: int, reference: Point, curve: Sequence[Point], bound: float, host_w: float
) -> bool:
    """Not if a higher clock is known to be too slow, or to be past the least energy."""
    above = [reference, *(point for point in curve if mhz < point.mhz < reference.mhz)]
    least = min(point.energy(host_w) for point in above)
    return mhz < reference.mhz * (1 - _WORTH) and all(
        point.agrees
        and point.time - point.error <= 1 + bound
        and (point.energy(host_w) <= least * (1 + _PAST_THE_LEAST) or point is not above[-1])
        for point in above
    )


def slowest(mhz: int, reference: Point, curve: Sequence[Point]) -> float:
    """The least part of its speed that work keeps: it can't lose more than the clock does."""
    above = [reference, *(point for point in curve if mhz <= point.mhz < reference.mhz)]
    return min(1, mhz / above[-1].mhz / above[-1].time)
