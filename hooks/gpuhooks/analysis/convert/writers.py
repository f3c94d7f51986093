"""Writes a table as CSV, plain text, Parquet or SQLite, a few rows at a time."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from operator import itemgetter
from typing import IO, TYPE_CHECKING

from gpuhooks.analysis.convert import csv_text
from gpuhooks.analysis.convert.table import INTEGER, REAL, TEXT, Table
from gpuhooks.analysis.optional_libraries import needed_for
from gpuhooks.records.rows import safe_cell
from gpuhooks.system import files
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

if TYPE_CHECKING:
    from sqlite3 import Connection

_PARQUET_TYPES = {TEXT: "VARCHAR", INTEGER: "BIGINT", REAL: "DOUBLE"}
_DUCKDB = {"threads": "2", "autoinstall_known_extensions": "false", "temp_directory": ""}
_F_SETPIPE_SZ = 1031  # which fcntl has from Python 3.10
_BLOCKS_A_WRITE, _WRITES_BEHIND = 16, 4
_BUSY_S = 600  # the jobs of an array may all append at once
# A run's rows on a node replace those that an earlier --append left.
_KEYS = ("cluster", "job_id", "attempt", "node")


def write_csv(table: Table, file: IO[bytes]) -> None:
    file.writelines(csv_text.blocks(table, is_final=True))


def write_text(table: Table, file: IO[bytes]) -> None:
    """In dmon's style, which gnuplot and awk read: spaces part the cells, and `-` is unknown."""
    file.write(f"# {' '.join(table.columns)}\n".encode())
    for row in table.rows:
        cells = ("-" if cell is None else "_".join(str(safe_cell(cell)).split()) for cell in row)
        file.write(f"  {' '.join(cell or '-' for cell in cells)}\n".encode())


def write_parquet(table: Table, file: IO[bytes], scratch: str | None) -> None:
    """DuckDB parses the rows from a pipe, and writes in `scratch`, since /tmp may be memory."""
    with needed_for("Parquet"):
        import duckdb

    def convert(rows: IO[bytes], out: IO[bytes]) -> None:
        types = ", ".join(f"'{c}': '{_PARQUET_TYPES[t]}'" for c, t in table.columns.items())
        source = (
            f"read_csv('/dev/fd/{rows.fileno()}', columns = {{{types}}}, header = true, "
            "auto_detect = false, delim = ',', quote = '\"', escape = '\"', buffer_size = 2097152)"
        )
        options = "FORMAT parquet, COMPRESSION zstd, ROW_GROUP_SIZE 32768, USE_TMP_FILE false"
        try:
            with rows, duckdb.connect(config={**_DUCKDB}) as database:
                database.execute("SET enable_progress_bar = false")
                database.execute(f"COPY (FROM {source}) TO '/dev/fd/{out.fileno()}' ({options})")
        except duckdb.Error as error:
            raise Failure(f"can't write Parquet: {printable(str(error), 200)}") from None

    with tempfile.TemporaryFile(dir=scratch) as out, ThreadPoolExecutor(1) as thread:
        theirs, ours = os.pipe()
        with contextlib.suppress(BrokenPipeError), open(ours, "wb") as pipe:  # DuckDB says why.
            with contextlib.suppress(OSError):  # With a small pipe, each waits for the other.
                fcntl.fcntl(ours, _F_SETPIPE_SZ, 2**20)
            done = thread.submit(convert, os.fdopen(theirs, "rb"), out)
            _write_behind(csv_text.blocks(table, is_final=False), pipe)
        done.result()
        shutil.copyfileobj(out, file)


def _write_behind(blocks: Iterator[bytes], pipe: IO[bytes]) -> None:
    """Both sides work in bursts that no pipe can hold, so the next blocks are made meanwhile."""
    pending: collections.deque[Future[int]] = collections.deque()
    with ThreadPoolExecutor(1) as thread:
        # Many at once, since the thread has to wait its turn for each write.
        while batch := b"".join(itertools.islice(blocks, _BLOCKS_A_WRITE)):
            pending.append(thread.submit(pipe.write, batch))
            if len(pending) > _WRITES_BEHIND:
                pending.popleft().result()
    for write in pending:
        write.result()


def write_sqlite(tables: Mapping[str, Table], path: str, append: bool) -> int:
    """All rows or none. Return how many earlier rows of the same runs they replace."""
    import sqlite3

    new = not os.path.lexists(path)
    try:
        connection = sqlite3.connect(os.path.abspath(path), _BUSY_S, isolation_level=None)
        with contextlib.closing(connection) as database:
            database.execute("BEGIN IMMEDIATE")
            for name, table in tables.items():
                _make_table(database, table, path, name, append)
            replaced = sum(_insert(database, each, _quoted(name)) for name, each in tables.items())
            database.execute("COMMIT")
            return replaced
    except BaseException as error:
        if new and not append:  # with --append, another may be waiting to write to it
            files.remove(path)
        if isinstance(error, sqlite3.Error):
            raise Failure(f"{printable(path)}: {printable(str(error))}") from None
        raise


def _make_table(database: Connection, table: Table, path: str, name: str, append: bool) -> None:
    there = {row[1].lower() for row in database.execute(f"PRAGMA table_info({_quoted(name)})")}
    if there and not append:
        raise InputError(
            f"{printable(path)} has a table {printable(name)} already: "
            "add to it with --append, or name another with --table"
        )
    lacking = [f"{_quoted(c)} {kind}" for c, kind in table.columns.items() if c not in there]
    if there:
        for column in lacking:
            database.execute(f"ALTER TABLE {_quoted(name)} ADD COLUMN {column}")
    else:
        database.execute(f"CREATE TABLE {_quoted(name)} ({', '.join(lacking)})")
    if "job_id" in table.columns:
        index, keys = _quoted(f"{name}_by_job"), "job_id" if table.run_keys else "job_id, node"
        database.execute(f"CREATE INDEX IF NOT EXISTS {index} ON {_quoted(name)} ({keys})")


def _insert(database: Connection, table: Table, name: str) -> int:
    columns = list(table.columns)
    marks = ", ".join("?" * len(columns))
    insert = f"INSERT INTO {name} ({', '.join(map(_quoted, columns))}) VALUES ({marks})"
    keys = table.run_keys or _KEYS
    if not set(keys) <= set(columns):
        database.executemany(insert, table.rows)
        return 0
    delete = f"DELETE FROM {name} WHERE rowid <= ?" + "".join(f" AND {key} IS ?" for key in keys)
    # A job id comes round again, so only rows from the same stretch of time are the same run's.
    delete += "" if table.run_keys else " AND time BETWEEN ? AND ?"
    replaced = 0
    for key, group in itertools.groupby(table.rows, itemgetter(*map(columns.index, keys))):
        (last,) = database.execute(f"SELECT coalesce(max(rowid), 0) FROM {name}").fetchone()
        database.executemany(insert, group)
        span = f"SELECT min(time), max(time) FROM {name} WHERE rowid > ?"
        stretch = () if table.run_keys else database.execute(span, (last,)).fetchone()
        replaced += database.execute(delete, (last, *key, *stretch)).rowcount
    return replaced


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
