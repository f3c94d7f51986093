"""Loads a period of the ledgers, and spares the past days that are in the cache.

A line bears only on lines with the same job id: it replaces them, or is of the same job. So the
ids that occur on one day alone can be summed up once, with that day. All other lines go into the
table `records`, as if there were no cache. A cached day has these files:

    lines   all its lines as they stand, so that no JSON is parsed again
    ids     its job ids as a bitmap, to find those that other days have too
    sums    for each kind of question, what its own ids add up to, and the lines left out
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpuhooks.analysis.usage import day_files
from gpuhooks.analysis.usage.cache import Cache, CachedFile
from gpuhooks.analysis.usage.day_files import DAY_S, DayFiles
from gpuhooks.analysis.usage.records import DAMAGED, END, LAST_S, Reading, Records
from gpuhooks.records import ledger

LEAST_BYTES = 8 * 2**20  # A smaller day would seldom repay the work of caching it.
SETTLED_S = 5  # A file that changed just now could change again and keep its times.
_FILES_A_DAY = 3
_LONGEST_S = 7 * DAY_S  # between the ends in one day's files, unless one is damaged
# Two ids with one number would only be left out of the sums.
_NUMBER = "coalesce(try_cast(job_id AS UBIGINT), hash(job_id))"
_WORD, _BIT = f"({_NUMBER} >> 6)", f"(1::UHUGEINT << ({_NUMBER} & 63)::UHUGEINT)::UBIGINT"
_IDS = f"""
    SELECT {_WORD} AS word, bit_or({_BIT}) FILTER (NOT ({DAMAGED})) AS bits,
        min({END}) FILTER (NOT ({DAMAGED})) AS first_end,
        max({END}) FILTER (NOT ({DAMAGED})) AS last_end,
        count(*) FILTER ({DAMAGED}) AS damaged, max(format) AS format
    FROM {{}} GROUP BY 1
"""
# Bits add up to their union unless two words have the same one.
_SHARED = """
    WITH clashing AS (
        FROM ids WHERE word IN (
            SELECT word FROM ids GROUP BY word HAVING sum(bits::HUGEINT) > bit_or(bits)
        )
    )
    SELECT filename, to_json(list({'word': word, 'bits': bits} ORDER BY word)) FROM (
        SELECT one.filename, word, bit_or(one.bits & other.bits) AS bits
        FROM clashing AS one JOIN clashing AS other USING (word)
        WHERE one.filename != other.filename GROUP BY ALL
    ) WHERE bits > 0 GROUP BY filename
"""
_MARK_SHARED = f"""
    CREATE TABLE left_out AS SELECT DISTINCT job_id FROM records JOIN (
        SELECT unnest(from_json(?, '[{{"word": "UBIGINT", "bits": "UBIGINT"}}]'), recursive := true)
    ) ON word = {_WORD} WHERE bits & {_BIT} > 0
"""


@dataclass(frozen=True)
class Day:
    """A cached day whose lines all end in the period."""

    name: str
    lines: CachedFile
    ids: CachedFile
    first_end: float
    last_end: float


def load(records: Records, cache: Cache, reading: Reading, for_cache: Reading) -> list[Day]:
    """Fill `records` with all the lines but those of the days that are returned."""
    ledgers, period, count = records.ledgers, records.period, day_files.readers()
    if not ledgers.may_cache:
        folders = [folder for _, folder in ledgers.node_folders]
        shares = [day_files.paths_in(folders[at::count], period) for at in range(count)]
        records.read(reading, shares, ledgers.entries)
        return []
    settled_at = time.time() - SETTLED_S
    every, today = day_files.by_day(ledgers, period), ledger.file_name(settled_at)
    past = {
        day.name: day
        for day in every
        if day.name < today and day.size >= LEAST_BYTES and day.changed_at < settled_at
    }
    past = dict(list(past.items())[: cache.open() // _FILES_A_DAY]) if past else {}
    paths = [path for day in every if day.name not in past for path in day.paths]
    records.read(reading, _shares(paths), ledgers.entries)
    return _whole_days(records, cache, past.values(), for_cache) if past else []


def _whole_days(
    records: Records, cache: Cache, past: Iterable[DayFiles], reading: Reading
) -> list[Day]:
    """The lines of the days that the period cuts go into `records`."""
    found = {}
    for its in past:
        slot, parse = (records.command, its.name), functools.partial(_parse, records, reading, its)
        lines = cache.file((slot, "lines"), its.stamp, parse)
        index = functools.partial(_copy, records, _IDS.format(_parquet([lines])))
        ids = cache.file((slot, "ids"), lines.name, index)
        found[ids.path] = its.name, lines, ids
    since, until = max(0, records.period.since), records.period.until
    until = LAST_S if until is None else min(until, LAST_S)
    whole, cut = [], []
    for path, first, last, damaged, newest in records.query(
        "SELECT filename, min(first_end), max(last_end), sum(damaged), coalesce(max(format), 0) "
        f"FROM read_parquet({list(found)}, filename = true) GROUP BY filename"
    ):
        records.damaged_lines += damaged
        records.newest_format = max(records.newest_format, newest)
        day = Day(*found[path], first, last)
        if first is not None and since <= first and last < min(until, first + _LONGEST_S):
            whole.append(day)
        else:
            cut.append(day.lines)
    _insert(records, cut)
    return sorted(whole, key=lambda day: day.name)


def has_wanted(at: int, column: str) -> str:
    """SQL for a filter whose values are the query's parameter at that index."""
    return f'list_contains(${at + 1}::VARCHAR[], "{column}")'


