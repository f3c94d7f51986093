"""Which archive this node's records go to, and sending the earlier ones when that changes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from gpuhooks.node.site import Site
from gpuhooks.records import store
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass
from gpuhooks.system.layout import Layout


@dataclass
class _Noted:
    archive: str  # the one that the records' `archived` marks speak of
    is_queued: bool  # every closed record that it lacks is in a queue


def _noted(layout: Layout) -> _Noted | None:
    with contextlib.suppress(FileNotFoundError, schema.Unreadable):
        return schema.read(_Noted, layout.last_archive, 2**16)
    return None


def has_changed(layout: Layout, archive: str | None) -> bool:
    """Whether there is anything for `catch_up` to do. This looks at the node's own disk alone."""
    noted = _noted(layout)
    return archive != (noted.archive if noted and noted.is_queued else None)


def has_moved(layout: Layout, archive: str) -> bool:
    """Whether the records' marks still speak of another archive."""
    noted = _noted(layout)
    return noted is not None and os.path.normpath(noted.archive) != os.path.normpath(archive)


def current(layout: Layout, site: Site) -> str | None:
    """An Epilog's `site` is as old as its job, and must not turn the node back to an old path."""
    if not has_changed(layout, site.archive):
        return site.archive
    from gpuhooks.policy import loader

    config = loader.last_good(layout)
    return config.paths.archive if config else site.archive


def catch_up(layout: Layout, spool: str, archive: str | None) -> None:
    """Queue the records that a new archive lacks. Each step is safe to repeat."""
    from gpuhooks.node.control.index import Index
    from gpuhooks.node.filing.backlog import Backlog

    noted = _noted(layout)
    if archive is None:
        if noted:
            _note(layout, _Noted(noted.archive, is_queued=False))
        return
    if noted is None or has_moved(layout, archive):
        for uid, records in _records(layout, spool):
            # With no note of where they went, a user's folder there shows that it is the same one.
            if noted or not _has_folder(archive, uid):
                for record in records:
                    files.remove(f"{record}/{store.ARCHIVED}")
    _note(layout, _Noted(archive, is_queued=False))
    backlog, still_open = Backlog(layout), set(Index(layout.open_records).entries().values())
    for _, records in _records(layout, spool):
        for record in set(records) - still_open:
            has = {store.SUMMARY, store.ARCHIVED}.intersection(files.names_in(record))
            if has == {store.SUMMARY}:
                backlog.add(record)
    _note(layout, _Noted(archive, is_queued=True))


def _has_folder(archive: str, uid: int) -> bool:
    try:
        os.statvfs(archive)  # hang here, and not in a look-up, which keeps the folder locked
    except OSError:
        return False
    return bool(store.owner_folders(archive, uid))


def _records(layout: Layout, spool: str) -> Iterator[tuple[int, list[str]]]:
    """This node's own, by user: several nodes may share a spool."""
    for uid in map(int, filter(str.isdecimal, files.names_in(spool))):
        records = (r for job in store.job_folders(spool, uid=uid) for r in store.records_in(job))
        yield uid, [r for r in records if os.path.basename(r).split(".", 2)[2:] == [layout.node]]


def _note(layout: Layout, noted: _Noted) -> None:
    files.make_folder(layout.lib, 0o700)
    files.write(layout.last_archive, schema.dumps(noted))
