"""What a job may mark: the names of its phases, and its metrics.

This imports little, since the time that `gpuhooks mark` takes counts towards the phase.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from gpuhooks.records import marks
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable


def check_name(name: str) -> None:
    if not marks.is_name(name):
        raise InputError(
            f"'{printable(name, 80)}' is not a name: "
            f"write 1 to {marks.MAX_NAME_CHARS} printable characters"
        )


def parse_metrics(pairs: Iterable[str]) -> dict[str, float]:
    """Each pair is written NAME=NUMBER."""
    metrics: dict[str, float] = {}
    for pair in pairs:
        name, _, text = pair.rpartition("=")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not name or math.isnan(value) or abs(value) > marks.MAX_VALUE:
            raise InputError(f"'{printable(pair, 80)}' is not a metric such as gflops=9120")
        check_name(name)
        if name in metrics:
            raise InputError(f"the metric {name} is given twice")
        metrics[name] = value
    if len(metrics) > marks.MAX_METRICS:
        raise InputError(f"one mark takes up to {marks.MAX_METRICS} metrics: use several")
    return metrics
