"""Where the shared ledger is, and which of its folders no user can have written."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable

from gpuhooks.records import places
from gpuhooks.system import files
from gpuhooks.system.data import dataclass, field

_WRITABLE = stat.S_IWGRP | stat.S_IWOTH


def shared_folder(archive: str | None, named: str | None) -> str | None:
    return named or (os.path.join(archive, "ledger") if archive else None)


class Forgeable(PermissionError):
    """Users can write in a ledger that only an admin can have made."""

    def __init__(self, fault: str, fix: str) -> None:
        super().__init__(f"{fault}: {fix}")
        self.fault, self.fix = fault, fix


@dataclass
class Folders:
    trusted: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # each a sentence that names a folder


def ledgers_at(shared: str) -> Folders:
    """The ledger and its stand-ins. Raise Forgeable for a fault that only an admin can mend."""
    parent, name = os.path.split(shared := os.path.abspath(shared))
    if is_open_to_users(parent):
        return _judged(parent, places.names_for(name, parent), may_be_sticky=True)
    if not os.path.lexists(shared):
        return Folders()
    if _is_open(os.stat(f"{shared}/").st_mode, may_be_sticky=True):
        raise Forgeable(
            f"{shared} can be written by users, who could forge the ledger",
            "give it a folder of its own, with mode 755",
        )
    return Folders([shared])


def is_open_to_users(folder: str) -> bool:
    return bool(os.stat(folder).st_mode & _WRITABLE)


def nodes_in(ledger: str, node: str | None = None) -> Folders:
    """The folders of one node in a trusted ledger, or of all."""
    if node:
        return _judged(ledger, places.names_for(node, ledger))
    return _judged(ledger, (name for name in files.names_in(ledger) if name != "lost+found"))


def node_of(folder: str) -> str:
    return places.stands_for(os.path.basename(folder))


def _judged(parent: str, names: Iterable[str], may_be_sticky: bool = False) -> Folders:
    """The parent's owner is trusted, since nothing in it is safe from that account anyway."""
    found, keeper = Folders(), os.stat(parent).st_uid
    for path in (os.path.join(parent, name) for name in names):
        if (status := places.status_of(path)) is None:
            continue
        if status.st_uid != keeper and not places.is_roots(status.st_uid):
            found.left_out.append(f"{path} belongs to uid {status.st_uid}")
        elif not os.path.isdir(path):
            found.left_out.append(f"{path} is not a folder")
        elif _is_open(os.stat(path).st_mode, may_be_sticky):
            found.left_out.append(f"{path} can be written by users")
        else:
            found.trusted.append(path)
    return found


def _is_open(mode: int, may_be_sticky: bool) -> bool:
    """In a sticky ledger users can add folders, which don't count, but can't touch a node's."""
    return bool(mode & _WRITABLE) and not (may_be_sticky and mode & stat.S_ISVTX)


def wait_for_mount(shared: str) -> None:
    """If the mount is hung, hang here.

    A hung mkdir or look-up keeps its folder locked. Whatever else on the node looks there can then
    not even be killed.
    """
    os.statvfs(os.path.dirname(os.path.abspath(shared)))
