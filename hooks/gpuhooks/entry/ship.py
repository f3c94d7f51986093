"""The archiver: compresses closed records and copies them out, far from any job's start or end."""

from __future__ import annotations

import contextlib
import os

from gpuhooks import files
from gpuhooks.deadline import Deadline, TimedOut
from gpuhooks.errors import Failure
from gpuhooks.layout import Layout
from gpuhooks.records import archive, rows, store
from gpuhooks.records.events import Events


def main(
    root: str, node: str, log: str, archive_root: str, admin_gid: str, ledger: str = ""
) -> int:
    layout, gid = Layout(root, node), int(admin_gid) if admin_gid else None
    outbox, tried = store.Index(layout.outbox), set[str]()
    errors: list[str] = []
    os.nice(10)
    # One at a time: a hung mount then holds one process, not one for each job.
    with contextlib.suppress(TimedOut):
        while True:
            with files.locked(layout.lock("ship"), Deadline(0)):
                for name, folder in outbox.entries().items():
                    tried.add(name)
                    try:
                        _ship(folder, archive_root, gid)
                        if archive_root or _needs_no_archive(name, folder):
                            outbox.remove(name)
                    except (Failure, OSError) as error:
                        errors.append(str(error))
                for folder in store.Index(layout.open_records).entries().values():
                    if archive_root:
                        with contextlib.suppress(Failure, OSError):
                            archive.copy_running(folder, archive_root, gid)
            # A record may have come while we held the lock, and its own archiver has left.
            if tried.issuperset(outbox.entries()):
                break
    if errors:
        Events(log, node, "ship").log.error("archive_failed", records=len(errors), error=errors[0])
    return 0


def _needs_no_archive(name: str, folder: str) -> bool:
    """Any other entry waits: the config that names the archive may be away for a moment."""
    return name.endswith(store.TO_COMPRESS) or not os.path.isdir(folder)


def _ship(folder: str, archive_root: str, admin_gid: int | None) -> None:
    if os.path.isdir(folder):
        rows.compress(folder, files.Readers(store.load_summary(folder).uid, admin_gid))
        if archive_root:
            archive.copy_closed(folder, archive_root, admin_gid)
