"""The shared ledger, FOLDER/NODE/DAY.jsonl: each node adds to its own files what they lack."""

from __future__ import annotations

import contextlib
import os
import stat

from gpuhooks.node.filing import backoff
from gpuhooks.node.filing.ledger import DayFile, Ledger, waiting
from gpuhooks.node.filing.sink import Sink
from gpuhooks.records.ledger import MAX_FILE_BYTES, parse
from gpuhooks.records.ledger_folders import check, shared_folder, wait_for_mount
from gpuhooks.system import files
from gpuhooks.system.layout import Layout


class SharedLedgerSink(Sink):
    """Its queue is the list of days in the node's own ledger that have news."""

    purpose, failure_event = "send the ledger", "ledger_failed"
    _failed = False

    @property
    def lane(self) -> str:
        """Inside the archive it hangs when that does, and needs no process of its own."""
        return "ledger" if self.site.ledger else "archive"

    def _marks(self) -> list[str]:
        unsent = Ledger(self.layout).unsent
        return [f"{unsent}/{name}" for name in files.names_in(unsent)]

    def is_due(self) -> bool:
        if self._failed or not waiting(self.layout, self.site.archive, self.site.ledger):
            return False
        marks = self._marks()
        return self.request.retry_all or not marks or any(map(backoff.is_over, marks))

    def deliver(self) -> None:
        self._failed = True
        for mark in self._marks():
            backoff.note_try(mark)
        if shared := shared_folder(self.site.archive, self.site.ledger):
            send(self.layout, shared, self.site.admin_gid)
        self._failed = False


def send(layout: Layout, shared: str, admin_gid: int | None) -> None:
    """Raise OSError on failure; what was not sent goes the next time."""
    ledger = Ledger(layout)
    target = _own_folder(shared, layout.node, admin_gid)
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


def _own_folder(shared: str, node: str, admin_gid: int | None) -> str:
    """It is the node's folder that keeps users out: the one above may hold other things."""
    wait_for_mount(shared)
    with contextlib.suppress(FileExistsError):
        os.mkdir(shared, 0o755)
    os.statvfs(shared)  # it may be a mount of its own
    check(shared)
    target = os.path.join(shared, node)
    with contextlib.suppress(FileExistsError):
        os.mkdir(target, 0o750 if os.stat(shared).st_mode & stat.S_ISGID else 0o700)
    if admin_gid is not None:
        with contextlib.suppress(OSError):  # a shared file system may lack POSIX ACLs
            files.set_acl(target, files.Readers(os.geteuid(), admin_gid), 0o5)
    return target
