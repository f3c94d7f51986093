"""One node's GPUs against the others of their model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import median

from gpuhooks.analysis.usage.ledgers import Records, Row

COLUMNS = {
    "gpus": 'STRUCT(uuid VARCHAR, "index" INTEGER, model VARCHAR, limits VARCHAR, '
    "sampled_s DOUBLE, loaded_s DOUBLE, clock_mhz DOUBLE, temp_c DOUBLE, slowed_s DOUBLE, "
    "capped_s DOUBLE, faults VARCHAR[], restore_failed BOOLEAN)[]"
}
# A row for each GPU and each set of limits that it ran under.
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
_LEAST_LOADED_S = 60
_SLOW_PART, _HOT_C, _THROTTLED_POINTS = 0.05, 8, 5

Stints = list[Row]  # one GPU's


def compare(records: Records, node: str) -> list[Row]:
    gpus: dict[tuple[str, str], Stints] = {}
    for stint in records.query(_STINTS):
        gpus.setdefault((stint["node"], stint["uuid"]), []).append(stint)
    rows = []
    for own in (stints for (name, _), stints in gpus.items() if name == node):
        kind = _kind(own)
        alike = [g for g in gpus.values() if g is not own and kind == _kind(g)]
        # A node's GPUs share its cooling and its power, so they are the last resort.
        rows.append(_row(own, [g for g in alike if g[0]["node"] != node] or alike))
    return sorted(rows, key=lambda row: (row["nvml_index"] or 0, row["last_job_at"]))


def _kind(gpu: Stints) -> tuple[str, bool]:
    return gpu[0]["model"], gpu[0]["simulated"]


def _row(own: Stints, peers: Sequence[Stints]) -> Row:
    last = max(own, key=lambda stint: stint["last_at"])
    clock, peers_clock = _under_load(own, peers, "clock_mhz")
    temperature, peers_temperature = _under_load(own, peers, "temp_c")
    counted, theirs = _counted(own), [_counted(peer) for peer in peers]
    row = {
        "nvml_index": last["index"],
        "uuid": last["uuid"],
        "name": last["model"],
        "simulated": last["simulated"],
        "jobs": _sum(own, "jobs"),
        "last_job_at": last["last_at"],
        "loaded_hours": _sum(own, "loaded_s") / 3600,
        "loaded_clock_mhz": clock,
        "loaded_temperature_c": temperature,
        **counted,
        "last_fault": max(own, key=lambda stint: stint["last_fault_at"] or 0)["last_fault"],
        "peers": {
            "gpus": len(peers),
            "loaded_clock_mhz": peers_clock,
            "loaded_temperature_c": peers_temperature,
            **{name: _median([peer[name] for peer in theirs]) for name in counted},
        },
    }
    return {**row, "findings": [{"kind": k, "message": text} for k, text in _findings(row)]}


def _sum(stints: Stints, name: str) -> float:
    return sum(stint[name] for stint in stints)


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _counted(gpu: Stints) -> Row:
    sampled_s = _sum(gpu, "sampled_s")
    return {
        "throttled_pct": 100 * _sum(gpu, "slowed_s") / sampled_s if sampled_s else None,
        "power_capped_pct": 100 * _sum(gpu, "capped_s") / sampled_s if sampled_s else None,
        "faults": _sum(gpu, "faults"),
        "failed_restores": _sum(gpu, "failed_restores"),
    }


def _under_load(
    own: Stints, peers: Sequence[Stints], name: str
) -> tuple[float | None, float | None]:
    """The GPU's mean, and the peers' median under the same limits for the same times.

    A job that locked its clocks low must not make its GPU look slow.
    """
    known = [stint for stint in own if stint[name] is not None]
    usual = {
        stint["limits"]: _median(
            [other[name] for peer in peers for other in peer if other["limits"] == stint["limits"]]
        )
        for stint in known
    }
    matched = [stint for stint in known if usual[stint["limits"]] is not None]
    if not (loaded_s := _sum(matched or known, "loaded_s")):
        return None, None
    mean = sum(stint[name] * stint["loaded_s"] for stint in matched or known) / loaded_s
    theirs = sum(usual[stint["limits"]] * stint["loaded_s"] for stint in matched) / loaded_s
    return mean, theirs if matched else None


def _findings(row: Row) -> Iterator[tuple[str, str]]:
    def excess(name: str) -> float:
        ours, theirs = row[name], row["peers"][name]
        enough = row["loaded_hours"] * 3600 >= _LEAST_LOADED_S
        return ours - theirs if enough and None not in (ours, theirs) else 0

    part = -excess("loaded_clock_mhz") / (row["peers"]["loaded_clock_mhz"] or 1)
    if part > _SLOW_PART:
        yield "slow", f"its clock under load is {100 * part:.0f} % below its peers'"
    if (hotter := excess("loaded_temperature_c")) > _HOT_C:
        yield "hot", f"under load it is {hotter:.0f} C hotter than its peers"
    if excess("throttled_pct") > _THROTTLED_POINTS:
        yield "throttled", f"heat or hardware slowed it {row['throttled_pct']:.0f} % of the time"
    if row["faults"]:
        jobs = f"{row['faults']} of {row['jobs']} jobs"
        yield "fault", f"faults in {jobs}, last in {row['last_fault']}"
    if row["failed_restores"]:
        jobs = f"{row['failed_restores']} of {row['jobs']} jobs"
        yield "restore", f"its settings could not be put back after {jobs}"
