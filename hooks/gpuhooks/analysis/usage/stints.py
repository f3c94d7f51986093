"""What each GPU did under each set of limits, by one query of the ledger."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gpuhooks.analysis.usage.ledgers import Records

_COLUMNS = {
    "gpus": 'STRUCT(uuid VARCHAR, "index" INTEGER, model VARCHAR, limits VARCHAR, '
    "sampled_s DOUBLE, loaded_s DOUBLE, clock_mhz DOUBLE, temp_c DOUBLE, slowed_s DOUBLE, "
    "capped_s DOUBLE, faults VARCHAR[], restore_failed BOOLEAN)[]"
}
# The columns are in the order of the fields of Stint.
_STINTS = """
    SELECT node, uuid, model, simulated, limits, arg_max("index", started_at) AS "index",
        max(started_at) AS last_at, count(*) AS jobs,
        coalesce(sum(sampled_s), 0) AS sampled_s, coalesce(sum(loaded_s), 0) AS loaded_s,
        sum(clock_mhz * loaded_s) / nullif(sum(loaded_s) FILTER (clock_mhz IS NOT NULL), 0)
            AS clock_mhz,
        sum(temp_c * loaded_s) / nullif(sum(loaded_s) FILTER (temp_c IS NOT NULL), 0) AS temp_c,
        coalesce(sum(slowed_s), 0) AS slowed_s, coalesce(sum(capped_s), 0) AS capped_s,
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


History = list[Stint]  # The stints of one GPU.


def histories(records: Records, warn: Callable[[str], None]) -> list[History]:
    records.load(_COLUMNS, warn)
    gpus: dict[tuple[str, str], History] = {}
    for stint in (Stint(*row) for row in records.query(_STINTS)):
        gpus.setdefault((stint.node, stint.uuid), []).append(stint)
    return list(gpus.values())
