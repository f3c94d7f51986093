"""Whether only root could have changed a file that root is about to obey or run."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator

from gpuhooks.system import files
from gpuhooks.system.errors import InputError

MAX_BYTES = 2**20
_MAX_LINKS = 40


class Untrusted(InputError):
    pass


def check_trusted(path: str) -> None:
    """Raise Untrusted if anyone but root, or our own account, could change what is at `path`."""
    for step, status, is_last in _steps_to(path):
        # In a sticky folder, such as /tmp, others can't replace our entries.
        sticky = not is_last and status.st_mode & stat.S_ISVTX
        writable = status.st_mode & 0o022 and not sticky and not stat.S_ISLNK(status.st_mode)
        if status.st_uid not in (0, os.geteuid()):
            raise Untrusted(f"{path} is not trusted: {step} belongs to uid {status.st_uid}")
        if writable:
            raise Untrusted(f"{path} is not trusted: its group or others can write {step}")


def _steps_to(path: str) -> Iterator[tuple[str, os.stat_result, bool]]:
    """Every folder and link that the kernel passes, also between one link and the next."""
    here, links = "/", 0
    ahead = _names(path if os.path.isabs(path) else f"{os.getcwd()}/{path}")
    while ahead:
        step = os.path.normpath(os.path.join(here, ahead.pop(0)))
        status = os.lstat(step)
        yield step, status, not ahead
        if not stat.S_ISLNK(status.st_mode):
            here = step
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        else:
            ahead[:0] = _names(target := os.readlink(step))
            here = "/" if os.path.isabs(target) else here


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def read_trusted(path: str) -> bytes:
    try:
        check_trusted(path)
        return files.read(os.path.realpath(path), MAX_BYTES)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
