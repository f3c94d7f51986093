"""The archiver: compresses closed records and copies them and the ledger out, far from any hook."""

from __future__ import annotations

import contextlib
import os

from gpuhooks.node.filing import archive, shared_ledger
from gpuhooks.node.log import Events
from gpuhooks.records import ledger, rows, store
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline, TimedOut
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout


def main(
    root: str,
    node: str,
    log: str,
    archive_root: str,
    admin_gid: str,
    ledger_root: str = "",
    textfile: str = "",
) -> int:
    layout, gid = Layout(root, node), int(admin_gid) if admin_gid else None
    outbox, tried = store.Index(layout.outbox), set[str]()
    shared = ledger.shared_folder(archive_root, ledger_root)
    errors: list[str] = []
    ledger_error = None
    os.nice(10)

    def ledger_due() -> bool:
        return not ledger_error and ledger.waiting(layout, archive_root, ledger_root)

    # One at a time: a hung mount then holds one process, not one for each job.
    with contextlib.suppress(TimedOut):
        while True:
            with files.locked(layout.lock("ship"), Deadline(0)):
                try:
                    if shared and ledger_due():
                        shared_ledger.send(layout, shared, gid)
                except (Failure, OSError) as error:
                    ledger_error = str(error)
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
            if tried.issuperset(outbox.entries()) and not ledger_due():
                break
    if errors:
        Events(log, node, "ship").log.error("archive_failed", records=len(errors), error=errors[0])
    if ledger_error:
        Events(log, node, "ship").log.error("ledger_failed", error=ledger_error)
    if textfile:  # which says that records wait, and on an idle node would go on saying so
        from gpuhooks.node.filing.exporters.publish import publish
        from gpuhooks.node.site import Site

        with contextlib.suppress(Failure, OSError):  # the hooks meet the same error, and log it
            publish(layout, Site("", log, archive_root, ledger=ledger_root, textfile=textfile))
    return 0


def _needs_no_archive(name: str, folder: str) -> bool:
    """Any other entry waits: the config that names the archive may be away for a moment."""
    return name.endswith(store.TO_COMPRESS) or not os.path.isdir(folder)


def _ship(folder: str, archive_root: str, admin_gid: int | None) -> None:
    if os.path.isdir(folder):
        rows.compress(folder, files.Readers(store.load_summary(folder).uid, admin_gid))
        if archive_root:
            archive.copy_closed(folder, archive_root, admin_gid)
