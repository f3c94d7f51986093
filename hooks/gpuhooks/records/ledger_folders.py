"""Where the shared ledger is, and whether its folders can be trusted."""

from __future__ import annotations

import contextlib
import os
import pwd
import stat

_WRITABLE = stat.S_IWGRP | stat.S_IWOTH


def shared_folder(archive: str | None, named: str | None) -> str | None:
    return named or (os.path.join(archive, "ledger") if archive else None)


class Forgeable(PermissionError):
    """A user may have made the shared folder, or can write in it."""

    def __init__(self, fault: str, fix: str) -> None:
        super().__init__(f"{fault}: {fix}")
        self.fault, self.fix = fault, fix


def check(folder: str) -> None:
    """Raise Forgeable unless the shared folder is root's alone."""
    folder = os.path.abspath(folder)
    owner = os.lstat(folder).st_uid
    if os.stat(os.path.dirname(folder)).st_mode & _WRITABLE and not _is_roots(owner):
        raise Forgeable(
            f"{folder} belongs to uid {owner}, who could forge the ledger",
            "move it away, or set paths.ledger",
        )
    if os.stat(f"{folder}/").st_mode & _WRITABLE:
        raise Forgeable(
            f"{folder} can be written by users, who could forge the ledger",
            "give it a folder of its own, with mode 755",
        )


def _is_roots(uid: int) -> bool:
    """A server that squashes root gives its files to nobody."""
    if uid in (0, os.geteuid(), 65534, 2**32 - 2):
        return True
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name in ("nobody", "nfsnobody")
    return False


def wait_for_mount(shared: str) -> None:
    """If the mount is hung, hang here.

    A hung mkdir or look-up keeps its folder locked. Whatever else on the node looks there can then
    not even be killed.
    """
    os.statvfs(os.path.dirname(os.path.abspath(shared)))
