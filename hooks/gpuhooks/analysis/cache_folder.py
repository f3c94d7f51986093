"""Where a command keeps what it has worked out: in the caller's own cache folder."""

from __future__ import annotations

import contextlib
import os
import pwd
import stat
from pathlib import Path

_WRITABLE = stat.S_IWGRP | stat.S_IWOTH


def place(command: str) -> str:
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        # Under sudo, HOME may still be the user's.
        base = f"{os.path.expanduser('~') if os.geteuid() else pwd.getpwuid(0).pw_dir}/.cache"
    return f"{base}/gpuhooks/{command}"


def is_mine(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def open_private(path: str) -> int:
    """Open it, and make what is missing, unless another user could change the way to it."""
    way = Path(os.path.realpath(path))
    for folder in (*reversed(way.parents), way):
        if not os.path.lexists(folder):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
        status = os.lstat(folder)
        is_open = status.st_mode & _WRITABLE and not status.st_mode & stat.S_ISVTX
        if is_open or status.st_uid not in (0, os.geteuid()):
            raise PermissionError(0, f"another user can change {folder}")
    if not is_mine(status):
        raise PermissionError(0, "it must be yours, with mode 700")
    return os.open(way, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
