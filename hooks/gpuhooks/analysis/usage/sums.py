"""GPU-hours, waste, energy and its price, summed over the ledger."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gpuhooks.analysis.usage.ledgers import Records, Row

GROUPS = {
    "user": ("user",),
    "account": ("account",),
    "partition": ("partition",),
    "node": ("node",),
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
_SUMMED = ("gpu_s", "measured_s", "wasted_s", "unmetered_s", "energy_j")
_JOBS = 'count(DISTINCT hash(job_id, "user"))'
_FIGURES = """
    CASE WHEN count(*) > 0 THEN sum(gpu_s) / 3600 ELSE 0 END AS gpu_hours,
    coalesce(sum(measured_s), 0) / 3600 AS measured_gpu_hours,
    CASE WHEN sum(measured_s) > 0 THEN sum(wasted_s) / 3600 END AS wasted_gpu_hours,
    100 * sum(wasted_s) / nullif(sum(measured_s), 0) AS wasted_pct,
    sum(energy_j) / 3.6e6 AS energy_kwh,
    coalesce(sum(unmetered_s), 0) / 3600 AS unmetered_gpu_hours,
    energy_kwh * $1::DOUBLE AS cost,
    energy_kwh * $2::DOUBLE / 1000 AS co2_kg,
    count(*) FILTER (incomplete) AS incomplete_records,
    coalesce(bool_or(simulated), false) AS simulated
"""


def keys_of(by: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(column for group in by for column in GROUPS[group]))


def columns(by: Sequence[str], only: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """What to load: text that is not needed is much of the time."""
    texts = ["user", *keys_of(by), *only, *(["name"] if "job" in by else [])]
    sums = dict.fromkeys(_SUMMED, "DOUBLE")
    return {**dict.fromkeys(texts, "VARCHAR"), **sums, "incomplete": "BOOLEAN"}


def usage(
    records: Records,
    by: Sequence[str],
    only: Mapping[str, Sequence[str]],
    *,
    sort: str,
    limit: int | None,
    factors: tuple[float | None, float | None],
) -> tuple[list[Row], Row]:
    """The groups' rows, and the total. The factors are a kWh's price and its grams of CO2."""
    for column, values in only.items():
        unwanted = f'NOT coalesce(list_contains(?, "{column}"), false)'
        records.query(f"DELETE FROM records WHERE {unwanted}", list(values))
    keys = keys_of(by)
    listed = ", ".join(f'"{key}"' for key in keys)
    named = "max(name) AS name, " * ("job" in by)  # only nodes that ran a task know it
    order = [f"{SORTS[sort]} DESC NULLS LAST"] * bool(SORTS[sort])
    order += ["length(job_id)"] * (keys[0] == "job_id")
    jobs = "1" if "job" in by else _JOBS  # counting within a million groups takes a second
    rows = records.query(
        f"SELECT {listed}, {named} {jobs} AS jobs, {_FIGURES} FROM records GROUP BY {listed} "
        f"ORDER BY {', '.join([*order, listed])} {'' if limit is None else f'LIMIT {limit:d}'}",
        *factors,
    )
    return rows, records.query(f"SELECT {_JOBS} AS jobs, {_FIGURES} FROM records", *factors)[0]
