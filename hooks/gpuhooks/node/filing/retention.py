"""Removes the records that have outlived the limits on age and size."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass

from gpuhooks.node.control.index import Index
from gpuhooks.node.filing.sink import ARCHIVE, LEDGER, queued
from gpuhooks.policy.config import Retention
from gpuhooks.records import arrays, store
from gpuhooks.records.summary import RUNNING
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout


@dataclass(frozen=True)
class Stored:
    folder: str
    ended_at: float
    size: int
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
    spool: str, limits: Retention, node: Layout | None, *, keep_unarchived: bool, dry_run: bool
) -> Pruned:
    """`node` is None for a user's own records, which no hook has open and no sink waits for."""
    still_open = set[str]()
    if node:
        still_open = {*Index(node.open_records).entries().values(), *queued(node, LEDGER).values()}
    records = _stored_in(spool, still_open)
    size, oldest = sum(record.size for record in records), time.time() - limits.max_age_s
    removed, kept = [], []
    for record in records:
        if record.running or (record.ended_at > oldest and size <= limits.max_bytes):
            continue
        if keep_unarchived and not record.archived:
            kept.append(record)
            continue
        if not dry_run:
            _remove(record)
        removed.append(record)
        size -= record.size
    if not dry_run:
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


def _queue_for_archive(node: Layout, records: list[Stored]) -> None:
    """Records from before the archive was configured have never been in the outbox."""
    waiting = set(queued(node, ARCHIVE).values())
    for record in records:
        if record.folder not in waiting:
            job_id, name = record.folder.split("/")[-2:]
            # The name ends with a node's, which must not be taken for another sink's suffix.
            Index(node.outbox).add(f"{job_id}.{name}.old", record.folder)


def _stored_in(spool: str, still_open: Collection[str]) -> list[Stored]:
    """Oldest first. A folder in `still_open` is a running job's, even if its summary is torn."""
    found = []
    for job_folder in store.job_folders(spool):
        for folder in store.records_in(job_folder):
            with contextlib.suppress(
                FileNotFoundError, NotADirectoryError
            ):  # no record, or no more
                found.append(_stored(folder, folder in still_open))
    return sorted(found, key=lambda record: record.ended_at)


def _stored(folder: str, is_open: bool) -> Stored:
    with os.scandir(folder) as entries:
        sizes = {entry.name: entry.stat(follow_symlinks=False).st_size for entry in entries}
    try:
        summary = store.load_summary(folder)
        ended_at, running = summary.started_at + (summary.duration_s or 0), summary.state == RUNNING
    except Failure:
        ended_at, running = os.stat(folder).st_mtime, False
    return Stored(
        folder, ended_at, sum(sizes.values()), running or is_open, store.ARCHIVED in sizes
    )


def _remove(record: Stored) -> None:
    shutil.rmtree(record.folder)
    with contextlib.suppress(OSError):  # it still has another attempt
        os.rmdir(os.path.dirname(record.folder))
