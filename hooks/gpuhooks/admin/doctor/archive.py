"""Checks of the shared archive, whose mount may hang."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator

from gpuhooks.admin.doctor.access import closed_to_users
from gpuhooks.admin.doctor.result import FAIL, OK, WARN, Result
from gpuhooks.node.filing.access import admins_can_read
from gpuhooks.records import ledger_folders, places, store
from gpuhooks.system.deadline import Call, Deadline, TimedOut

_ANSWER_S = 5.0


def check_archive(archive: str | None) -> list[Result]:
    if archive is None:
        message = (
            "there is none, so records stay on their nodes; for login nodes, set paths.archive"
        )
        return [Result(OK, "archive", message)]
    make = f"install -d -m 1777 {archive}"
    try:
        faults = Call(lambda: list(_faults(archive, make))).result(Deadline(_ANSWER_S), archive)
    except TimedOut as error:
        return [Result(FAIL, "archive", str(error), "repair the mount; records wait in the spool")]
    except OSError as error:
        return [Result(FAIL, "archive", f"{archive}: {error.strerror}", f"mount it, or {make}")]
    return faults or [Result(OK, "archive", archive)]


def _faults(archive: str, make: str) -> Iterator[Result]:
    space, mode = os.statvfs(archive), os.stat(f"{archive}/").st_mode
    if space.f_flag & os.ST_RDONLY:
        yield Result(FAIL, "archive", f"{archive} is read-only", "mount it for writing")
    elif space.f_blocks and not space.f_bavail:
        yield Result(FAIL, "archive", f"{archive} is full", "make room; records wait in the spool")
    if closed := closed_to_users(archive):
        yield Result(FAIL, "archive", f"users can't reach {archive}", f"chmod o+rx {closed}")
    elif not mode & stat.S_IWOTH:
        fix = f"{make}, or make a folder in it for each uid, owned by that user"
        yield Result(WARN, "archive", "users can't make their folders there", fix)
    elif not mode & stat.S_ISVTX:
        yield Result(FAIL, "archive", "users can remove each other's records", make)
    elif not mode & stat.S_IROTH:
        message = "users can't list it, so one could keep another's records out"
        yield Result(WARN, "archive", message, make)
    owners = set(store.owner_folders(archive))
    for name in places.listable(archive):
        path, uid = f"{archive}/{name}", store.uid_of(name)
        if uid is not None and path not in owners and (status := places.status_of(path)):
            message = f"{path} belongs to uid {status.st_uid} and not to uid {uid}, and is ignored"
            yield Result(WARN, "archive", message, "remove it, and ask its owner why it was made")


def check_admins_access(archive: str | None, ledger: str | None, gid: int) -> list[Result]:
    def closed() -> list[str]:
        folders: list[str] = []
        with contextlib.suppress(OSError):  # the other checks report it
            if archive:
                os.statvfs(archive)
                folders += filter(os.path.isdir, store.owner_folders(archive))
        with contextlib.suppress(OSError):
            if ledger:
                ledger_folders.wait_for_mount(ledger)
                for trusted in ledger_folders.ledgers_at(ledger).trusted:
                    folders += ledger_folders.nodes_in(trusted).trusted
        return [folder for folder in folders if not admins_can_read(folder, gid)]

    try:
        found = Call(closed).result(Deadline(_ANSWER_S))
    except (TimedOut, OSError):  # the other checks report it
        return []
    if not found:
        return []
    more = f" and {len(found) - 1} more folders" if found[1:] else ""
    fix = (
        "each is opened when its next record comes. If it stays closed, the server refuses our "
        f"choice of group: on the server, give it the group {gid} and g+rx, and give the folder "
        "above it that group and g+s"
    )
    return [Result(WARN, "admin_group", f"admin_group can't read {found[0]}{more}", fix)]
