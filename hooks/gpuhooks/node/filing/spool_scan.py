"""Finds the age and size of each record in a spool, with few more system calls than `du` makes."""

from __future__ import annotations

import os
import stat
from collections.abc import Collection
from dataclasses import dataclass

from gpuhooks.records import arrays, places, store
from gpuhooks.records.summary import RUNNING
from gpuhooks.system import files
from gpuhooks.system.errors import Failure

_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_BLOCK = 512


@dataclass
class Stored:
    folder: str
    ended_at: float
    size: int  # with the folders that would go with it
    running: bool
    archived: bool


def stored_in(spool: str, still_open: Collection[str]) -> tuple[list[Stored], int]:
    """The records, oldest first, and the size of the spool.

    A folder in `still_open` is a running job's, even if its summary is torn.
    """
    found, size = [], _blocks(spool)
    for owner in store.owner_folders(spool):
        newest_of = {}
        for job in files.names_in(owner):
            if records := _records_of(f"{owner}/{job}", still_open):
                newest_of[job] = max(records, key=_age) if records[1:] else records[0]
                newest_of[job].size += _blocks(f"{owner}/{job}")
                found += records
            else:
                size += _du(f"{owner}/{job}")
        size += _blocks(owner) + _blocks(index := f"{owner}/{arrays.FOLDER}")
        for array in files.names_in(index):
            jobs = (job for _, job in arrays.elements(owner, array) if job in newest_of)
            if newest := max((newest_of[job] for job in jobs), key=_age, default=None):
                newest.size += _du(f"{index}/{array}")
            else:
                size += _du(f"{index}/{array}")
    return sorted(found, key=_age), size + sum(record.size for record in found)


def _age(record: Stored) -> tuple[float, str]:
    return record.ended_at, record.folder


def _blocks(path: str) -> int:
    """In bytes. A small file takes a whole block, and so does a folder."""
    status = places.status_of(path)
    return status.st_blocks * _BLOCK if status else 0


def _du(path: str) -> int:
    inside = (f"{top}/{name}" for top, folders, names in os.walk(path) for name in folders + names)
    return _blocks(path) + sum(map(_blocks, inside))


def _records_of(job_folder: str, still_open: Collection[str]) -> list[Stored]:
    found = []
    for folder in store.records_in(job_folder):
        try:
            record = _usual(folder) or _any(folder)
        except FileNotFoundError:  # another prune has removed it
            continue
        if record:
            record.running |= folder in still_open
            found.append(record)
    return found


def _usual(folder: str) -> Stored | None:
    """None unless it is a closed record that has only plain files, and a summary of our own."""
    try:
        fd = os.open(folder, _OPEN_FOLDER)
    except OSError:
        return None
    try:
        names, blocks = os.listdir(fd), os.fstat(fd).st_blocks
        for name in names:
            if not stat.S_ISREG((status := os.lstat(name, dir_fd=fd)).st_mode):
                return None
            blocks += status.st_blocks
        ended_at = store.end_of_closed(fd)
    except OSError:
        return None
    finally:
        os.close(fd)
    if ended_at is None:
        return None
    return Stored(folder, ended_at, blocks * _BLOCK, False, store.ARCHIVED in names)


def _any(folder: str) -> Stored | None:
    if not os.path.isdir(folder):
        return None
    try:
        summary = store.load_summary(folder, each_process=False)
        ended_at, running = summary.started_at + (summary.duration_s or 0), summary.state == RUNNING
    except Failure:
        ended_at, running = os.stat(folder).st_mtime, False
    is_archived = os.path.exists(f"{folder}/{store.ARCHIVED}")
    return Stored(folder, ended_at, _du(folder), running, is_archived)
