"""Copies a record to the archive, as the job's user: root may be squashed there."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import pwd
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from gpuhooks.node.filing import access
from gpuhooks.node.site import Site
from gpuhooks.records import arrays, marks, places, running, slurm_facts, store
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.system import files
from gpuhooks.system.data import dataclass, replace
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout

# Something that a user has made is in the way, and another folder would do.
_IN_THE_WAY = (errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.EMLINK, *places.SHUT)
_MAX_USERS_BYTES = 2**30
_WHILE_RUNNING = (store.TOTALS, marks.FILE, slurm_facts.FILE, store.SUMMARY)
_TURN_S = 3600.0  # whoever has it for long hangs in the archive, as we would


class Refused(OSError):
    """The archive did not take a record, and would hardly take another of the same user's."""


def copy_closed(folder: str, archive: str, site: Site) -> None:
    """Copy and verify a whole record, and mark it as archived. Raise OSError on failure."""
    copied, mark = None, os.path.join(folder, store.ARCHIVED)
    # A late restore, or late word from Slurm, changes the record, perhaps while we copy it.
    while (versions := _versions(folder)) != copied:
        files.remove(mark)
        if (summary := store.load_summary(folder)).state == RUNNING:
            return
        _copy(folder, [name for name in versions if name != store.SUMMARY], summary, archive, site)
        os.close(os.open(mark, os.O_WRONLY | os.O_CREAT, 0o600))
        copied = versions


def _versions(folder: str) -> dict[str, tuple[int, int]]:
    found = {}
    for name in files.names_in(folder):
        if name != store.ARCHIVED and (status := places.status_of(f"{folder}/{name}")):
            # A file that was given to its user must not keep us copying for ever.
            is_ours = status.st_uid == os.geteuid()
            found[name] = status.st_ino, status.st_mtime_ns if is_ours else 0
    return found


@dataclass
class RunningCopy:
    place: str
    ids: tuple[int, int]  # of the user who wrote it
    versions: dict[str, tuple[int, int, int]]


def turn(layout: Layout, archive: str) -> contextlib.AbstractContextManager[None]:
    """Held for each copy, so that a running record's never lands on the closed one's.

    Each archive has its own lock: a process that hangs in one must not hold up the next.
    """
    name = f"copy-{zlib.crc32(os.fsencode(archive)):08x}"
    return files.locked(layout.lock(name), Deadline(_TURN_S))


def copy_running(
    folder: str, archive: str, site: Site, earlier: RunningCopy | None = None
) -> RunningCopy | None:
    """Copy what has changed, but not the rows. A record that is closing comes by the outbox."""
    found = {name: places.status_of(f"{folder}/{name}") for name in _WHILE_RUNNING}
    versions = {name: (s.st_ino, s.st_mtime_ns, s.st_size) for name, s in found.items() if s}
    if (summary := store.load_summary(folder)).state != RUNNING:
        return None
    if earlier and versions.get(slurm_facts.FILE) == earlier.versions.get(slurm_facts.FILE):
        changed = [name for name in versions if versions[name] != earlier.versions.get(name)]
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # else begin anew
            sources = _opened(stack, folder, changed)
            stack.enter_context(access.acting_as(*earlier.ids))
            stack.callback(os.close, target := os.open(earlier.place, os.O_PATH | os.O_DIRECTORY))
            _need_own(os.fstat(target), earlier.place)
            _write(target, sources, summary)
            return replace(earlier, versions=versions)
    return RunningCopy(*_copy(folder, list(_WHILE_RUNNING[:-1]), summary, archive, site), versions)


def open_earlier_folders(archive: str, admin_gid: int) -> None:
    """Those of users who run no more jobs would otherwise stay closed to the admins."""
    with contextlib.suppress(OSError):  # the first record meets the same error, and logs it
        os.statvfs(archive)
        for folder in store.owner_folders(archive):
            with contextlib.suppress(OSError, OverflowError):  # `doctor` names it
                if not access.admins_can_read(folder, admin_gid):
                    with access.acting_as(store.uid_of(folder) or 0, admin_gid):
                        access.open_path_to_admins(folder, admin_gid)


def _opened(stack: contextlib.ExitStack, folder: str, names: list[str]) -> dict[str, BinaryIO]:
    return {
        name: stack.enter_context(open(files.original(path), "rb"))
        for name in names
        if os.path.exists(path := os.path.join(folder, name))
    }


def _copy(
    folder: str, names: list[str], summary: Summary, archive: str, site: Site
) -> tuple[str, tuple[int, int]]:
    """Return where it went, and as whom."""
    owner = os.stat(files.original(os.path.join(folder, store.SUMMARY))).st_uid
    if owner != os.geteuid():
        # There is only the user's own file, and they may have changed the ids in it.
        try:
            summary = replace(summary, uid=owner, gid=pwd.getpwuid(owner).pw_gid)
        except KeyError:
            raise OSError(f"there is no account with uid {owner}") from None
    with contextlib.ExitStack() as stack:
        # The summary goes last, so that one which says "complete" has its samples beside it.
        sources = _opened(stack, folder, [*names, store.SUMMARY])
        stack.enter_context(access.acting_as(summary.uid, summary.gid))
        parts = folder.split("/")[-3:]
        try:
            place = _write_anywhere(archive, parts, sources, summary, site.readers(os.geteuid()))
        except OSError as error:
            place, why = os.path.join(archive, *parts), error.strerror or error
            raise Refused(f"uid {summary.uid} can't write {place}: {why}") from None
    return place, (summary.uid, summary.gid)


