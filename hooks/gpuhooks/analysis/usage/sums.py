"""GPU-hours, waste, energy and its price, summed over the ledger."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from gpuhooks.analysis.json_form import JsonObject, fields_of
from gpuhooks.analysis.tariff import Factor, Tariff, steps, value_at
from gpuhooks.analysis.usage import jobs
from gpuhooks.analysis.usage.ledgers import Ledgers, Records
from gpuhooks.analysis.usage.period import Period
from gpuhooks.slurm import hostlist

GROUPS = {
    "user": ("user",),
    "account": ("account",),
    "partition": ("partition",),
    "node": ("node",),
    "cluster": ("cluster",),
    "job": ("job_id", "user", "account"),
}
SORTS = {
    "hours": "gpu_hours",
    "wasted": "wasted_gpu_hours",
    "wasted-pct": "wasted_pct",
    "energy": "energy_kwh",
    "jobs": "jobs",
    "name": None,
}
_SUMMED = (
    "gpu_s",
    "measured_s",
    "wasted_s",
    "unmetered_s",
    "estimated_s",
    "energy_j",
    "estimated_j",
)
_JOB = ", ".join(f'"{column}"' for column in jobs.KEY)
_JOBS = f"count(DISTINCT hash({_JOB}))"
# These are in the order of the fields of Figures, after `jobs`.
_FIGURES = """
    CASE WHEN count(*) > 0 THEN sum(gpu_s) / 3600 ELSE 0 END AS gpu_hours,
    coalesce(sum(measured_s), 0) / 3600 AS measured_gpu_hours,
    CASE WHEN sum(measured_s) > 0 THEN sum(wasted_s) / 3600 END AS wasted_gpu_hours,
    100 * sum(wasted_s) / nullif(sum(measured_s), 0) AS wasted_pct,
    sum(energy_j) / 3.6e6 AS energy_kwh,
    coalesce(sum(unmetered_s), 0) / 3600 AS unmetered_gpu_hours,
    sum(energy_j * {price}) / 3.6e6 AS cost,
    sum(energy_j * {co2}) / 3.6e9 AS co2_kg,
    count(*) FILTER (incomplete) AS incomplete_records,
    coalesce(bool_or(simulated), false) AS simulated,
    unmetered_gpu_hours > 0 AS energy_partial,
    coalesce(sum(if(unconfirmed, gpu_s, estimated_s)), 0) / 3600 AS estimated_gpu_hours,
    coalesce(sum(estimated_j), 0) / 3.6e6 AS estimated_kwh
"""


@dataclass(frozen=True)
class Factors:
    price_per_kwh: float | None
    currency: str
    co2_g_per_kwh: float | None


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
        return [*self.keys, "name"] if "job" in self.by else self.keys


@dataclass
class Figures:
    jobs: int
    gpu_hours: float | None
    measured_gpu_hours: float
    wasted_gpu_hours: float | None
    wasted_pct: float | None
    energy_kwh: float | None
    unmetered_gpu_hours: float
    cost: float | None
    co2_kg: float | None
    incomplete_records: int
    simulated: bool
    energy_partial: bool
    estimated_gpu_hours: float
    estimated_kwh: float

    def to_dict(self) -> JsonObject:
        return {name: round(v, 9) if isinstance(v, float) else v for name, v in vars(self).items()}


@dataclass
class UsageRow:
    labels: dict[str, str | None]  # By the query's `labels`.
    figures: Figures

    def to_dict(self) -> JsonObject:
        return {**self.labels, **self.figures.to_dict()}


@dataclass(frozen=True)
class UsageReport:
    query: UsageQuery
    tariff: Factors
    rows: list[UsageRow]
    total: Figures  # This includes the rows that the limit cut off.
    has_more_rows: bool
    damaged_lines: int
    scope_note: str | None

    def to_dict(self) -> JsonObject:
        return {
            "format": 1,
            **fields_of(self.query.period),
            "by": list(self.query.by),
            **fields_of(self.tariff),
            "damaged_lines": self.damaged_lines,
            "rows": [row.to_dict() for row in self.rows],
            "total": self.total.to_dict(),
        }


def usage(
    ledgers: Ledgers, query: UsageQuery, site: Tariff, warn: Callable[[str], None]
) -> UsageReport:
    # Those of other nodes too, since a job's first node alone knows how long it was suspended.
    records = Records("usage", [folder for _, folder in ledgers.node_folders], query.period)
    records.load(_columns(query), warn)
    jobs.join(records)
    if (nodelist := query.nodelist) is not None:
        nodes = [node for node, _ in ledgers.node_folders if hostlist.contains(nodelist, node)]
        records.query("DELETE FROM records WHERE NOT list_contains(?::VARCHAR[], node)", nodes)
    for column, values in query.only.items():
        unwanted = f'NOT coalesce(list_contains(?, "{column}"), false)'
        records.query(f"DELETE FROM records WHERE {unwanted}", list(values))
    price, co2, labels = site.price_per_kwh, site.co2_g_per_kwh, query.labels
    figures = _FIGURES.format(price=_factor_sql(price), co2=_factor_sql(co2))
    end = query.period.until or time.time()
    tariff = Factors(value_at(price, end - 1), site.currency, value_at(co2, end - 1))
    found = records.query(_rows_sql(query, figures))
    rows = [
        UsageRow(dict(zip(labels, row)), Figures(*row[len(labels) :]))
        for row in found[: query.limit or None]
    ]
    (total,) = records.query(f"SELECT {_JOBS}, {figures} FROM records")
    return UsageReport(
        query=query,
        tariff=tariff,
        rows=rows,
        total=Figures(*total),
        has_more_rows=len(found) > len(rows),
        damaged_lines=records.damaged_lines,
        scope_note=ledgers.scope_note,
    )


def _columns(query: UsageQuery) -> dict[str, str]:
    """What to load. Text that is not needed would take much of the time."""
    texts = dict.fromkeys([*query.labels, *query.only], "VARCHAR")
    return {**jobs.COLUMNS, **texts, **dict.fromkeys(_SUMMED, "DOUBLE"), "incomplete": "BOOLEAN"}


def _factor_sql(factor: Factor) -> str:
    end = "started_at + coalesce(duration_s, 0)"
    cases = (
        f"WHEN {end} >= {max(0, at)} THEN {value}::DOUBLE" for at, value in steps(factor)[::-1]
    )
    return f"CASE {' '.join(cases)} END" if factor else "NULL"


def _rows_sql(query: UsageQuery, figures: str) -> str:
    """It asks for one row more than the limit, to learn whether there are more."""
    keys = ", ".join(f'"{key}"' for key in query.keys)
    if "job" in query.by:
        # Only a job's first node knows its name. Counting in a million groups takes a second.
        selected = f"{keys}, max(name) AS name, 1 AS jobs"
        keys += ', "cluster", reuse'
    else:
        selected = f"{keys}, {_JOBS} AS jobs"
    order = []
    if figure := SORTS[query.sort]:
        order.append(f"{figure} DESC NULLS LAST")
    if query.keys[0] == "job_id":
        order.append("length(job_id)")
    limit = f"LIMIT {query.limit + 1:d}" if query.limit else ""
    return (
        f"SELECT {selected}, {figures} FROM records GROUP BY {keys} "
        f"ORDER BY {', '.join([*order, keys])} {limit}"
    )
