"""Makes the views for `usage`: `lines` has records, and `terms` also the cached days' sums."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from gpuhooks.analysis.tariff import Tariff, steps
from gpuhooks.analysis.usage import day_files, day_sums, days, figures, jobs
from gpuhooks.analysis.usage.cache import Cache
from gpuhooks.analysis.usage.ledgers import Ledgers
from gpuhooks.analysis.usage.period import QUARTER_S, first_of_each
from gpuhooks.analysis.usage.query import GROUPS, UsageQuery
from gpuhooks.analysis.usage.records import END, LAST_S, Reading, Records
from gpuhooks.records.ledger_use import JOINT, UNLOCKED
from gpuhooks.slurm import hostlist

_CALENDAR = {"month": "%Y-%m", "day": "%Y-%m-%d"}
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
    """Lines of other nodes are loaded too, since only a job's first knows what Slurm said of it."""
    if query.nodelist is not None:
        hostlist.count(query.nodelist)  # a bad one is refused even if there are no records
    wanted = {*groups, *query.only, *["node"] * (query.nodelist is not None)}
    labels = sorted(wanted - {"job", *_CALENDAR})
    records, reading = Records("usage", ledgers, query.period), _reading(wanted)
    prices = {"price_per_kwh": tariff.price_per_kwh, "co2_g_per_kwh": tariff.co2_g_per_kwh}
    with Cache(ledgers, warn) as cache:
        cached = days.load(records, cache, reading, _reading(GROUPS))
        changes = [at for factor in prices.values() for at, _ in steps(factor)]
        day_sums.load(records, cache, cached, labels, changes, query if "job" in wanted else None)
    records.drop_damaged(warn)
    records.keep_latest()
    jobs.join(records, reading.columns)
    _keep_wanted(records, query)
    by_end = {
        **{n: _by_end([(at, f"{v}::DOUBLE") for at, v in steps(its)]) for n, its in prices.items()},
        **{name: _by_end(_dates(records, _CALENDAR[name])) for name in wanted & _CALENDAR.keys()},
    }
    dated = ", ".join(f'{sql} AS "{name}"' for name, sql in by_end.items())
    records.query(f"CREATE VIEW lines AS SELECT *, {figures.LISTED_TERMS}, {dated} FROM records")
    both = ", ".join(f'"{name}"' for name in (*labels, *by_end, *figures.SUMMED))
    records.query(f"""
        CREATE VIEW terms AS SELECT {both}, {jobs.JOB} AS job, 0 AS summed_jobs FROM lines
        UNION ALL SELECT {both}, NULL, summed_jobs FROM (SELECT *, {dated} FROM day_sums)
    """)
    return records


def _reading(groups: Collection[str]) -> Reading:
    """Only the text of these groups is loaded, since text takes much of the time."""
    columns = {**jobs.COLUMNS, **figures.COLUMNS}
    columns |= dict.fromkeys(sorted({*groups} - {"job", *_CALENDAR}), "VARCHAR")
    if "job" in groups:
        columns |= {"account": "VARCHAR", **jobs.TOLD}
    if not (of_gpus := [name for name in _OF_GPUS if name in groups]):
        return Reading(columns, day_files.without_gpus)
    finish = [
        f"UPDATE records SET {name} = array_to_string(list_sort(list_distinct({_OF_GPUS[name]})), "
        f"'{JOINT}') WHERE {name} IS NULL AND len(gpus) > 0"
        for name in of_gpus
    ]
    finish.append("ALTER TABLE records DROP gpus")
    return Reading(columns | {"gpus": _GPUS}, day_files.without_gpus_if_new, finish)


def _keep_wanted(records: Records, query: UsageQuery) -> None:
    only = dict(query.only)
    if (nodelist := query.nodelist) is not None:
        nodes = records.query("SELECT node FROM records UNION SELECT node FROM day_sums")
        only["node"] = [node for (node,) in nodes if hostlist.contains(nodelist, node)]
    for column, values in only.items():
        unwanted = f'NOT coalesce(list_contains(?::VARCHAR[], "{column}"), false)'
        for table in ("records", "day_sums"):
            records.query(f"DELETE FROM {table} WHERE {unwanted}", list(values))


def _dates(records: Records, form: str) -> list[tuple[float, str]]:
    quarters = records.query(f"""
        SELECT DISTINCT floor(ended_at / {QUARTER_S}) * {QUARTER_S}
        FROM (SELECT {END} AS ended_at FROM records UNION ALL SELECT {END} FROM day_sums)
        WHERE ended_at BETWEEN 0 AND {LAST_S} ORDER BY 1
    """)
    dates = first_of_each((at for (at,) in quarters), form)
    return [*((at, f"'{date}'") for at, date in dates), (LAST_S, "NULL")]


def _by_end(values: Sequence[tuple[float, str]], before: str = "NULL") -> str:
    """SQL for the value that holds at a record's end. It halves them: there may be one a day."""
    if not values:
        return before
    since, value = values[(middle := len(values) // 2)]
    earlier, later = _by_end(values[:middle], before), _by_end(values[middle + 1 :], value)
    return f"CASE WHEN {END} < {max(0, since)} THEN {earlier} ELSE {later} END"
