"""Loads a period of the ledgers into DuckDB, each record once."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import json
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from gpuhooks.analysis.optional_libraries import needed_for
from gpuhooks.analysis.usage.period import Period
from gpuhooks.records import ledger, ledger_folders
from gpuhooks.system import decoding, files
from gpuhooks.system.deadline import Call, Deadline, TimedOut
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import printable

_ANSWER_S = 5.0
_DAY_S = 86400
_BATCH_BYTES = 4 * 2**20  # larger ones leave the processor's cache
_MAX_READERS = 8
_MAX_DAY_BYTES, _MAX_DAY_LINES = 256 * 2**20, 1_000_000  # of one node
_TURN_S = 0.3
_DAY_FILE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}\.jsonl")
_COLUMNS = {
    "format": "INTEGER", "job_id": "VARCHAR", "attempt": "INTEGER", "node": "VARCHAR",
    "started_at": "DOUBLE", "duration_s": "DOUBLE", "written_at": "DOUBLE", "simulated": "BOOLEAN",
}  # fmt: skip
END = "started_at + coalesce(duration_s, 0)"
_KEY = ", ".join(ledger.KEY)
_DAMAGED = " OR ".join(f"{name} IS NULL" for name in ("format", *ledger.KEY, "written_at"))
_SUPERSEDED = f"""
    SELECT rowid FROM records
    WHERE started_at IN (SELECT started_at FROM records GROUP BY started_at HAVING count(*) > 1)
    QUALIFY row_number() OVER (PARTITION BY {_KEY} ORDER BY written_at DESC) > 1
"""


CLUSTER, HOST, OWN = "cluster", "host", "own"
_ONLY_THIS_HOST = "Only this host's jobs: for the cluster's, set paths.archive or paths.ledger."


class Closed(Failure):
    """The caller may not read the ledger."""


class Missing(Failure):
    """The shared ledger is not there."""


@dataclass(frozen=True)
class Ledgers:
    node_folders: list[tuple[str, str]]  # Each is a node's name and a folder of its lines.
    scope: str  # cluster | host | own
    scope_note: str | None  # A line for the reader, if the figures are not the whole cluster's.
    entries: Sequence[ledger.Entry] = ()  # Lines that are in no file.
    has_running: bool = False  # Running jobs were asked for.


def find(root: str | None, shared: str | None, warn: Callable[[str], None]) -> Ledgers:
    """The shared ledger, and this host's own under `root`, which may be ahead of it."""
    found = []
    if shared:
        try:
            nodes = Call(lambda: _shared_nodes(shared)).result(Deadline(_ANSWER_S), shared)
        except TimedOut as error:
            raise Failure(f"{error}; repair the mount") from None
        if left_out := nodes.left_out:
            more = f" (and {len(left_out) - 1} more)" if left_out[1:] else ""
            warn(printable(f"{left_out[0]}, so it is left out of the ledger{more}"))
        found += [(ledger_folders.node_of(folder), folder) for folder in nodes.trusted]
    if root is not None:
        with _as_admin():
            for node in files.names_in(os.path.dirname(Layout(root, "any").lib)):
                folder = Layout(root, node).ledger
                if not shared:
                    files.names_in(folder)  # so that a user learns at once that it is closed
                if not shared or os.access(folder, os.R_OK):
                    found.append((node, folder))
    return Ledgers(found, CLUSTER, None) if shared else Ledgers(found, HOST, _ONLY_THIS_HOST)


def _shared_nodes(shared: str) -> ledger_folders.Folders:
    ledgers = ledger_folders.Folders()
    with contextlib.suppress(FileNotFoundError):
        ledger_folders.wait_for_mount(shared)
        ledgers = ledger_folders.ledgers_at(shared)
    if not (ledgers.trusted or ledgers.left_out):
        raise Missing(
            f"there is no ledger at {shared}: it is not mounted, or no job has ended since it "
            "was configured"
        )
    nodes = ledger_folders.Folders(left_out=ledgers.left_out)
    with _as_admin():
        for folder in ledgers.trusted:
            os.statvfs(folder)  # NFS answers stat from its cache when its server is gone
            has_days = any(map(_DAY_FILE.fullmatch, files.names_in(folder)))
            if has_days and not ledger_folders.is_open_to_users(folder):
                raise Failure(f"{shared} is one node's part of a ledger: name the folder above it")
            inside = ledger_folders.nodes_in(folder)
            if ledger_folders.is_open_to_users(folder) and f"{folder}/ledger" in inside.trusted:
                raise Failure(f"{shared} is an archive: name its ledger, {folder}/ledger")
            nodes.trusted += inside.trusted
            nodes.left_out += inside.left_out
        for node in nodes.trusted[:1]:  # so that a user isn't first told to install DuckDB
            files.names_in(node)
    return nodes


@contextlib.contextmanager
def _as_admin() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise Closed(
            f"can't read {error.filename}: the ledger is for root and, once it is shared, the "
            "config's admin_group; `gpuhooks usage --mine` sums your own jobs"
        ) from None


