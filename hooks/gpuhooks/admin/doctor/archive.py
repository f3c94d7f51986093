"""Checks of the shared archive, whose mount may hang."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator

from gpuhooks.admin.doctor.access import closed_to_users
from gpuhooks.admin.doctor.result import FAIL, OK, WARN, Result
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
    with contextlib.suppress(PermissionError):  # an ordinary user may be unable to list it
        for name in sorted(filter(str.isdecimal, os.listdir(archive))):
            path = os.path.join(archive, name)
            if (owner := os.lstat(path).st_uid) != int(name):
                message = f"{path} belongs to uid {owner}, so uid {name}'s records can't go there"
                yield Result(FAIL, "archive", message, "move it away, then run `gpuhooks recover`")
