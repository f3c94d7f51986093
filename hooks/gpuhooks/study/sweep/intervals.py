"""Means with Student's confidence interval. SciPy would be a large dependency for one function."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from statistics import fmean, stdev

CONFIDENCE = 0.95
_MAX_MARGIN = 100  # of a logarithm, so that its power is still a number


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """The interval is the mean, give or take the margin. One value has none."""
    if len(values) < 2:
        return values[0], None
    return fmean(values), student_t(len(values) - 1) * stdev(values) / math.sqrt(len(values))


def change_interval(
    values: Sequence[float], reference: Sequence[float], bias: float = 0
) -> tuple[float, float] | tuple[None, None]:
    """By how many percent the one mean is above the other, at least and at most.

    This is Welch's interval for the logarithm of their ratio. Its degrees of freedom are rounded
    down: with two or three runs the exact ones cover too little. `bias` bounds the relative
    error of the ratio that is the same in every run, and that their scatter therefore can't show.
    """
    both = (values, reference)
    if min(map(len, both)) < 2:
        return None, None
    variances = [(stdev(each) / fmean(each)) ** 2 / len(each) for each in both]
    margin = 0.0
    if total := sum(variances):
        freedom = 1 / sum((v / total) ** 2 / (len(each) - 1) for v, each in zip(variances, both))
        margin = student_t(math.floor(freedom + 1e-9)) * math.sqrt(total)
    ratio, margin = fmean(values) / fmean(reference), min(math.hypot(margin, bias), _MAX_MARGIN)
    return 100 * (ratio * math.exp(-margin) - 1), 100 * (ratio * math.exp(margin) - 1)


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
