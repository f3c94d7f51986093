"""Copies a record to the shared archive, as the job's user: root may be squashed there."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pwd
import shutil
from collections.abc import Iterator
from typing import BinaryIO

from gpuhooks.records import arrays, marks, store
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.system import files
from gpuhooks.system.data import replace


def copy_closed(folder: str, archive: str, admin_gid: int | None) -> None:
    """Copy and verify a whole record, and mark it as archived. Raise OSError on failure."""
    copied, mark = None, os.path.join(folder, store.ARCHIVED)
    # A restore that succeeds late rewrites the summary, perhaps while we copy it.
    while (summary := store.load_summary(folder)) != copied:
        files.remove(mark)
        names = [n for n in files.names_in(folder) if n not in (store.SUMMARY, store.ARCHIVED)]
        _copy(folder, names, summary, archive, admin_gid)
        files.write(mark, "")
        copied = summary


def copy_running(folder: str, archive: str, admin_gid: int | None) -> None:
    """Copy a running job's totals. A record that its Epilog is closing comes by the outbox."""
    if (summary := store.load_summary(folder)).state == RUNNING:
        _copy(folder, [store.TOTALS, marks.FILE], summary, archive, admin_gid)


def _copy(
    folder: str, names: list[str], summary: Summary, archive: str, admin_gid: int | None
) -> None:
    parts = folder.split("/")[-3:]
    if (owner := os.stat(os.path.join(folder, store.SUMMARY)).st_uid) != os.geteuid():
        # A spool without ACLs gives the file to its user, who may have changed the ids in it.
        try:
            summary = replace(summary, uid=owner, gid=pwd.getpwuid(owner).pw_gid)
        except KeyError:
            raise OSError(f"there is no account with uid {owner}") from None
    with contextlib.ExitStack() as stack:
        # The summary goes last, so that one which says "complete" has its samples beside it.
        sources = {
            name: stack.enter_context(open(path, "rb"))
            for name in [*names, store.SUMMARY]
            if os.path.exists(path := os.path.join(folder, name))
        }
        stack.enter_context(acting_as(summary))
        try:
            target = stack.enter_context(_target(archive, parts, admin_gid))
            for name, source in sources.items():
                _copy_file(source, target, name)
            arrays.add(os.path.join(archive, parts[0]), summary)
            if summary.state != RUNNING:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(store.TOTALS, dir_fd=target)
        except OSError as error:
            place = os.path.join(archive, *parts)
            why = error.strerror or error
            raise OSError(f"uid {summary.uid} can't write {place}: {why}") from None


@contextlib.contextmanager
def acting_as(summary: Summary) -> Iterator[None]:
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
    os.statvfs(archive)  # hang here, and not in a mkdir, which would keep the archive locked
    fd = os.open(archive, os.O_PATH | os.O_DIRECTORY)
    try:
        for depth, part in enumerate(parts):
            with contextlib.suppress(FileExistsError):
                os.mkdir(part, 0o755 if depth else 0o700, dir_fd=fd)
            _need_own(os.lstat(part, dir_fd=fd), part)
            inner = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(fd)
            fd = inner
            _need_own(os.fstat(fd), part)  # its owner could have swapped it meanwhile
            if not depth:
                _close_to_others(fd, admin_gid)
        yield fd
    finally:
        os.close(fd)


def _need_own(status: os.stat_result, name: str) -> None:
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{name} belongs to uid {status.st_uid}")


def _close_to_others(fd: int, admin_gid: int | None) -> None:
    """The user's top folder guards all within it, and may have been made by hand."""
    if admin_gid is not None:
        with contextlib.suppress(OSError):  # not every shared file system has POSIX ACLs
            files.set_acl(fd, files.Readers(os.geteuid(), admin_gid), 0o5)
            return
    if os.fstat(fd).st_mode & 0o077:
        os.fchmod(fd, 0o700)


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