def count_lines(records: Records, days: Sequence[Day], only: Mapping[str, Sequence[str]]) -> int:
    if not days:
        return 0
    wanted = " AND ".join(["true", *(has_wanted(at, column) for at, column in enumerate(only))])
    sql = f"SELECT count(*) FROM {_parquet(day.lines for day in days)} WHERE {wanted}"
    return int(records.query(sql, *map(list, only.values()))[0][0])


def add_lines(records: Records, days: Sequence[Day], only: Mapping[str, Sequence[str]]) -> None:
    """For a question that no sums can answer. Job ids that lack a wanted value are spared."""
    lines = [day.lines for day in days]
    wanted = [
        f"job_id IN (SELECT job_id FROM {_parquet(lines)} WHERE {has} "
        f"UNION ALL SELECT job_id FROM records WHERE {has})"
        for at, column in enumerate(only)
        for has in [has_wanted(at, column)]
    ]
    _insert(records, lines, wanted, *map(list, only.values()))


def summed(
    records: Records,
    cache: Cache,
    days: Sequence[Day],
    kind: object,
    key_of: Callable[[Day], object],
    sums_of: Callable[[Records, Day], str],
) -> str | None:
    """Return the days' sums as SQL for a table, and add what they leave out to `records`.

    `sums_of` is given a table `records` of one day's own ids, and returns a query. It may add
    ids that it does not sum to the table `left_out`.
    """
    if not days:
        return None
    ids = f"read_parquet({[day.ids.path for day in days]}, filename = true)"
    records.query(f"""
        CREATE TABLE ids AS SELECT filename, word, bits FROM {ids}
        UNION ALL SELECT '', {_WORD}, bit_or({_BIT}) FROM records WHERE job_id NOT NULL GROUP BY ALL
    """)
    shared = dict(records.query(_SHARED))
    records.query("DROP TABLE ids")
    files = []
    for day in days:
        its_shared = shared.get(day.ids.path, "[]")
        write = functools.partial(_sum, records, day, its_shared, sums_of)
        files.append(cache.file((day.name, kind), (day.lines.name, its_shared, key_of(day)), write))
    _insert(records, files)
    return f"(FROM {_parquet(files)} WHERE job_id IS NULL)"


def _sum(
    records: Records, day: Day, shared: str, sums_of: Callable[[Records, Day], str], path: str
) -> None:
    """The sums and the lines that they leave out are in one file, so that they always match."""
    lines = f"FROM {_parquet([day.lines])} WHERE NOT ({DAMAGED})"
    with records.scratch() as one:
        one.query(f"CREATE TABLE records AS {lines}")
        one.query(_MARK_SHARED, shared)
        one.query("DELETE FROM records WHERE job_id IN (FROM left_out)")
        one.keep_latest()
        rest = f"{lines} AND job_id IN (FROM left_out)"
        _copy(one, f"({sums_of(one, day)}) UNION ALL BY NAME ({rest})", path)


def _shares(paths: Sequence[str]) -> list[Sequence[str]]:
    return [paths[at :: day_files.readers()] for at in range(day_files.readers())]


def _parse(records: Records, reading: Reading, day: DayFiles, path: str) -> None:
    with records.scratch() as one:
        one.read(reading, _shares(day.paths))
        _copy(one, "FROM records", path)


def _copy(records: Records, query: str, path: str) -> None:
    records.query(f"COPY ({query}) TO '{path}' (FORMAT parquet, USE_TMP_FILE false)")


def _parquet(files: Iterable[CachedFile]) -> str:
    return f"read_parquet({[file.path for file in files]})"


def _insert(
    records: Records, files: Sequence[CachedFile], wanted: Sequence[str] = (), *values: object
) -> None:
    """Damaged lines have been counted with their day. A row of sums has no id, and so is one."""
    if files:
        columns = ", ".join(f'"{name}"' for name, *_ in records.query("DESCRIBE records"))
        where = " AND ".join([f"NOT ({DAMAGED})", *wanted])
        sql = f"INSERT INTO records SELECT {columns} FROM {_parquet(files)} WHERE {where}"
        records.query(sql, *values)
