"""Loads lines of the ledgers into DuckDB, each record once."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from gpuhooks.analysis.optional_libraries import needed_for
from gpuhooks.analysis.usage import day_files
from gpuhooks.analysis.usage.ledgers import ANSWER_S, Ledgers, as_admin
from gpuhooks.analysis.usage.period import Period
from gpuhooks.records import ledger
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure

_BATCH_BYTES = 4 * 2**20  # larger ones leave the processor's cache
LAST_S = 2**33  # a later time can only be damage
_COLUMNS = {
    "format": "INTEGER", "job_id": "VARCHAR", "attempt": "INTEGER", "node": "VARCHAR",
    "started_at": "DOUBLE", "duration_s": "DOUBLE", "written_at": "DOUBLE", "simulated": "BOOLEAN",
}  # fmt: skip
END = "started_at + coalesce(duration_s, 0)"
_KEY = ", ".join(ledger.KEY)
DAMAGED = " OR ".join(f"{name} IS NULL" for name in ("format", *ledger.KEY, "written_at"))
_SUPERSEDED = f"""
    SELECT rowid FROM records
    WHERE started_at IN (SELECT started_at FROM records GROUP BY started_at HAVING count(*) > 1)
    QUALIFY row_number() OVER (PARTITION BY {_KEY} ORDER BY written_at DESC) > 1
"""


@dataclass(frozen=True)
class Reading:
    """What is taken from each line, besides the usual columns."""

    columns: Mapping[str, str]
    trim: Callable[[bytes], bytes] = bytes  # It cuts from a file's text what is not needed.
    finish: Sequence[str] = ()  # SQL that works on each line by itself.


class Records:
    """The table `records`, in a database of its own."""

    def __init__(self, command: str, ledgers: Ledgers, period: Period) -> None:
        with needed_for(f"`gpuhooks {command}`"):
            import duckdb

        # It would otherwise spill into the working folder, and fetch extensions.
        self._db = duckdb.connect(
            config={
                "temp_directory": "",
                "autoinstall_known_extensions": False,
                "preserve_insertion_order": False,
            }
        )
        self._error = duckdb.Error
        self.command, self.ledgers, self.period = command, ledgers, period
        self._abandoned, self._turn = False, threading.Lock()
        self._other: Records | None = None
        self.damaged_lines = self.newest_format = 0
        self.query(f"SET threads = {day_files.readers()}")
        # Since 1.3 it keeps what it reads of a Parquet file, as the kernel does already.
        if tuple(map(int, duckdb.__version__.split(".")[:2])) >= (1, 3):
            self.query("SET enable_external_file_cache = false")

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Records]:
        """Another database, which is empty each time."""
        other = self._other = self._other or Records(self.command, self.ledgers, self.period)
        yield other
        made = other.query("SELECT table_type = 'VIEW', table_name FROM information_schema.tables")
        other.query(";".join(f"DROP {'VIEW' if is_view else 'TABLE'} {n}" for is_view, n in made))

    def read(
        self,
        reading: Reading,
        shares: Sequence[Iterable[str]],
        entries: Sequence[ledger.Entry] = (),
    ) -> None:
        """Make the table, of all the lines as they stand. Each share of paths gets a thread."""
        columns = {**_COLUMNS, **reading.columns}
        listed = ", ".join(f'"{name}" {kind}' for name, kind in columns.items())
        self.query(f"CREATE TABLE records ({listed})")
        self._abandoned = False
        self.query("SET threads = 1")  # on batches this small, its own only add a third
        texts: list[Iterator[bytes]] = [map(day_files.text_of, share) for share in shares]
        texts.append(json.dumps(entry, separators=(",", ":")).encode() for entry in entries)
        trimmed = (map(reading.trim, text) for text in texts)
        calls = [Call(functools.partial(self._insert, text, columns)) for text in trimmed]
        try:
            for call in calls:
                call.join()
                call.result(Deadline(0))
        finally:
            self._abandoned = True
            for call in calls:  # Python aborts if it exits while a thread is in DuckDB
                call.done(Deadline(ANSWER_S))
        self.query(f"SET threads = {day_files.readers()}")
        for sql in reading.finish:
            self.query(sql)

    def drop_damaged(self, warn: Callable[[str], None]) -> None:
        ((newest,),) = self.query("SELECT coalesce(max(format), 0) FROM records")
        if (newest := max(newest, self.newest_format)) > ledger.FORMAT:
            raise Failure(f"the ledger has lines of format {newest}, which need a newer gpuhooks")
        self.damaged_lines += self.query(f"DELETE FROM records WHERE {DAMAGED}")[0][0]
        if self.damaged_lines:
            warn(f"damaged lines in the ledger, which are left out: {self.damaged_lines}")

    def keep_latest(self) -> None:
        """Keep each record's last line, if that ends in the period."""
        self.query(f"DELETE FROM records WHERE rowid IN ({_SUPERSEDED})")
        period = self.period
        self.query(f"DELETE FROM records WHERE {END} < ? OR {END} >= ?", period.since, period.until)

    def query(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        with self._cursor() as cursor:
            return list(cursor.execute(sql, list(values)).fetchall())

    @contextlib.contextmanager
    def _cursor(self) -> Iterator[Any]:
        """Each thread needs its own."""
        try:
            with self._db.cursor() as cursor:
                cursor.execute("SET enable_progress_bar = false")
                yield cursor
        except self._error as error:
            raise Failure(f"can't query the ledger: {str(error).splitlines()[0]}") from None
        except RuntimeError as error:  # how DuckDB passes on Ctrl-C
            if isinstance(error.__cause__, KeyboardInterrupt):
                raise error.__cause__ from None
            raise

    def _insert(self, texts: Iterator[bytes], columns: Mapping[str, str]) -> None:
        """In batches: DuckDB takes 0.4 ms to open a JSON file, and a year can have 100,000."""
        types = ", ".join(f"'{name}': '{kind}'" for name, kind in columns.items())
        texts = itertools.takewhile(lambda _: not self._abandoned, texts)
        with (
            as_admin(),
            open(os.memfd_create("ledger"), "wb", buffering=2**20) as batch,
            self._cursor() as cursor,
        ):
            cursor.begin()  # committing a small batch copies it
            while self._fill(batch, texts):
                cursor.execute(
                    f"INSERT INTO records FROM read_json('/proc/self/fd/{batch.fileno()}', "
                    f"columns = {{{types}}}, format = newline_delimited, ignore_errors = true)"
                )
            cursor.commit()

    def _fill(self, batch: BinaryIO, texts: Iterator[bytes]) -> int:
        """Return the batch's size. One reader is here while another is in DuckDB."""
        with day_files.taking(self._turn):
            size = batch.seek(0)
            for data in texts:
                size += batch.write(data if data.endswith(b"\n") else data + b"\n")
                if size >= _BATCH_BYTES:
                    break
            return batch.truncate()
