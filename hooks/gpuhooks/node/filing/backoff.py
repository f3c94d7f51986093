"""When to try a waiting entry again. Its own times tell, so a failure needs no disk space.

Its modification time is when it began to wait, and its change time is when it was last tried.
"""

from __future__ import annotations

import contextlib
import os
import time

_EAGER_S = 60  # a young entry is tried by every filing
_LONGEST_PAUSE_S = 3600


def is_over(entry: str) -> bool:
    """The pause is half as long as the entry has waited."""
    try:
        status = os.lstat(entry)
    except FileNotFoundError:
        return False
    waited_s, paused_s = time.time() - status.st_mtime, time.time() - status.st_ctime
    was_tried = status.st_ctime - status.st_mtime > 1
    clock_stepped_back = paused_s < -1
    if waited_s < _EAGER_S or clock_stepped_back or not was_tried:
        return True
    return paused_s >= min(waited_s / 2, _LONGEST_PAUSE_S)


def note_try(entry: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        status = os.lstat(entry)
        os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
