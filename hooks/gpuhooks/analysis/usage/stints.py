"""What each GPU did under each set of limits, by the ledger."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gpuhooks.analysis.usage import days
from gpuhooks.analysis.usage.cache import Cache
from gpuhooks.analysis.usage.records import Reading, Records

_COLUMNS = {
    "gpus": 'STRUCT(uuid VARCHAR, "index" INTEGER, model VARCHAR, limits VARCHAR, '
    "sampled_s DOUBLE, loaded_s DOUBLE, clock_mhz DOUBLE, temp_c DOUBLE, slowed_s DOUBLE, "
    "capped_s DOUBLE, faults VARCHAR[], restore_failed BOOLEAN)[]"
}
_OF_LINES = """
    SELECT node, uuid, model, simulated, limits, arg_max("index", started_at) AS "index",
        max(started_at) FILTER ("index" IS NOT NULL) AS index_at,
        max(started_at) AS last_at, count(*) AS jobs,
        sum(sampled_s) AS sampled_s, sum(loaded_s) AS loaded_s,
        sum(clock_mhz * loaded_s) AS mhz_s, sum(loaded_s) FILTER (clock_mhz IS NOT NULL) AS clock_s,
        sum(temp_c * loaded_s) AS celsius_s, sum(loaded_s) FILTER (temp_c IS NOT NULL) AS temp_s,
        sum(slowed_s) AS slowed_s, sum(capped_s) AS capped_s,
        count(*) FILTER (len(faults) > 0) AS faults,
        count(*) FILTER (restore_failed) AS failed_restores,
        arg_max('job ' || job_id || ': ' || faults[1], started_at) AS last_fault,
        max(started_at) FILTER (len(faults) > 0) AS last_fault_at
    FROM (
        SELECT node, job_id, started_at, coalesce(simulated, false) AS simulated,
            unnest(gpus, recursive := true)
        FROM records
    )
    WHERE uuid IS NOT NULL
    GROUP BY node, uuid, model, simulated, limits
"""
# It adds up rows of the query above. The columns are in the order of the fields of Stint.
_STINTS = """
    SELECT node, uuid, model, simulated, limits, arg_max("index", index_at), max(last_at),
        sum(jobs), coalesce(sum(sampled_s), 0), coalesce(sum(loaded_s), 0),
        sum(mhz_s) / nullif(sum(clock_s), 0), sum(celsius_s) / nullif(sum(temp_s), 0),
        coalesce(sum(slowed_s), 0), coalesce(sum(capped_s), 0), sum(faults), sum(failed_restores),
        arg_max(last_fault, last_fault_at), max(last_fault_at)
    FROM ({})
    GROUP BY node, uuid, model, simulated, limits
    ORDER BY max(last_at) DESC
"""


@dataclass
class Stint:
    """All that one GPU did under one set of limits."""

    node: str
    uuid: str
    model: str | None
    simulated: bool
    limits: str | None
    index: int | None
    last_at: float
    jobs: int
    sampled_s: float
    loaded_s: float
    clock_mhz: float | None
    temp_c: float | None
    slowed_s: float
    capped_s: float
    faults: int
    failed_restores: int
    last_fault: str | None
    last_fault_at: float | None


History = list[Stint]  # The stints of one GPU, the latest first: a driver may rename its model.


def histories(records: Records, warn: Callable[[str], None]) -> list[History]:
    with Cache(records.ledgers, warn) as cache:
        cached = days.load(records, cache, Reading(_COLUMNS), Reading(_COLUMNS))
        sums = days.summed(records, cache, cached, "stints", lambda _: (), lambda *_: _OF_LINES)
        records.drop_damaged(warn)
        records.keep_latest()
        more = f"UNION ALL BY NAME FROM {sums}" if sums else ""
        rows = records.query(_STINTS.format(_OF_LINES + more))
    gpus: dict[tuple[str, str], History] = {}
    for stint in (Stint(*row) for row in rows):
        gpus.setdefault((stint.node, stint.uuid), []).append(stint)
    return list(gpus.values())
