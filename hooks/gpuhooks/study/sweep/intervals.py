"""Means with Student's confidence interval. SciPy would be a large dependency for one function."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from statistics import fmean, stdev

CONFIDENCE = 0.95


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """The interval is the mean, give or take the margin. One value has none."""
    if len(values) < 2:
        return values[0], None
    return fmean(values), student_t(len(values) - 1) * stdev(values) / math.sqrt(len(values))


@functools.cache
def student_t(freedom: int) -> float:
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _within(middle, freedom) < CONFIDENCE else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def _within(angle: float, freedom: int) -> float:
    """The chance that |t| < sqrt(freedom) * tan(angle), which has a finite series."""
    odd = freedom % 2
    total, term = 0.0, math.cos(angle) ** odd
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total