def _write_anywhere(
    archive: str,
    parts: list[str],
    sources: Mapping[str, BinaryIO],
    summary: Summary,
    readers: files.Readers,
) -> str:
    """Into the first of the user's folders in which nothing is in the way."""
    os.statvfs(archive)  # hang here, and not in a mkdir, which would keep the archive locked
    errors = []
    for top in _tops(archive, parts[0]):
        try:
            with _target(archive, [top, *parts[1:]], readers) as target:
                _write(target, sources, summary)
        except OSError as error:
            if error.errno not in _IN_THE_WAY:
                raise
            errors.append(error)
        else:
            arrays.add(os.path.join(archive, top), summary)
            _index(os.path.join(archive, top), running.index_name(*parts[1:]), summary)
            return os.path.join(archive, top, *parts[1:])
    raise errors[0]


def _index(owner_folder: str, name: str, summary: Summary) -> None:
    entry = f"{owner_folder}/{running.INDEX}/{name}"
    if summary.state == RUNNING:
        os.makedirs(os.path.dirname(entry), 0o755, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.close(os.open(entry, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644))
    else:
        with contextlib.suppress(OSError):  # `top` goes by the record in the end
            os.unlink(entry)


def _tops(archive: str, owner: str) -> Iterator[str]:
    yield owner
    if os.access(archive, os.R_OK, effective_ids=True):  # else nobody could find a stand-in
        yield from places.names_for(owner, archive)[1:]
        yield places.new_stand_in(owner)


@contextlib.contextmanager
def _target(archive: str, parts: list[str], readers: files.Readers) -> Iterator[int]:
    """After a failure, the folders that were made for it are removed."""
    with contextlib.ExitStack() as opened, contextlib.ExitStack() as undo:
        opened.callback(os.close, fd := os.open(archive, os.O_PATH | os.O_DIRECTORY))
        for depth, part in enumerate(parts):
            with contextlib.suppress(FileExistsError):
                os.mkdir(part, 0o755 if depth else 0o700, dir_fd=fd)
                undo.callback(_remove_if_empty, part, fd)
            _need_own(os.lstat(part, dir_fd=fd), part)
            fd = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            opened.callback(os.close, fd)
            _need_own(os.fstat(fd), part)  # its owner could have swapped it meanwhile
            if not depth:
                access.open_to_admins(fd, readers)
        yield fd
        undo.pop_all()


def _remove_if_empty(name: str, parent_fd: int) -> None:
    with contextlib.suppress(OSError):  # another node has put a record in it
        os.rmdir(name, dir_fd=parent_fd)


def _need_own(status: os.stat_result, name: str) -> None:
    if not places.was_made_by(os.geteuid(), status.st_uid):
        raise PermissionError(errno.EACCES, f"{name} belongs to uid {status.st_uid}")


def _write(target: int, sources: Mapping[str, BinaryIO], summary: Summary) -> None:
    """No file gets its name until all are there, so a full disk leaves nothing behind."""
    try:
        for name, source in sources.items():
            _copy_file(source, target, name, is_final=summary.state != RUNNING)
        for name in sources:
            os.rename(f".{name}", name, src_dir_fd=target, dst_dir_fd=target)
    except OSError:
        for name in sources:
            with contextlib.suppress(OSError):  # we had not come to it
                os.unlink(f".{name}", dir_fd=target)
        raise
    if summary.state != RUNNING:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(store.TOTALS, dir_fd=target)


def _copy_file(source: BinaryIO, folder_fd: int, name: str, is_final: bool) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f".{name}", dir_fd=folder_fd)
    fd = os.open(f".{name}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder_fd)
    with open(fd, "w+b") as out:
        status = os.fstat(source.fileno())
        # With no ACLs in the spool the file is its user's, who could make it any size.
        size = min(status.st_size, _MAX_USERS_BYTES) if status.st_uid else status.st_size
        original = _digest(source, size, out)
        out.flush()
        if not is_final:
            # Its date, on the server's clock, tells readers how old its figures are.
            dated = os.fstat(fd).st_mtime - max(0, time.time() - status.st_mtime)
            with contextlib.suppress(PermissionError):  # root, where it is squashed
                os.utime(fd, (dated, dated))
            return
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)  # verify the server's copy, not ours
        if _digest(out, size + 1) != original:
            raise OSError(f"the archive's copy of {name} differs from the original")


def _digest(file: BinaryIO, size: int, copy: BinaryIO | None = None) -> bytes:
    file.seek(0)
    digest = hashlib.sha256()
    while block := file.read(min(2**20, size - file.tell())):
        digest.update(block)
        if copy:
            copy.write(block)
    return digest.digest()
