"""A job's speed, from the counters of its GPUs.

The same work takes the same cycles of the tensor and floating-point pipes, and the same traffic to
memory, at any clock. SM activity and utilisation would not do, since they also count waiting.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpuhooks.hardware.readings import Values
from gpuhooks.system.data import dataclass

LEAST = 0.01  # A counter that is below 1 % is too coarse to compare.
_BUSY_PCT = 1


@dataclass(frozen=True)
class Sample:
    """One tick of all the job's GPUs on the node, or the mean of several."""

    rates: tuple[float, ...]  # Two for each GPU: of its pipes, and of its memory. 1 is their peak.
    busy: tuple[bool, ...]
    power_w: float
    clock_mhz: float  # the highest that was seen
    host_w: float | None = None
    noise: tuple[float, ...] = ()  # of a mean: each rate's standard deviation from tick to tick


def sample_of(gpus: Sequence[Values], top_mhz: int, host_w: float | None) -> Sample | None:
    """None if a reading is missing."""
    rates, busy, power_w, clock_mhz = [], [], 0.0, 0.0
    for values in gpus:
        pipe, dram = values.get("pipe_pct"), values.get("dram_pct")
        mhz, watts = values.get("sm_clock_mhz"), values.get("power_w")
        if pipe is None or dram is None or not mhz or not watts:
            return None
        # The clock that was seen: under a power limit it is lower than the one that was set.
        rates += [pipe / 100 * mhz / top_mhz, dram / 100]
        busy.append(max(values.get("util_pct") or 0, pipe, dram) >= _BUSY_PCT)
        power_w, clock_mhz = power_w + watts, max(clock_mhz, mhz * busy[-1])
    return Sample(tuple(rates), tuple(busy), power_w, clock_mhz or top_mhz, host_w)


def mean_of(ticks: Sequence[Sample]) -> Sample:
    count, columns = len(ticks), list(zip(*(tick.rates for tick in ticks)))
    rates = tuple(sum(column) / count for column in columns)
    noise = (
        math.sqrt(sum((rate - mean) ** 2 for rate in column) / max(count - 1, 1))
        for column, mean in zip(columns, rates)
    )
    return Sample(
        rates,
        tuple(map(any, zip(*(tick.busy for tick in ticks)))),
        sum(tick.power_w for tick in ticks) / count,
        sum(tick.clock_mhz for tick in ticks) / count,
        ticks[-1].host_w,
        tuple(noise),
    )


def telling(rates: Sequence[float]) -> list[int]:
    return [at for at, rate in enumerate(rates) if rate >= LEAST]


def is_faint(sample: Sample) -> bool:
    """Whether some GPU has work whose speed no counter tells. It may only be spinning."""
    rates = sample.rates
    return any(busy and max(rates[2 * n : 2 * n + 2]) < LEAST for n, busy in enumerate(sample.busy))
