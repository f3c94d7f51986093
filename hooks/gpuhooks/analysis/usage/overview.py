"""What the page of `gpuhooks usage --html` shows: one period, grouped in several ways."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpuhooks.analysis.tariff import Tariff
from gpuhooks.analysis.usage import lines, sums
from gpuhooks.analysis.usage.figures import Figures
from gpuhooks.analysis.usage.ledgers import Ledgers
from gpuhooks.analysis.usage.query import UsageQuery
from gpuhooks.analysis.usage.sums import UsageReport

_ROWS = 15
_MOST_DAYS_S = 100 * 86400  # a longer period is shown by month
_SORTS = {
    "user": "unused", "job": "unused", "account": "hours", "partition": "hours", "qos": "hours",
    "model": "hours", "profile": "hours", "clock": "hours",
}  # fmt: skip


@dataclass(frozen=True)
class Overview:
    """Every report in it has the same period, filters and total."""

    query: UsageQuery
    total: Figures
    over_time: UsageReport  # By `day` or `month`, in order. Those with no job have no row.
    by: dict[str, UsageReport]  # By the keys of _SORTS.
    asked: UsageReport | None  # What `--by` names, if it was given.


def overview(
    ledgers: Ledgers, query: UsageQuery, tariff: Tariff, warn: Callable[[str], None]
) -> Overview:
    """The query's `by` may be empty. Its limit is that of each table."""
    period = query.period
    step = "month" if (period.until or time.time()) - period.since > _MOST_DAYS_S else "day"
    query = replace(query, limit=_ROWS if query.limit is None else query.limit)
    records = lines.load(ledgers, query, {*query.by, *_SORTS, step}, tariff, warn)
    total = sums.total_of(records)

    def report(its: UsageQuery) -> UsageReport:
        return sums.report_of(records, its, tariff, total)

    return Overview(
        query=query,
        total=total,
        over_time=report(replace(query, by=[step], sort="name", limit=0)),
        by={name: report(replace(query, by=[name], sort=sort)) for name, sort in _SORTS.items()},
        asked=report(query) if query.by else None,
    )
