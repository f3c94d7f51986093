"""The shared ledger, FOLDER/NODE/DAY.jsonl: each node adds to its own files what they lack."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from functools import partial

from gpuhooks.node.filing import backoff
from gpuhooks.node.filing.access import open_path_to_admins
from gpuhooks.node.filing.ledger import DayFile, Ledger, waiting
from gpuhooks.node.filing.sink import Sink
from gpuhooks.records import places
from gpuhooks.records.ledger import MAX_FILE_BYTES, parse
from gpuhooks.records.ledger_folders import (
    Folders,
    is_open_to_users,
    ledgers_at,
    nodes_in,
    shared_folder,
    wait_for_mount,
)
from gpuhooks.system import files
from gpuhooks.system.layout import Layout


class SharedLedgerSink(Sink):
    """Its queue is the list of days in the node's own ledger that have news."""

    purpose, failure_event = "send the ledger", "ledger_failed"
    _failed = _has_looked = False

    @property
    def lane(self) -> str:
        """Inside the archive it hangs when that does, and needs no process of its own."""
        return "ledger" if self.site.ledger else "archive"

    def _marks(self) -> list[str]:
        unsent = Ledger(self.layout).unsent
        return [f"{unsent}/{name}" for name in files.names_in(unsent)]

    def is_due(self) -> bool:
        if self.request.retry_all and not self._has_looked and Ledger(self.layout).destination():
            return True  # what went to a bare mount point must not wait for the node's next job
        if self._failed or not waiting(self.layout, self.site.archive, self.site.ledger):
            return False
        marks = self._marks()
        return self.request.retry_all or not marks or any(map(backoff.is_over, marks))

    def deliver(self) -> None:
        self._failed = self._has_looked = True
        for mark in self._marks():
            backoff.note_try(mark)
        if shared := shared_folder(self.site.archive, self.site.ledger):
            send(self.layout, shared, self.site.admin_gid)
        self._failed = False


def send(layout: Layout, shared: str, admin_gid: int | None) -> None:
    """Raise OSError on failure; what was not sent goes the next time."""
    ledger = Ledger(layout)
    target = _own_folder(shared, layout.node)
    if admin_gid is not None:  # else it stays as it is, which an admin may have arranged
        with contextlib.suppress(OSError):  # the lines must go all the same, and `doctor` tells
            open_path_to_admins(target, admin_gid)
    # A new inode: the ledger was moved or lost, or what we wrote to was a bare mount point.
    destination = f"{os.stat(target).st_ino} {shared}"
    if destination != ledger.destination():
        with ledger.lock():
            for name in files.names_in(ledger.folder):
                if name.endswith(".jsonl"):
                    ledger.mark_unsent(name)
        files.write(ledger.sent_to, destination)
    for name in files.names_in(ledger.unsent):
        with ledger.lock():  # never held while the mount is touched
            ours = _read(f"{ledger.folder}/{name}")
        # Not a plain copy: a node without a disk starts the day's file afresh at each boot.
        with DayFile(f"{target}/{name}", 0o644) as day:
            there = set(day.lines)
            day.append([line for line in ours.split(b"\n") if line not in there and parse(line)])
        with ledger.lock():
            if _read(f"{ledger.folder}/{name}") == ours:
                files.remove(f"{ledger.unsent}/{name}")


def _read(path: str) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return files.read(path, MAX_FILE_BYTES)
    return b""


def _own_folder(shared: str, node: str) -> str:
    """It is the node's folder that keeps users out: the one above may hold other things."""
    wait_for_mount(shared)
    errors = []
    for ledger in _trusted_or_new(os.path.abspath(shared), 0o755, lambda: ledgers_at(shared)):
        os.statvfs(ledger)  # it may be a mount of its own
        mode = 0o750 if os.stat(ledger).st_mode & stat.S_ISGID else 0o700
        try:
            return next(_trusted_or_new(f"{ledger}/{node}", mode, partial(nodes_in, ledger, node)))
        except PermissionError as error:  # the server's root made it, and ours is squashed
            errors.append(error)
            if not is_open_to_users(os.path.dirname(ledger)):
                break
    raise errors[0]


def _trusted_or_new(path: str, mode: int, look: Callable[[], Folders]) -> Iterator[str]:
    """The trusted folders for `path`, and after them one new one."""
    yield from (known := look().trusted)
    try:
        os.mkdir(made := path, mode)
    except FileExistsError:
        if path not in known and path in look().trusted:  # another node has just made it
            yield path
            return
        os.mkdir(made := places.new_stand_in(path), mode)
    if made not in look().trusted:
        owner = os.lstat(made).st_uid
        os.rmdir(made)
        raise PermissionError(
            f"{path} can't be trusted, as the server gives root's files to uid {owner}: "
            "set paths.ledger to a folder of that account's, in a place that users can't write"
        )
    yield made
