"""Copies a record to the shared archive, as the job's user: root may be squashed there."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from typing import BinaryIO

from gpuhooks import files
from gpuhooks.records import store
from gpuhooks.records.summary import RUNNING, Summary


def copy(folder: str, archive: str, admin_gid: int | None) -> None:
    """Copy and verify a closed record, or a running job's totals. Raise OSError on failure."""
    summary = store.load_summary(folder)
    closed = summary.state != RUNNING
    wanted = files.names_in(folder) if closed else [store.TOTALS]
    # The summary goes last, so that one which says "complete" has its samples beside it.
    names = [name for name in wanted if name not in (store.SUMMARY, store.ARCHIVED)]
    with contextlib.ExitStack() as stack:
        sources = {
            name: stack.enter_context(open(path, "rb"))
            for name in [*names, store.SUMMARY]
            if os.path.exists(path := os.path.join(folder, name))
        }
        stack.enter_context(_acting_as(summary))
        target = stack.enter_context(_target(archive, folder.split("/")[-3:], admin_gid))
        for name, source in sources.items():
            _copy_file(source, target, name)
        if closed:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(store.TOTALS, dir_fd=target)
    if closed:
        files.write(os.path.join(folder, store.ARCHIVED), "")


@contextlib.contextmanager
def _acting_as(summary: Summary) -> Iterator[None]:
    """Only the effective ids change, so the user can neither signal nor trace this process."""
    if os.geteuid() != 0:
        yield
        return
    groups, gid = os.getgroups(), os.getegid()
    try:
        os.setgroups([])
        os.setegid(summary.gid)
        os.seteuid(summary.uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


@contextlib.contextmanager
def _target(archive: str, parts: list[str], admin_gid: int | None) -> Iterator[int]:
    fd = os.open(archive, os.O_PATH | os.O_DIRECTORY)
    try:
        for depth, part in enumerate(parts):
            with contextlib.suppress(FileExistsError):
                os.mkdir(part, 0o755 if depth else 0o700, dir_fd=fd)
            inner = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(fd)
            fd = inner
            if os.fstat(fd).st_uid != os.geteuid():
                path = os.path.join(archive, *parts[: depth + 1])
                raise PermissionError(f"{path} belongs to someone other than the job's user")
            if not depth and admin_gid is not None:
                with contextlib.suppress(OSError):  # not every shared file system has POSIX ACLs
                    files.set_acl(fd, files.Readers(os.geteuid(), admin_gid), 0o5)
        yield fd
    finally:
        os.close(fd)


def _copy_file(source: BinaryIO, folder_fd: int, name: str) -> None:
    temporary = f".{name}"
    with contextlib.suppress(FileNotFoundError):
        os.unlink(temporary, dir_fd=folder_fd)
    fd = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder_fd)
    with open(fd, "w+b") as out:
        shutil.copyfileobj(source, out)
        out.flush()
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)  # verify the server's copy, not ours
        size = source.tell()
        if _digest(out, size) != _digest(source, size):
            raise OSError(f"the archive's copy of {name} differs from the original")
    os.rename(temporary, name, src_dir_fd=folder_fd, dst_dir_fd=folder_fd)


def _digest(file: BinaryIO, size: int) -> bytes:
    file.seek(0)
    digest = hashlib.sha256()
    while file.tell() <= size and (block := file.read(2**20)):
        digest.update(block)
    return digest.digest()
