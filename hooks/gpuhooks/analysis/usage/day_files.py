"""Lists and reads the ledgers' files, of which each node has one a day."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import stat
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuhooks.analysis.usage.ledgers import DAY_FILE, Ledgers, as_admin
from gpuhooks.analysis.usage.period import Period
from gpuhooks.records import ledger
from gpuhooks.system import decoding, files
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

DAY_S = 86400
_MAX_DAY_BYTES, _MAX_DAY_LINES = 256 * 2**20, 1_000_000  # of one node
_MAX_READERS = 8
_TURN_S = 0.3
_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
_STATUS = struct.Struct("Qqdd")

_Seen = tuple[str, int, float, bytes]  # A file's folder, size, time of change, and status.


@dataclass(frozen=True)
class DayFiles:
    """All the nodes' files of one name."""

    name: str
    folders: Sequence[str]
    size: int
    changed_at: float
    stamp: str  # It changes whenever one of them does, or comes or goes.

    @property
    def paths(self) -> list[str]:
        return [f"{folder}/{self.name}" for folder in self.folders]


def readers() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_READERS)


@contextlib.contextmanager
def taking(turn: threading.Lock) -> Iterator[None]:
    """Readers take turns, or they would pass Python's lock to and fro at every file. On a slow
    mount they overlap."""
    has_turn = turn.acquire(timeout=_TURN_S)
    try:
        yield
    finally:
        if has_turn:
            turn.release()


def paths_in(folders: Sequence[str], period: Period) -> Iterator[str]:
    return (f"{folder}/{name}" for folder in folders for name in _names(folder, period))


def _names(folder: str, period: Period) -> list[str]:
    since, until = period.since, period.until
    # A record's later line may give it a later end, and must be seen to replace the first.
    first = ledger.file_name(max(0, since - 1))
    last = "9" if until is None or until > time.time() else ledger.file_name(until + DAY_S)
    return [n for n in files.names_in(folder) if first <= n <= last and DAY_FILE.fullmatch(n)]


def by_day(ledgers: Ledgers, period: Period) -> list[DayFiles]:
    folders, turn, count = (
        [folder for _, folder in ledgers.node_folders],
        threading.Lock(),
        readers(),
    )
    shares = (folders[at::count] for at in range(count))
    days: dict[str, list[_Seen]] = {}
    for call in [Call(functools.partial(_look, share, period, turn)) for share in shares]:
        call.join()
        for name, seen in call.result(Deadline(0)).items():
            days.setdefault(name, []).extend(seen)
    found = []
    for name, seen in sorted(days.items()):
        its_folders, sizes, times, statuses = zip(*sorted(seen))
        stamp = hashlib.sha256(os.fsencode("\0".join(its_folders)) + b"".join(statuses))
        found.append(DayFiles(name, its_folders, sum(sizes), max(times), stamp.hexdigest()))
    return found


def _look(folders: Sequence[str], period: Period, turn: threading.Lock) -> dict[str, list[_Seen]]:
    """Each file is opened. That proves that the caller may read it now, and makes NFS ask its
    server, where `stat` would answer from memory."""
    days: dict[str, list[_Seen]] = {}
    with as_admin(), taking(turn):
        for folder in folders:
            for name in _names(folder, period):
                fd = os.open(f"{folder}/{name}", _READ)
                try:
                    its = os.fstat(fd)
                finally:
                    os.close(fd)
                # No one can set the ctime, which follows any write and a new owner or mode.
                status = _STATUS.pack(its.st_ino, its.st_size, its.st_mtime, its.st_ctime)
                days.setdefault(name, []).append((folder, its.st_size, its.st_ctime, status))
    return days


def text_of(path: str) -> bytes:
    # JSON has no \xNN, so a line with bytes that are not text counts as damaged.
    return decoding.decode(_read(path), "backslashreplace").encode()


def _read(path: str) -> bytes:
    """With half the system calls of `open`."""
    fd = os.open(path, _READ)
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


def without_gpus(lines: bytes) -> bytes:
    """They are two thirds of the text, and quicker to cut off than to parse."""
    kept = []
    for line in io.BytesIO(lines):
        head = line.partition(b"[")[0]  # one byte is found several times as fast as the key
        # A job's name may have that byte, and a rewritten line may have other keys after them.
        are_last = head.endswith(b',"gpus":') and line.endswith(b"]}\n")
        kept.append(head + b"null}\n" if are_last else line)
    return b"".join(kept)


def without_gpus_if_new(lines: bytes) -> bytes:
    """If a day's first line names its model before its GPUs, a release since 0.4 wrote the day."""
    return without_gpus(lines) if b',"model":' in lines.partition(b"[")[0] else lines
