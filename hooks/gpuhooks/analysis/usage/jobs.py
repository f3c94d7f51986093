"""Puts together the ledger's lines that are of one job, in the table `records`."""

from __future__ import annotations

from collections.abc import Collection

from gpuhooks.analysis.usage.records import END, Records

# No line has `reuse`: it is filled in here.
COLUMNS = {
    "cluster": "VARCHAR", "user": "VARCHAR", "node_count": "INTEGER", "elapsed_s": "DOUBLE",
    "suspended_s": "DOUBLE", "unconfirmed": "BOOLEAN", "reuse": "INTEGER",
}  # fmt: skip
# What else Slurm tells only a job's first node.
TOLD = {
    "name": "VARCHAR", "state": "VARCHAR", "sacct_id": "VARCHAR", "submitted_at": "DOUBLE",
    "slurm_start": "DOUBLE", "slurm_end": "DOUBLE",
}  # fmt: skip
JOB = 'hash(cluster, job_id, "user", reuse)'
_ID = 'hash(cluster, job_id, "user")'
_SKEW_S = 5  # between the clocks of a job's nodes

# All of an attempt's lines overlap in time, and a requeue raises the attempt.
_AMBIGUOUS = f"SELECT {_ID} FROM records GROUP BY 1 HAVING max(started_at) > min({END})"
_HAS_ONE_NODE = "node = lag(node) OVER earlier OR (node_count IS NULL AND elapsed_s IS NOT NULL)"
_IS_NEW = f"""
    attempt <= lag(attempt) OVER earlier
    AND started_at > max({END}) OVER earlier + if({_HAS_ONE_NODE}, 0, {_SKEW_S})
"""
_NUMBER_REUSES = f"""
    UPDATE records SET reuse = numbered.reuse FROM (
        SELECT line, sum(is_new::INTEGER) OVER (PARTITION BY id ORDER BY started_at, line) AS reuse
        FROM (
            SELECT rowid AS line, {_ID} AS id, started_at, coalesce({_IS_NEW}, false) AS is_new
            FROM records
            WHERE {_ID} IN ({_AMBIGUOUS})
            WINDOW earlier AS (
                PARTITION BY {_ID} ORDER BY started_at, rowid
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
            )
        )
    ) AS numbered
    WHERE records.rowid = numbered.line
"""
# As in records/suspension.py, but all the time that is not billed is taken to have been quiet.
_BILLED = "least(greatest(0, duration_s - told.suspended_s), told.elapsed_s + 1) / duration_s"
_UNBILLED = f"gpu_s * (1 - {_BILLED})"
_LEFT = f"nullif(greatest(0, measured_s - {_UNBILLED}), 0)"
_PASS_ON_SLURMS_TIMES = f"""
    UPDATE records SET
        gpu_s = gpu_s * {_BILLED},
        unmetered_s = unmetered_s * {_BILLED},
        estimated_s = estimated_s * {_BILLED},
        measured_s = greatest(0, measured_s - {_UNBILLED}),
        wasted_s = greatest(0, wasted_s - {_UNBILLED}),
        unused_s = if(unused_s IS NULL, NULL, greatest(0, unused_s - {_UNBILLED})),
        util_pct = if(util_pct > 0, least(100, util_pct * measured_s / {_LEFT}), util_pct),
        given_cpu_s = given_cpu_s * {_BILLED},
        host_energy_j = host_energy_j * greatest(0, 1 - told.suspended_s / duration_s),
        elapsed_s = told.elapsed_s,
        unconfirmed = NULL
    FROM (
        SELECT {_ID} AS id, attempt, reuse, max(elapsed_s) AS elapsed_s,
            coalesce(max(suspended_s), 0) AS suspended_s
        FROM records WHERE node_count > 1 AND elapsed_s IS NOT NULL GROUP BY ALL
    ) AS told
    WHERE node_count > 1 AND records.elapsed_s IS NULL AND duration_s > 0 AND {_ID} = told.id
        AND records.attempt = told.attempt AND records.reuse IS NOT DISTINCT FROM told.reuse
"""


def join(records: Records, columns: Collection[str]) -> None:
    """Number the jobs that have had one id, and pass on what each job's first node was told."""
    records.query(_NUMBER_REUSES)
    records.query(_PASS_ON_SLURMS_TIMES)
    if told := [name for name in ("qos", *TOLD) if name in columns]:
        records.query(f"""
            UPDATE records SET {", ".join(f"{n} = coalesce(records.{n}, told.{n})" for n in told)}
            FROM (
                SELECT {_ID} AS id, attempt, reuse, {", ".join(f"max({n}) AS {n}" for n in told)}
                FROM records WHERE node_count > 1 GROUP BY ALL
            ) AS told
            WHERE node_count > 1 AND {_ID} = told.id AND records.attempt = told.attempt
                AND records.reuse IS NOT DISTINCT FROM told.reuse
        """)
