"""The stretch of time that a question to the ledger is about."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass

QUARTER_S = 900  # every time zone's day begins on a quarter of an hour


@dataclass(frozen=True)
class Period:
    """A record belongs to the period in which it ended. Both ends are Unix times."""

    since: float
    until: float | None = None  # None is now.

    def __str__(self) -> str:
        return f"from {_minute(self.since)} to {_minute(self.until)}"


def first_of_each(times: Iterable[float], form: str) -> list[tuple[float, str]]:
    """By the same local time as `--since`. DuckDB has its own idea of the time zone."""
    dates = itertools.groupby(times, lambda at: time.strftime(form, time.localtime(at)))
    return [(next(its), date) for date, its in dates]


def _minute(unix_time: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(unix_time))
