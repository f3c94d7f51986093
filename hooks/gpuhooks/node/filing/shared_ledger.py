"""The shared ledger, FOLDER/NODE/DAY.jsonl: each node adds to its own files what they lack."""

from __future__ import annotations

import contextlib
import os
import pwd
import stat

from gpuhooks.records.ledger import MAX_FILE_BYTES, DayFile, Ledger, parse
from gpuhooks.system import files
from gpuhooks.system.layout import Layout

_WRITABLE = stat.S_IWGRP | stat.S_IWOTH


def check(folder: str) -> None:
    """Raise OSError if a user may have made the folder, as anyone can in the archive, or can
    write in it."""
    folder = os.path.abspath(folder)
    owner = os.lstat(folder).st_uid
    if os.stat(os.path.dirname(folder)).st_mode & _WRITABLE and not _is_roots(owner):
        raise PermissionError(
            f"{folder} belongs to uid {owner}, who could forge the ledger: move it away, "
            "or set paths.ledger"
        )
    if os.stat(f"{folder}/").st_mode & _WRITABLE:
        raise PermissionError(
            f"{folder} can be written by users, who could forge the ledger: give it a folder of "
            "its own, with mode 755"
        )


def _is_roots(uid: int) -> bool:
    """A server that squashes root gives its files to nobody."""
    if uid in (0, os.geteuid(), 65534, 2**32 - 2):
        return True
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name in ("nobody", "nfsnobody")
    return False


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


def wait_for_mount(shared: str) -> None:
    """Hang here if anywhere. A hung mkdir or look-up keeps its folder locked, and whatever
    else on the node looks there can then not even be killed."""
    os.statvfs(os.path.dirname(os.path.abspath(shared)))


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
        with contextlib.suppress(OSError):  # not every shared file system has POSIX ACLs
            files.set_acl(target, files.Readers(os.geteuid(), admin_gid), 0o5)
    return target
