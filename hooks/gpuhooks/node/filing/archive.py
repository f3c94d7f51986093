"""The sink that sends records to the archive: when each is tried, and when it is tried again."""

from __future__ import annotations

import collections
import contextlib
import functools
import os

from gpuhooks.node.filing import destination
from gpuhooks.node.filing.archive_copy import Refused, copy_closed, open_earlier_folders, turn
from gpuhooks.node.filing.backlog import Backlog, owner_of
from gpuhooks.node.filing.request import Request
from gpuhooks.node.filing.sink import (
    ARCHIVE,
    BACKLOG,
    RecordSink,
    Undelivered,
    in_outbox,
    record_of,
)
from gpuhooks.node.site import Site
from gpuhooks.records import rows, store
from gpuhooks.records.summary import Summary
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import NO_ROOM
from gpuhooks.system.layout import Layout

_TURN_S = 2.0  # of work on backlogs, after which new records come first again


class ArchiveSink(RecordSink):
    """A new record gets one try. If that fails it joins its user's backlog, which backs off."""

    suffix, purpose, failure_event, lane = ARCHIVE, "archive records", "archive_failed", "archive"

    def __init__(self, layout: Layout, request: Request) -> None:
        super().__init__(layout, request)
        self._backlog = Backlog(layout)
        self._refused = set[str]()  # the owners for whom this process tries no more
        self._old = collections.deque[str]()  # the entries of backlogs that it has yet to try
        self._has_caught_up = False

    @functools.cached_property
    def _archive(self) -> str | None:
        return destination.current(self.layout, self.site)

    def wants(self, folder: str, summary: Summary, site: Site) -> bool:
        is_archived = os.path.exists(f"{folder}/{store.ARCHIVED}")
        return bool(site.archive or self._archive) and not is_archived

    def is_due(self) -> bool:
        """With no archive, its entries wait: the config that names it may be away for a moment."""
        if not self._has_caught_up and destination.has_changed(self.layout, self._archive):
            return True
        return bool(self._archive) and bool(self._old or self._new() or self._due(BACKLOG))

    def _new(self) -> list[str]:
        return [entry for entry in in_outbox(self.layout, ARCHIVE) if entry not in self._tried]

    def take(self, folder: str) -> None:
        rows.compress(folder, self.site.readers(store.load_summary(folder).uid))
        with turn(self.layout, archive := self._archive or ""):
            copy_closed(folder, archive, self.site)

    def deliver(self) -> None:
        errors: list[Exception] = []
        if not self._has_caught_up:
            self._has_caught_up = True
            try:
                self._catch_up()
            except OSError as error:  # the next filing goes on from here
                errors.append(error)
        if self._archive:
            self._send_new(errors)
            self._send_old(errors)
        if errors:
            raise Undelivered(errors)

    def _catch_up(self) -> None:
        if not destination.has_changed(self.layout, self._archive):
            return
        destination.catch_up(self.layout, self.site.spool, self._archive)
        self.request = replace(self.request, retry_all=True)  # the back-off was for another place
        if self._archive and self.site.admin_gid is not None:
            open_earlier_folders(self._archive, self.site.admin_gid)

    def _send_new(self, errors: list[Exception]) -> None:
        for entry in self._new():
            entry = self._take_up(entry)
            if not self._send(entry, errors):
                with contextlib.suppress(OSError):  # with no room for that, it stays in the outbox
                    self._backlog.move_in(entry)
                    self._tried.discard(entry)

    def _send_old(self, errors: list[Exception]) -> None:
        for marker in self._due(BACKLOG):
            self._tried.add(marker)
            if (owner := Backlog.owner_of(marker)) not in self._refused:
                self._old.extend(self._backlog.take_up(owner))
        turn = Deadline(_TURN_S)
        while self._old and turn.left():
            entry = self._old.popleft()
            if (owner := entry.split("/")[-2]) not in self._refused and self._send(entry, errors):
                self._backlog.remove_if_empty(owner)

    def _send(self, entry: str, errors: list[Exception]) -> bool:
        if (owner := owner_of(record_of(entry) or "")) in self._refused:
            return False
        if error := self._try(entry):
            errors.append(error)
            if isinstance(error, Refused) or getattr(error, "errno", None) in NO_ROOM:
                self._refused.add(owner)
        return not error
