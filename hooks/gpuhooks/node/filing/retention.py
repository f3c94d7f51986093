"""Removes the records that have outlived the limits on age and size."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from dataclasses import dataclass

from gpuhooks.node.control.index import Index
from gpuhooks.node.filing import destination
from gpuhooks.node.filing.sink import ARCHIVE, LEDGER, SACCT, queued, record_of
from gpuhooks.node.filing.spool_scan import Stored, stored_in
from gpuhooks.policy.config import Retention
from gpuhooks.records import arrays
from gpuhooks.system.layout import Layout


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
    records, size = stored_in(spool, still_open)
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


def _remove(record: Stored) -> None:
    shutil.rmtree(record.folder)
    with contextlib.suppress(OSError):  # it still has another attempt
        os.rmdir(os.path.dirname(record.folder))
