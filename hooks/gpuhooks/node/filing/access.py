"""Who we are to a file server, which may squash root and may have no POSIX ACLs."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from gpuhooks.records import store
from gpuhooks.system import files

_FOR_GROUP = stat.S_IRGRP | stat.S_IXGRP


@contextlib.contextmanager
def acting_as(uid: int, gid: int) -> Iterator[None]:
    """Only the effective ids change, so the user can neither signal nor trace this process."""
    if os.getuid() != 0:
        yield
        return
    before = os.geteuid(), os.getegid(), os.getgroups()
    try:
        _become(uid, gid, [])
        yield
    finally:
        _become(*before)


def _become(uid: int, gid: int, groups: list[int]) -> None:
    os.seteuid(0)
    os.setgroups(groups)
    os.setegid(gid)
    os.seteuid(uid)


def open_to_admins(fd: int, readers: files.Readers) -> None:
    """Let the admins read a folder of our own, and close it to all others. It guards all within."""
    readers, status = readers.of_folder(fd), os.fstat(fd)
    for_group = 0
    if readers.admin_gid is not None:
        with contextlib.suppress(OSError):  # not every shared file system has POSIX ACLs
            files.set_acl(fd, readers, 0o5)
            return
        if status.st_gid == readers.admin_gid or _give_to_group(fd, readers.admin_gid):
            for_group = _FOR_GROUP
    elif readers.admins_unknown and not status.st_mode & stat.S_IRWXO:
        for_group = status.st_mode & _FOR_GROUP  # a failed look-up takes nothing away
    if status.st_mode & 0o777 != 0o700 | for_group:
        os.fchmod(fd, 0o700 | for_group)


def open_path_to_admins(folder: str, admin_gid: int) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        open_to_admins(fd, files.Readers(os.geteuid(), admin_gid))
    finally:
        os.close(fd)


def admins_can_read(folder: str, admin_gid: int) -> bool:
    status = os.stat(folder)
    if status.st_mode & _FOR_GROUP != _FOR_GROUP:  # with an ACL, these bits are its mask
        return False
    groups = files.acl_groups(folder) or [status.st_gid]
    return admin_gid in groups or bool(status.st_mode & stat.S_IROTH)


def join_admins_if_squashed(archive: str, admin_gid: int | None) -> None:
    """For root's commands. A server that squashes root still honours its other groups."""
    folders = filter(os.path.isdir, store.owner_folders(archive))
    if admin_gid is not None and not all(os.access(folder, os.R_OK) for folder in folders):
        with contextlib.suppress(OSError):  # root in a container may have no such right
            os.setgid(admin_gid)


def _give_to_group(fd: int, gid: int) -> bool:
    """An owner may choose only a group that they are in, so for this one call it is ours.

    It must be the primary one: under `--manage-gids` an NFS server ignores the others that we send.
    """
    try:
        with acting_as(os.geteuid(), gid):
            os.fchown(fd, -1, gid)
    except OSError as error:
        # The server goes by its own idea of our groups. `doctor` names the folder, and the cure.
        if error.errno not in (errno.EPERM, errno.EACCES, errno.EINVAL, errno.EOPNOTSUPP):
            raise
    return os.fstat(fd).st_gid == gid
