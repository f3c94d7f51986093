"""The caller's own folder of files that were worked out from the ledger.

A file's name has a digest of all that it was made from, so a stale one is never asked for. Files
are used through open descriptors, so anyone may delete or replace them at any time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import resource
import shutil
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gpuhooks
from gpuhooks.analysis.cache_folder import is_mine, open_private, place
from gpuhooks.analysis.usage.ledgers import Ledgers
from gpuhooks.system import files
from gpuhooks.system.text import printable

_KEPT_S, _UNFINISHED_S = 30 * 86400, 3600
_SPARE_FILES = 100
_OURS = re.compile(r"\.?[0-9a-f]{32}-[0-9a-f]{32}-[0-9]+-[0-9]+\.parquet(\.[0-9]+)?")


@dataclass(frozen=True)
class CachedFile:
    name: str  # What is made from this file has it in its key.
    path: str


class Cache:
    """The paths that it gives out are good until the `with` block ends."""

    def __init__(self, ledgers: Ledgers, warn: Callable[[str], None]) -> None:
        self._ledger = [os.path.abspath(f"{folder}/..") for _, folder in ledgers.node_folders[:1]]
        self._warn, self._open = warn, contextlib.ExitStack()
        self._folder: str | None = None
        self._names: dict[str, list[str]] = {}  # By slot.
        self._used: set[str] = set()
        self._can_write = True

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *_: object) -> None:
        with self._open, contextlib.suppress(OSError):
            if self._folder:
                self._remove_old()

    def open(self) -> int:
        """Return how many files it can give out: none if there is no folder to trust."""
        try:
            fd = open_private(place("usage"))
            self._open.callback(os.close, fd)
            names = os.listdir(fd)
        except OSError as error:
            self._cannot_write(error)
            return 0
        self._folder = f"/proc/self/fd/{fd}"
        for name in filter(_OURS.fullmatch, names):
            self._names.setdefault(name.partition("-")[0], []).append(name)
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        return max(0, most - _SPARE_FILES)

    def file(self, slot: object, key: object, write: Callable[[str], object]) -> CachedFile:
        """A slot holds one file. If that was made for another key, `write` makes a new one."""
        its_slot = _digest(self._ledger, slot)
        start = f"{its_slot}-{_digest(_code(), key)}"
        earlier = self._names.get(its_slot, [])
        for name in earlier:
            if name.startswith(start) and (found := self._intact(start, name)):
                return found
        with contextlib.ExitStack() as in_memory:
            fd = os.memfd_create("cache")
            in_memory.callback(os.close, fd)
            write(path := f"/proc/self/fd/{fd}")
            # In the past, so that any later write shows, however coarse the file system's clock.
            os.utime(fd, (sealed_at := int(time.time()) - 10, sealed_at))
            name = _name(start, os.fstat(fd))
            if self._store(path, name, earlier) and (found := self._intact(start, name)):
                return found
            self._open.enter_context(in_memory.pop_all())
            return CachedFile(name, path)

    def _intact(self, start: str, name: str) -> CachedFile | None:
        try:
            fd = os.open(f"{self._folder}/{name}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return None
        status = os.fstat(fd)
        if not (stat.S_ISREG(status.st_mode) and is_mine(status) and name == _name(start, status)):
            os.close(fd)
            return None
        self._open.callback(os.close, fd)
        self._used.add(name)
        return CachedFile(name, f"/proc/self/fd/{fd}")

    def _store(self, path: str, name: str, earlier: list[str]) -> bool:
        if not self._can_write:
            return False
        try:
            for old in earlier:
                files.remove(f"{self._folder}/{old}")
            with files.replacing(f"{self._folder}/{name}", sync=True) as fd:
                with open(path, "rb") as source, open(fd, "wb", closefd=False) as target:
                    shutil.copyfileobj(source, target)
                os.utime(fd, (time.time(), os.stat(path).st_mtime))
        except OSError as error:
            self._cannot_write(error)
        return self._can_write

    def _cannot_write(self, error: OSError) -> None:
        self._can_write = False
        why = f"{place('usage')}: {error.strerror}"
        self._warn(printable(f"can't keep a cache in {why}; set XDG_CACHE_HOME, or use --no-cache"))

    def _remove_old(self) -> None:
        for name in {name for names in self._names.values() for name in names} - self._used:
            with contextlib.suppress(FileNotFoundError):
                age_s = time.time() - os.lstat(path := f"{self._folder}/{name}").st_mtime
                if age_s > (_UNFINISHED_S if name.startswith(".") else _KEPT_S):
                    os.unlink(path)


def _name(start: str, status: os.stat_result) -> str:
    return f"{start}-{status.st_size}-{status.st_mtime_ns}.parquet"


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


@functools.cache
def _code() -> str:
    """Two builds can have one version, so the source that makes the files counts too."""
    import duckdb

    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return _digest(gpuhooks.__version__, duckdb.__version__, sources)
