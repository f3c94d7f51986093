"""A question to `gpuhooks usage`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuhooks.analysis.usage.period import Period

_COLUMNS = (
    "user", "account", "partition", "node", "cluster", "qos", "name", "model", "profile", "clock",
    "month", "day",
)  # fmt: skip
GROUPS = {**{name: (name,) for name in _COLUMNS}, "job": ("job_id", "user", "account")}
SORTS = {
    "hours": "gpu_hours",
    "unused": "least_unused_s",
    "wasted": "wasted_gpu_hours",
    "wasted-pct": "wasted_pct",
    "energy": "energy_kwh",
    "jobs": "jobs",
    "name": None,
}


@dataclass(frozen=True)
class UsageQuery:
    period: Period
    by: Sequence[str]  # These are keys of GROUPS.
    sort: str  # This is a key of SORTS.
    only: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Wanted values, by column.
    nodelist: str | None = None
    limit: int | None = None  # None and 0 give all rows.

    @property
    def keys(self) -> list[str]:
        """The columns whose values make a group."""
        return list(dict.fromkeys(column for group in self.by for column in GROUPS[group]))

    @property
    def labels(self) -> list[str]:
        """The columns that say what a row is of. A job also has its name."""
        return list(dict.fromkeys([*self.keys, "name"])) if "job" in self.by else self.keys
