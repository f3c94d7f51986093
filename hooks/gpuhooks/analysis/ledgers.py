"""Loads a period of the ledgers into DuckDB, each record once."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuhooks import files
from gpuhooks.analysis.extra import needed_for
from gpuhooks.deadline import Call, Deadline, TimedOut
from gpuhooks.errors import Failure
from gpuhooks.layout import Layout
from gpuhooks.records import ledger, ledger_copy

Row = dict[str, Any]
_ANSWER_S = 5.0
_DAY_S = 86400
_PIPE_BYTES = 2**20
_DAY_FILE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}\.jsonl")
_COLUMNS = {
    "format": "INTEGER", "job_id": "VARCHAR", "attempt": "INTEGER", "node": "VARCHAR",
    "started_at": "DOUBLE", "duration_s": "DOUBLE", "written_at": "DOUBLE", "simulated": "BOOLEAN",
}  # fmt: skip
_KEY = ", ".join(ledger.KEY)
_DAMAGED = " OR ".join(f"{name} IS NULL" for name in ("format", *ledger.KEY, "written_at"))
_SUPERSEDED = f"""
    SELECT rowid FROM records
    WHERE hash({_KEY}) IN (SELECT hash({_KEY}) AS key FROM records GROUP BY key HAVING count(*) > 1)
    QUALIFY row_number() OVER (PARTITION BY {_KEY} ORDER BY written_at DESC) > 1
"""


@dataclass(frozen=True)
class Period:
    """A record belongs to the period in which it ended. Unix times."""

    since: float
    until: float | None = None


def node_folders(root: str | None, shared: str | None) -> list[tuple[str, str]]:
    """Each node's name and folder: in the shared ledger, and on this host, which may be ahead."""
    found = []
    if shared:
        try:
            nodes = Call(lambda: _shared_nodes(shared)).result(Deadline(_ANSWER_S), shared)
        except TimedOut as error:
            raise Failure(f"{error}; repair the mount") from None
        found += [(node, f"{shared}/{node}") for node in nodes]
    if root is None:
        return found
    with _as_admin():
        for node in files.names_in(os.path.dirname(Layout(root, "any").lib)):
            folder = ledger.Ledger(Layout(root, node)).folder
            if not shared or os.access(folder, os.R_OK):
                found.append((node, folder))
    return found


def _shared_nodes(shared: str) -> list[str]:
    try:
        os.statvfs(shared)  # NFS answers stat from its cache when its server is gone
    except FileNotFoundError:
        raise Failure(
            f"there is no ledger at {shared}: it is not mounted, or no job has ended since it "
            "was configured"
        ) from None
    ledger_copy.check(shared)
    with _as_admin():
        return [name for name in files.names_in(shared) if name != "lost+found"]


@contextlib.contextmanager
def _as_admin() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise Failure(
            f"can't read {error.filename}: the ledger is for root and, once it is shared, the "
            "config's admin_group; `gpuhooks jobs` lists your own jobs"
        ) from None


class Records:
    """The table `records`, with the usual columns and those asked for."""

    def __init__(self, command: str, folders: Sequence[str], period: Period) -> None:
        with needed_for(f"`gpuhooks {command}`"):
            import duckdb

        # It would otherwise spill into the working folder, and fetch extensions.
        options = {"temp_directory": "", "autoinstall_known_extensions": False}
        self._db = duckdb.connect(config={**options, "preserve_insertion_order": False})
        self._db.execute("SET enable_progress_bar = false")
        self._error = duckdb.Error
        self._folders, self._period = folders, period
        self.damaged_lines = 0

    def load(self, columns: Mapping[str, str], warn: Callable[[str], None]) -> None:
        types = ", ".join(f"'{name}': '{kind}'" for name, kind in {**_COLUMNS, **columns}.items())
        # DuckDB takes 0.4 ms to open a JSON file, and a year of a cluster has 100,000.
        with _piped(self._day_files()) as path:
            self.query(
                f"CREATE TABLE records AS FROM read_json('{path}', columns = {{{types}}}, "
                "format = 'newline_delimited', ignore_errors = true)"
            )
        newest = self.query("SELECT max(format) AS n FROM records")[0]["n"] or 0
        if newest > ledger.FORMAT:
            raise Failure(f"the ledger has lines of format {newest}, which need a newer gpuhooks")
        self.damaged_lines = self.query(f"DELETE FROM records WHERE {_DAMAGED}")[0]["Count"]
        if self.damaged_lines:
            warn(f"damaged lines in the ledger, which are left out: {self.damaged_lines}")
        self.query(f"DELETE FROM records WHERE rowid IN ({_SUPERSEDED})")
        end, period = "started_at + coalesce(duration_s, 0)", self._period
        self.query(f"DELETE FROM records WHERE {end} < ? OR {end} >= ?", period.since, period.until)

    def query(self, sql: str, *values: object) -> list[Row]:
        try:
            result = self._db.execute(sql, list(values))
            names = [column[0] for column in result.description or ()]
            return [dict(zip(names, row)) for row in result.fetchall()]
        except self._error as error:
            raise Failure(f"can't query the ledger: {str(error).splitlines()[0]}") from None
        except RuntimeError as error:  # how DuckDB passes on Ctrl-C
            if isinstance(error.__cause__, KeyboardInterrupt):
                raise error.__cause__ from None
            raise

    def _day_files(self) -> Iterator[str]:
        since, until = self._period.since, self._period.until
        # A record's later line may give it a later end, and must be seen to replace the first.
        first = ledger.file_name(max(0, since - 1))
        last = "9" if until is None else ledger.file_name(max(0, until + _DAY_S))
        for folder in self._folders:
            for name in files.names_in(folder):
                if first <= name <= last and _DAY_FILE.fullmatch(name):
                    yield f"{folder}/{name}"


@contextlib.contextmanager
def _piped(paths: Iterator[str]) -> Iterator[str]:
    """Yield the name of a pipe that has these files' lines."""
    reading, writing = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(writing, 1031, _PIPE_BYTES)  # F_SETPIPE_SZ, which Python 3.9 does not name

    def feed() -> None:
        with _as_admin(), open(writing, "wb", buffering=_PIPE_BYTES) as pipe:
            for path in paths:
                with open(path, "rb", buffering=0) as file:
                    data = file.readall().removeprefix(b"\xef\xbb\xbf")
                pipe.write(data)
                if not data.endswith(b"\n"):
                    pipe.write(b"\n")

    feeding = Call(feed)
    try:
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)
    feeding.result(Deadline(_ANSWER_S), "the ledger")
