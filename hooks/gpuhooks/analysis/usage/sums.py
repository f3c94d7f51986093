"""GPU-hours, use, waste, energy and its price, summed over the ledger."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuhooks.analysis.json_form import JsonObject, fields_of
from gpuhooks.analysis.tariff import Factor, Tariff, steps, value_at
from gpuhooks.analysis.usage import figures, job_details, lines
from gpuhooks.analysis.usage.figures import Figures
from gpuhooks.analysis.usage.job_details import JobDetails
from gpuhooks.analysis.usage.ledgers import Ledgers
from gpuhooks.analysis.usage.period import Period
from gpuhooks.analysis.usage.query import SORTS, UsageQuery
from gpuhooks.analysis.usage.records import Records

_JOBS = "count(DISTINCT job) + coalesce(sum(summed_jobs), 0)::BIGINT"
_FIGURES = ", ".join(figures.NAMES)


@dataclass
class UsageRow:
    labels: dict[str, str | None]  # By the query's `labels`.
    figures: Figures
    job: JobDetails | None = None

    def to_dict(self) -> JsonObject:
        return {**self.labels, **self.figures.to_dict(), **(vars(self.job) if self.job else {})}


@dataclass(frozen=True)
class UsageReport:
    query: UsageQuery
    tariff: Tariff
    rows: list[UsageRow]
    total: Figures  # This includes the rows that the limit cut off.
    has_more_rows: bool
    damaged_lines: int
    ledgers: Ledgers

    def to_dict(self) -> JsonObject:
        period, tariff = self.query.period, self.tariff
        return {
            "format": 1,
            **fields_of(period),
            "by": list(self.query.by),
            "scope": self.ledgers.scope,
            "price_per_kwh": _throughout(tariff.price_per_kwh, period),
            "currency": tariff.currency,
            "co2_g_per_kwh": _throughout(tariff.co2_g_per_kwh, period),
            "damaged_lines": self.damaged_lines,
            "rows": [row.to_dict() for row in self.rows],
            "total": self.total.to_dict(),
        }


def _throughout(factor: Factor, period: Period) -> float | None:
    first, until = value_at(factor, period.since), period.until or time.time()
    later = {value for since, value in steps(factor) if period.since < since < until}
    return first if later <= {first} else None


def usage(
    ledgers: Ledgers, query: UsageQuery, tariff: Tariff, warn: Callable[[str], None]
) -> UsageReport:
    records = lines.load(ledgers, query, query.by, tariff, warn)
    return report_of(records, query, tariff, total_of(records))


def total_of(records: Records) -> Figures:
    (row,) = records.query(f"SELECT {_FIGURES} FROM (SELECT {figures.selected(_JOBS)} FROM terms)")
    return Figures(*row)


def report_of(records: Records, query: UsageQuery, tariff: Tariff, total: Figures) -> UsageReport:
    labels, is_by_job = query.labels, "job" in query.by
    found = records.query(_job_rows_sql(query) if is_by_job else _rows_sql(query))
    rows, end = [], len(labels) + len(figures.NAMES)
    for values in found[: query.limit or None]:
        rows.append(row := UsageRow(dict(zip(labels, values)), Figures(*values[len(labels) : end])))
        if is_by_job:
            row.job = job_details.of(row.labels["job_id"], values[end])
            row.labels["job_id"] = values[end]["sacct_id"] or row.job.job_id_raw
    has_more_rows = len(found) > len(rows)
    return UsageReport(
        query, tariff, rows, total, has_more_rows, records.damaged_lines, records.ledgers
    )


def _rows_sql(query: UsageQuery) -> str:
    keys = _listed(query.keys)
    groups = f"SELECT {keys}, {figures.selected(_JOBS)} FROM terms GROUP BY {keys}"
    return f"SELECT {keys}, {_FIGURES} FROM ({groups}) {_first(query, keys)}"


def _job_rows_sql(query: UsageQuery) -> str:
    keys = _listed(list(dict.fromkeys([*query.keys, "cluster", "reuse"])))
    name = "" if "name" in query.keys else "max(name) AS name,"
    # Counting the jobs in a million groups takes a second.
    groups = f"SELECT {keys}, {name} {figures.selected('1')}, {job_details.SQL} AS job FROM lines"
    # So does working out all their figures, so the first are found by the one that they sort by.
    first = f"SELECT job_id FROM ({groups} GROUP BY {keys}) {_first(query, keys)}"
    groups += f" WHERE job_id IN ({first})" if query.limit else ""
    return (
        f"SELECT {_listed(query.labels)}, {_FIGURES}, job "
        f"FROM ({groups} GROUP BY {keys}) {_first(query, keys)}"
    )


def _listed(columns: list[str]) -> str:
    return ", ".join(f'"{column}"' for column in columns)


def _first(query: UsageQuery, keys: str) -> str:
    """It asks for one row more than the limit, to learn whether there are more."""
    order = []
    if figure := SORTS[query.sort]:
        order.append(f"{figure} DESC NULLS LAST")
    if query.keys[0] in ("job_id", "clock"):  # They are numbers, as text.
        order.append(f"length({query.keys[0]})")
    limit = f"LIMIT {query.limit + 1:d}" if query.limit else ""
    return f"ORDER BY {', '.join([*order, keys])} {limit}"
