"""Atomic writes, locks, careful reads and read access for one user."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
import struct
import threading
from collections.abc import Iterable, Iterator

from gpuhooks.system.data import dataclass
from gpuhooks.system.deadline import Deadline, TimedOut

_ACL = "system.posix_acl_access"
_ACL_GROUP = 0x08
_ORIGINAL = ".original"
_BLOCK = 2**15


@dataclass(frozen=True)
class Readers:
    """Who may read a job's files, besides the account that writes them."""

    uid: int
    admin_gid: int | None = None
    admins_unknown: bool = False  # we could not learn whether there is such a group, or its gid

    def of_folder(self, folder: int | str) -> Readers:
        """If the admins are unknown, a folder keeps those that it has."""
        if not self.admins_unknown:
            return self
        groups = acl_groups(folder)
        return Readers(self.uid, groups[0]) if groups else self


def acl_groups(target: int | str) -> list[int]:
    """The groups that its POSIX ACL names."""
    try:
        entries = struct.iter_unpack("<HHI", os.getxattr(target, _ACL)[4:])
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
        return []
    return [gid for tag, _, gid in entries if tag == _ACL_GROUP]


def make_folder(path: str, mode: int = 0o755) -> str:
    os.makedirs(path, mode, exist_ok=True)
    return path


def names_in(folder: str) -> list[str]:
    """The folder's entries but for unfinished writes; none if it does not exist."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


@contextlib.contextmanager
def replacing(
    path: str, readers: Readers | None = None, *, mode: int = 0o600, sync: bool = False
) -> Iterator[int]:
    """Yield a descriptor whose contents replace `path` whole, or not at all."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}.{threading.get_native_id()}")
    remove(temporary)
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        try:
            if readers:
                grant(fd, readers)
            yield fd
            if sync:
                os.fsync(fd)
        finally:
            os.close(fd)  # Linux won't run a launcher that is still open for writing.
        os.rename(temporary, path)
    except BaseException:
        remove(temporary)
        raise


def write(
    path: str, text: str, readers: Readers | None = None, *, mode: int = 0o600, sync: bool = False
) -> None:
    with replacing(path, readers, mode=mode, sync=sync) as fd, open(fd, "wb", closefd=False) as out:
        out.write(text.encode())
        if readers and os.fstat(fd).st_uid == readers.uid != os.geteuid():
            write(_original_of(path), text, sync=sync)


def original(path: str) -> str:
    """Where to read what `write` wrote. Without ACLs the file is its user's, who can edit it."""
    with contextlib.suppress(OSError):  # almost no file has a second copy
        if os.lstat(path).st_uid != os.geteuid() == os.lstat(kept := _original_of(path)).st_uid:
            return kept
    return path


def _original_of(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}{_ORIGINAL}")


def remove_unfinished(folder: str, name: str = "") -> None:
    """Clear away what killed writers left. The caller must be the only writer of `name`."""
    with contextlib.suppress(FileNotFoundError):
        entries = os.listdir(folder)
        for entry in set(entries).difference(map(_original_of, entries)):
            if entry.startswith("." + name):
                remove(os.path.join(folder, entry))


def open_to_append(path: str, readers: Readers | None = None, mode: int = 0o600) -> int:
    fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, mode)
    try:
        size = os.fstat(fd).st_size
        if not size and readers:
            grant(fd, readers)
        if size and os.pread(fd, 1, size - 1) != b"\n":
            # Another's append shows a page at a time, and holds the inode's lock, for which utime
            # waits. flock won't do: any reader of the file could hold that.
            os.utime(fd)
            if os.fstat(fd).st_size == size:  # a full disk or a crash tore the last line
                os.write(fd, b"\n")
    except OSError:
        os.close(fd)
        raise
    return fd


def append(path: str, text: str, readers: Readers | None = None) -> None:
    fd = open_to_append(path, readers)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


def read(
    path: str, limit: int, dir_fd: int | None = None, owner: int | None = None, until: bytes = b""
) -> bytes:
    """Read a plain file that a user may have swapped for a link, a FIFO or something huge.

    With `until`, which is one byte, it stops at the end of the block that has it.
    """
    if dir_fd is None and owner is None:
        path = original(path)
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=dir_fd)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) or owner not in (None, status.st_uid):
            raise OSError(errno.EINVAL, "not a plain file of its owner", path)
        if (left := status.st_size) > limit:
            raise OSError(errno.EFBIG, f"larger than the limit of {limit:,} bytes", path)
        blocks = []
        while left and (block := os.read(fd, min(left, _BLOCK) if until else left)):
            blocks.append(block)
            left = 0 if until and until in block else left - len(block)
        return b"".join(blocks)
    finally:
        os.close(fd)


def lock(path: str, deadline: Deadline, *, folder: bool = False) -> int:
    """Return a descriptor that holds the lock until it is closed, or its process dies."""
    fd = os.open(path, os.O_RDONLY | (os.O_DIRECTORY if folder else os.O_CREAT), 0o600)

    def taken() -> bool:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    if not deadline.poll(taken):
        os.close(fd)
        raise TimedOut(f"another process holds {path}")
    return fd


@contextlib.contextmanager
def locked(path: str, deadline: Deadline, *, folder: bool = False) -> Iterator[None]:
    fd = lock(path, deadline, folder=folder)
    try:
        yield
    finally:
        os.close(fd)


def grant(target: int | str, readers: Readers) -> None:
    """Let `readers` read a private file or folder that they can't change."""
    if readers.uid == os.geteuid() and readers.admin_gid is None:
        return
    is_folder = stat.S_ISDIR(os.stat(target).st_mode)
    try:
        set_acl(target, readers, 0o5 if is_folder else 0o4)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        # With no ACLs the folder stays ours, so that no link can be planted in it, and shows
        # only names. Each file is then its user's, and `write` keeps the original for us.
        if is_folder:
            os.chmod(target, 0o755)
        else:
            os.chown(target, readers.uid, -1 if readers.admin_gid is None else readers.admin_gid)
            os.chmod(target, 0o400 if readers.admin_gid is None else 0o440)


def has_acls(path: str) -> bool:
    try:
        os.getxattr(path, _ACL)
    except OSError as error:
        return error.errno != errno.EOPNOTSUPP
    return True


def set_acl(target: int | str, readers: Readers, bits: int, also: Iterable[int] = ()) -> None:
    """Write the kernel's POSIX ACL attribute: setfacl is not on every node, and costs a process."""
    nobody = 0xFFFFFFFF
    users = [(0x02, bits, uid) for uid in sorted({readers.uid, *also})]
    entries = [(0x01, bits | 0o2, nobody), *users, (0x04, 0, nobody)]
    if readers.admin_gid is not None:
        entries.append((_ACL_GROUP, bits, readers.admin_gid))
    entries += [(0x10, bits, nobody), (0x20, 0, nobody)]  # the mask, and others
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(target, _ACL, value)
