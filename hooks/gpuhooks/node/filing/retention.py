"""Removes the records that have outlived the limits on age and size."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass

from gpuhooks.node.control.index import Index
from gpuhooks.node.filing import destination
from gpuhooks.node.filing.sink import ARCHIVE, LEDGER, SACCT, queued, record_of
from gpuhooks.policy.config import Retention
from gpuhooks.records import arrays, places, store
from gpuhooks.records.summary import RUNNING
from gpuhooks.system import files
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout


@dataclass
class Stored:
    folder: str
    ended_at: float
    size: int  # with the folders that would go with it
    running: bool
    archived: bool


@dataclass
class Pruned:
    """Its fields are the keys of `prune --json`."""

    spool: str
    dry_run: bool
    records: int
    removed: int
    removed_bytes: int
    removed_unarchived: int
    kept_unarchived: int


def prune(
    spool: str, limits: Retention, node: Layout | None, archive: str | None, *, dry_run: bool
) -> Pruned:
    """Keep what `archive` lacks. `node` is None for a user's own records, which no sink awaits."""
    still_open = set[str]()
    if node:
        still_open = {*Index(node.open_records).entries().values(), *_waiting(node, LEDGER)}
        still_open |= _waiting(node, SACCT)
    records, size = _stored_in(spool, still_open)
    if node and archive and destination.has_moved(node, archive):
        for record in records:
            record.archived = False
    stuck = [record for record in records if archive and not (record.archived or record.running)]
    free = [record for record in records if not archive or record.archived]
    # Records that the archive won't take must not cost other users theirs.
    removed = _due(free, size - sum(record.size for record in stuck), limits)
    kept = _due(stuck, size - sum(record.size for record in removed), limits)
    if not dry_run:
        for record in removed:
            _remove(record)
        for owners in {os.path.dirname(os.path.dirname(record.folder)) for record in removed}:
            arrays.drop_stale(owners)
        if node:
            _queue_for_archive(node, kept)
    return Pruned(
        spool=spool,
        dry_run=dry_run,
        records=len(records),
        removed=len(removed),
        removed_bytes=sum(record.size for record in removed),
        removed_unarchived=sum(not record.archived for record in removed),
        kept_unarchived=len(kept),
    )


def _due(records: list[Stored], size: int, limits: Retention) -> list[Stored]:
    due, oldest = [], time.time() - limits.max_age_s
    for record in records:
        if not record.running and (record.ended_at <= oldest or size > limits.max_bytes):
            due.append(record)
            size -= record.size
    return due


def _waiting(node: Layout, suffix: str) -> set[str]:
    return set(filter(None, map(record_of, queued(node, suffix))))


def _queue_for_archive(node: Layout, records: list[Stored]) -> None:
    """No queue has those that were moved in by hand, or that the node made under another name."""
    waiting = _waiting(node, ARCHIVE)
    for record in records:
        if record.folder not in waiting:
            job_id, name = record.folder.split("/")[-2:]
            # The name ends with a node's, which must not be taken for another sink's suffix.
            Index(node.outbox).add(f"{job_id}.{name}.old", record.folder)


def _stored_in(spool: str, still_open: Collection[str]) -> tuple[list[Stored], int]:
    """The records, oldest first, and the size of the spool."""
    found, size = [], _blocks(spool)
    for owner in store.owner_folders(spool):
        newest_of = {}
        for job in files.names_in(owner):
            if records := _records_of(f"{owner}/{job}", still_open):
                newest_of[job] = max(records, key=_age)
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
    return status.st_blocks * 512 if status else 0


def _du(path: str) -> int:
    inside = (f"{top}/{name}" for top, folders, names in os.walk(path) for name in folders + names)
    return _blocks(path) + sum(map(_blocks, inside))


def _records_of(job_folder: str, still_open: Collection[str]) -> list[Stored]:
    """A folder in `still_open` is a running job's, even if its summary is torn."""
    found = []
    for folder in filter(os.path.isdir, store.records_in(job_folder)):
        with contextlib.suppress(FileNotFoundError):  # another prune has removed it
            found.append(_stored(folder, folder in still_open))
    return found


def _stored(folder: str, is_open: bool) -> Stored:
    try:
        summary = store.load_summary(folder)
        ended_at, running = summary.started_at + (summary.duration_s or 0), summary.state == RUNNING
    except Failure:
        ended_at, running = os.stat(folder).st_mtime, False
    is_archived = os.path.exists(f"{folder}/{store.ARCHIVED}")
    return Stored(folder, ended_at, _du(folder), running or is_open, is_archived)


def _remove(record: Stored) -> None:
    shutil.rmtree(record.folder)
    with contextlib.suppress(OSError):  # it still has another attempt
        os.rmdir(os.path.dirname(record.folder))
