"""Makes the view `lines`: the records that are asked about, with all that `usage` groups by."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Sequence

from gpuhooks.analysis.tariff import Tariff, steps
from gpuhooks.analysis.usage import figures, jobs
from gpuhooks.analysis.usage.ledgers import END, Ledgers, Records
from gpuhooks.analysis.usage.query import UsageQuery
from gpuhooks.records.ledger_use import JOINT, UNLOCKED
from gpuhooks.slurm import hostlist

_CALENDAR = {"month": "%Y-%m", "day": "%Y-%m-%d"}
_QUARTER_S = 900  # every time zone's day begins on a quarter of an hour
_LAST_S = 2**33  # a later time can only be damage
# A line from before 0.4 has these only for each GPU. Its `limits` end with the job's own.
_GPUS = "STRUCT(model VARCHAR, limits VARCHAR)[]"
_LIMITS = "list_distinct([coalesce(gpu.limits, '') FOR gpu IN gpus])"
_RANGES = f"[regexp_extract(its, '^(?:.*, )?clock ([0-9-]+)', 1) FOR its IN {_LIMITS}]"
_LOW = "split_part(mhz, '-', 1)"
_CLOCK = f"CASE mhz WHEN '' THEN '{UNLOCKED}' WHEN {_LOW} || '-' || {_LOW} THEN {_LOW} ELSE mhz END"
_OF_GPUS = {"model": "[gpu.model FOR gpu IN gpus]", "clock": f"[{_CLOCK} FOR mhz IN {_RANGES}]"}


def load(
    ledgers: Ledgers,
    query: UsageQuery,
    groups: Collection[str],
    tariff: Tariff,
    warn: Callable[[str], None],
) -> Records:
    """Only the text of these groups is loaded, since text takes much of the time."""
    wanted = {*groups, *query.only}
    columns = {**jobs.COLUMNS, **figures.COLUMNS}
    columns |= dict.fromkeys(sorted(wanted - {"job", *_CALENDAR}), "VARCHAR")
    if "job" in wanted:
        columns |= {"account": "VARCHAR", **jobs.TOLD}
    if of_gpus := sorted(wanted & _OF_GPUS.keys()):
        columns["gpus"] = _GPUS
    # Those of other nodes too, since a job's first node alone knows what Slurm said of it.
    records = Records("usage", ledgers, query.period)
    records.load(columns, warn, gpus_of_old_lines=bool(of_gpus))
    jobs.join(records, columns)
    for name in of_gpus:
        label = f"array_to_string(list_sort(list_distinct({_OF_GPUS[name]})), '{JOINT}')"
        records.query(f"UPDATE records SET {name} = {label} WHERE {name} IS NULL AND len(gpus) > 0")
    _keep_wanted(records, query)
    more = {
        "held_s": "least(duration_s, elapsed_s + 1)",
        "price_per_kwh": _by_end([(at, f"{v}::DOUBLE") for at, v in steps(tariff.price_per_kwh)]),
        "co2_g_per_kwh": _by_end([(at, f"{v}::DOUBLE") for at, v in steps(tariff.co2_g_per_kwh)]),
        **{name: _by_end(_dates(records, _CALENDAR[name])) for name in wanted & _CALENDAR.keys()},
    }
    listed = ", ".join(f'{sql} AS "{name}"' for name, sql in more.items())
    records.query(f"CREATE VIEW lines AS SELECT *, {listed} FROM records")
    return records


def _keep_wanted(records: Records, query: UsageQuery) -> None:
    only = dict(query.only)
    if (nodelist := query.nodelist) is not None:
        hostlist.count(nodelist)  # a bad one is refused even if there are no records
        nodes = records.query("SELECT DISTINCT node FROM records")
        only["node"] = [node for (node,) in nodes if hostlist.contains(nodelist, node)]
    for column, values in only.items():
        unwanted = f'NOT coalesce(list_contains(?::VARCHAR[], "{column}"), false)'
        records.query(f"DELETE FROM records WHERE {unwanted}", list(values))


def _dates(records: Records, form: str) -> list[tuple[float, str]]:
    """By the same local time as `--since`. DuckDB has its own idea of the time zone."""
    quarters = records.query(
        f"SELECT DISTINCT floor(({END}) / {_QUARTER_S}) * {_QUARTER_S} FROM records "
        f"WHERE {END} BETWEEN 0 AND {_LAST_S} ORDER BY 1"
    )
    dates = itertools.groupby(quarters, lambda row: time.strftime(form, time.localtime(row[0])))
    return [*((next(rows)[0], f"'{date}'") for date, rows in dates), (_LAST_S, "NULL")]


def _by_end(values: Sequence[tuple[float, str]], before: str = "NULL") -> str:
    """SQL for the value that holds at a record's end. It halves them: there may be one a day."""
    if not values:
        return before
    since, value = values[(middle := len(values) // 2)]
    earlier, later = _by_end(values[:middle], before), _by_end(values[middle + 1 :], value)
    return f"CASE WHEN {END} < {max(0, since)} THEN {earlier} ELSE {later} END"
