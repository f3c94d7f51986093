"""The sink that copies a record to the archive, as the job's user: root may be squashed there."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pwd
import shutil
from collections.abc import Iterator
from typing import BinaryIO

from gpuhooks.node.control.index import Index
from gpuhooks.node.filing.sink import ARCHIVE, RecordSink
from gpuhooks.node.site import Site
from gpuhooks.records import arrays, marks, rows, store
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.system import files
from gpuhooks.system.data import replace
from gpuhooks.system.errors import Failure


class ArchiveSink(RecordSink):
    suffix, purpose, failure_event, lane = ARCHIVE, "archive records", "archive_failed", "archive"
    _copied_running = False

    def wants(self, folder: str, summary: Summary, site: Site) -> bool:
        return bool(site.archive) and not os.path.exists(f"{folder}/{store.ARCHIVED}")

    def is_due(self) -> bool:
        """With no archive, its entries wait: the config that names it may be away for a moment."""
        running = self.request.copy_running and not self._copied_running
        return bool(self.site.archive) and (running or super().is_due())

    def take(self, folder: str) -> None:
        rows.compress(folder, self.site.readers(store.load_summary(folder).uid))
        copy_closed(folder, self.site)

    def deliver(self) -> None:
        try:
            super().deliver()
        finally:
            self._copied_running = True
            for folder in Index(self.layout.open_records).entries().values():
                # This is only a preview. The closed record meets the same error, and logs it.
                with contextlib.suppress(Failure, OSError):
                    copy_running(folder, self.site)


def copy_closed(folder: str, site: Site) -> None:
    """Copy and verify a whole record, and mark it as archived. Raise OSError on failure."""
    copied, mark = None, os.path.join(folder, store.ARCHIVED)
    # A restore that succeeds late rewrites the summary, perhaps while we copy it.
    while (summary := store.load_summary(folder)) != copied:
        files.remove(mark)
        names = [n for n in files.names_in(folder) if n not in (store.SUMMARY, store.ARCHIVED)]
        _copy(folder, names, summary, site)
        os.close(os.open(mark, os.O_WRONLY | os.O_CREAT, 0o600))
        copied = summary


def copy_running(folder: str, site: Site) -> None:
    """Copy a running job's totals. A record that its Epilog is closing comes by the outbox."""
    if (summary := store.load_summary(folder)).state == RUNNING:
        _copy(folder, [store.TOTALS, marks.FILE], summary, site)


def _copy(folder: str, names: list[str], summary: Summary, site: Site) -> None:
    archive, parts = site.archive or "", folder.split("/")[-3:]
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
            target = stack.enter_context(_target(archive, parts, site.readers(os.geteuid())))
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
def _target(archive: str, parts: list[str], readers: files.Readers) -> Iterator[int]:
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
                _close_to_others(fd, readers.of_folder(fd))
        yield fd
    finally:
        os.close(fd)


def _need_own(status: os.stat_result, name: str) -> None:
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{name} belongs to uid {status.st_uid}")


def _close_to_others(fd: int, readers: files.Readers) -> None:
    """The user's top folder guards all within it, and may have been made by hand."""
    if readers.admin_gid is not None:
        with contextlib.suppress(OSError):  # not every shared file system has POSIX ACLs
            files.set_acl(fd, readers, 0o5)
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
