"""A program as a table gives it: its time, power and activities against the clock."""

from __future__ import annotations

import bisect
from typing import NamedTuple

_SPIN_POWER = 0.3  # of the power above idle, that a rank draws while it waits for the others


class Row(NamedTuple):
    """At one clock. Activities are parts of all cycles, from 0 to 1."""

    clock: float  # as a part of the table's highest, so that any model can play it
    time: float  # as a multiple of that at the highest clock
    power_w: float
    tensor: float
    fp64: float
    fp32: float
    dram: float
    sm: float


WAITING = Row(1, 1, 110, 0, 0, 0, 0, 1)  # for a checkpoint, at any clock


def at(rows: list[Row], clock: float) -> Row:
    """`rows` go up by clock. Below the first, the work follows the clock in full."""
    if clock <= rows[0].clock or len(rows) == 1:
        row, slower = rows[0], rows[0].clock / clock
        return Row(
            clock,
            row.time * slower,
            row.power_w,
            row.tensor,
            row.fp64,
            row.fp32,
            row.dram / slower,
            row.sm,
        )
    place = min(bisect.bisect_left([row.clock for row in rows], clock), len(rows) - 1)
    low, high = rows[place - 1], rows[place]
    part = (clock - low.clock) / (high.clock - low.clock)
    return Row(*(a + part * (b - a) for a, b in zip(low, high)))


def paced(row: Row, pace: float, idle_w: float) -> Row:
    """A rank that works for this part of its time, and spins for the rest, as NCCL does."""
    spin_w = idle_w + _SPIN_POWER * max(0, row.power_w - idle_w)
    tensor, fp64, fp32, dram = (pace * each for each in (row.tensor, row.fp64, row.fp32, row.dram))
    power_w = pace * row.power_w + (1 - pace) * spin_w
    return Row(
        row.clock,
        row.time / max(pace, 1e-9),
        power_w,
        tensor,
        fp64,
        fp32,
        dram,
        pace * row.sm + 1 - pace,
    )
