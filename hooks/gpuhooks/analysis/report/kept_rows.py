"""Remembers the rows of `jobs` for wide jobs that have ended, in the caller's own cache folder.

A row's findings need every node's record, which for a thousand nodes takes seconds. An entry
counts only while none of those files has changed, and can be deleted at any time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from gpuhooks import __version__
from gpuhooks.analysis import cache_folder
from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.listing import Row, row_of
from gpuhooks.analysis.report.run import Run
from gpuhooks.analysis.report.search import Search
from gpuhooks.records import places, slurm_facts, store
from gpuhooks.system import files, schema

_WIDE = 16  # records
_KEPT_S = 30 * 86400
_MAX_BYTES = 2**20


@dataclass
class _Entry:
    stamp: str
    rows: list[Row]


def recent_rows(
    search: Search, uid: int | None, count: int | None, since: float, name: str | None
) -> list[Row]:
    found = search.newest(lambda folders: _load(search, folders), uid, count, since, name)
    return [_row(each) if isinstance(each, Run) else each for each in found]


def _row(run: Run) -> Row:
    return row_of(report_without_marks(run))


def _load(search: Search, job_folders: list[str]) -> Sequence[Run | Row]:
    records = [record for folder in job_folders for record in store.records_in(folder)]
    if len(records) < _WIDE:
        return search.runs_in(job_folders)
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, fd := cache_folder.open_private(cache_folder.place("jobs")))
        except OSError:  # It then only takes as long each time.
            return search.runs_in(job_folders)
        return _load_wide(search, job_folders, records, f"/proc/self/fd/{fd}/{_hash(job_folders)}")


def _load_wide(
    search: Search, job_folders: list[str], records: list[str], path: str
) -> Sequence[Run | Row]:
    # The stamp comes first, so that a record that changes while it is read spoils the entry.
    stamp = _stamp(records)
    with contextlib.suppress(OSError, ValueError):  # There is none, or it is damaged.
        entry = schema.loads(_Entry, files.read(path, _MAX_BYTES, owner=os.geteuid()))
        if entry.stamp == _sealed(stamp, entry.rows):
            return entry.rows
    runs = search.runs_in(job_folders)
    # A record that was left out must be tried, and warned of, each time.
    is_whole = sum(len(run.nodes) for run in runs) == len(set(map(os.path.basename, records)))
    if not (is_whole and all(map(search.is_settled, runs))):
        return runs
    rows = list(map(_row, runs))
    with contextlib.suppress(OSError):
        _keep(path, _Entry(_sealed(stamp, rows), rows))
    return rows


def _stamp(records: list[str]) -> str:
    seen = [__version__]
    for record in records:
        for path in (record, f"{record}/{store.SUMMARY}", f"{record}/{slurm_facts.FILE}"):
            if its := places.status_of(path):
                seen.append(f"{path} {its.st_ino} {its.st_size} {its.st_ctime_ns}")
    return _hash(seen)


def _sealed(stamp: str, rows: list[Row]) -> str:
    """With the rows, so that damage to them spoils the entry too."""
    return _hash([stamp, schema.dumps(rows)])


def _hash(texts: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(texts))).hexdigest()


def _keep(path: str, entry: _Entry) -> None:
    files.write(path, schema.dumps(entry))
    folder = os.path.dirname(path)
    for name in files.names_in(folder):
        if os.lstat(f"{folder}/{name}").st_mtime < time.time() - _KEPT_S:
            files.remove(f"{folder}/{name}")
