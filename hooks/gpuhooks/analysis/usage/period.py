"""The stretch of time that a question to the ledger is about."""

from __future__ import annotations

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Period:
    """A record belongs to the period in which it ended. Both ends are Unix times."""

    since: float
    until: float | None = None  # None is now.

    def __str__(self) -> str:
        return f"from {_minute(self.since)} to {_minute(self.until)}"


def _minute(unix_time: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(unix_time))