class Records:
    """The table `records`, with the usual columns and those asked for."""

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
        self.ledgers, self._period = ledgers, period
        self._abandoned, self._turn = False, threading.Lock()
        self.damaged_lines = 0

    def load(
        self,
        columns: Mapping[str, str],
        warn: Callable[[str], None],
        gpus_of_old_lines: bool = False,
    ) -> None:
        """A line from before 0.4 names its model and its clock only among its `gpus`."""
        columns = {**_COLUMNS, **columns}
        folders = [folder for _, folder in self.ledgers.node_folders]
        trim: Callable[[bytes], bytes] = bytes if "gpus" in columns else _without_gpus
        trim = _without_gpus_if_new if gpus_of_old_lines else trim
        listed = ", ".join(f'"{name}" {kind}' for name, kind in columns.items())
        self.query(f"CREATE TABLE records ({listed})")
        readers = min(len(os.sched_getaffinity(0)), _MAX_READERS)
        self.query("SET threads = 1")  # on batches this small, its own only add a third
        texts = [self._days(folders[at::readers]) for at in range(readers)]
        texts.append(
            json.dumps(entry, separators=(",", ":")).encode() for entry in self.ledgers.entries
        )
        calls = [Call(functools.partial(self._insert, map(trim, text), columns)) for text in texts]
        try:
            for call in calls:
                call.join()
                call.result(Deadline(0))
        finally:
            self._abandoned = True
            for call in calls:  # Python aborts if it exits while a thread is in DuckDB
                call.done(Deadline(_ANSWER_S))
        self.query(f"SET threads = {readers}")
        ((newest,),) = self.query("SELECT coalesce(max(format), 0) FROM records")
        if newest > ledger.FORMAT:
            raise Failure(f"the ledger has lines of format {newest}, which need a newer gpuhooks")
        ((self.damaged_lines,),) = self.query(f"DELETE FROM records WHERE {_DAMAGED}")
        if self.damaged_lines:
            warn(f"damaged lines in the ledger, which are left out: {self.damaged_lines}")
        self.query(f"DELETE FROM records WHERE rowid IN ({_SUPERSEDED})")
        period = self._period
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
            _as_admin(),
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
        """Return the batch's size. Readers take turns, one here while another is in DuckDB, or
        they would pass Python's lock to and fro at every file. On a slow mount they overlap."""
        has_turn = self._turn.acquire(timeout=_TURN_S)
        try:
            size = batch.seek(0)
            for data in texts:
                size += batch.write(data if data.endswith(b"\n") else data + b"\n")
                if size >= _BATCH_BYTES:
                    break
            return batch.truncate()
        finally:
            if has_turn:
                self._turn.release()

    def _days(self, folders: Sequence[str]) -> Iterator[bytes]:
        since, until = self._period.since, self._period.until
        # A record's later line may give it a later end, and must be seen to replace the first.
        first = ledger.file_name(max(0, since - 1))
        last = "9" if until is None or until > time.time() else ledger.file_name(until + _DAY_S)
        for folder in folders:
            for name in files.names_in(folder):
                if first <= name <= last and _DAY_FILE.fullmatch(name):
                    # JSON has no \xNN, so a line with bytes that are not text counts as damaged.
                    yield decoding.decode(_read(f"{folder}/{name}"), "backslashreplace").encode()


def _read(path: str) -> bytes:
    """With half the system calls of `open`."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if not stat.S_ISREG((status := os.fstat(fd)).st_mode):
            raise Failure(f"{printable(path)} is not a plain file")
        if status.st_size > _MAX_DAY_BYTES:
            raise Failure(f"{printable(path)} is larger than the limit of 256 MiB")
        data = os.read(fd, status.st_size)
        while len(data) < status.st_size and (more := os.read(fd, status.st_size - len(data))):
            data += more
    finally:
        os.close(fd)
    if len(data) > _MAX_DAY_LINES and data.count(b"\n") > _MAX_DAY_LINES:
        raise Failure(f"{printable(path)} has more than the limit of {_MAX_DAY_LINES:,} lines")
    return data


def _without_gpus(lines: bytes) -> bytes:
    """They are two thirds of the text, and quicker to cut off than to parse."""
    kept = []
    for line in io.BytesIO(lines):
        head = line.partition(b"[")[0]  # one byte is found several times as fast as the key
        # A job's name may have that byte, and a rewritten line may have other keys after them.
        are_last = head.endswith(b',"gpus":') and line.endswith(b"]}\n")
        kept.append(head + b"null}\n" if are_last else line)
    return b"".join(kept)


def _without_gpus_if_new(lines: bytes) -> bytes:
    """If a day's first line names its model before its GPUs, a release since 0.4 wrote the day."""
    return _without_gpus(lines) if b',"model":' in lines.partition(b"[")[0] else lines
