"""Whether a job's user, whoever that is, can get at a path."""

from __future__ import annotations

import os
import stat


def closed_to_users(path: str, need: int = stat.S_IXOTH) -> str | None:
    """A part of `path` that keeps other users out, if any does. `need` is for its last part."""
    for start in (os.path.abspath(path), os.path.realpath(path)):
        step, bits = start, need
        while step != "/":
            if os.path.exists(step) and os.stat(step).st_mode & bits != bits:
                return step
            step, bits = os.path.dirname(step), stat.S_IXOTH
    return None


def hidden_from_caller(path: str) -> bool:
    """An ordinary user may be unable to tell whether it is there."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def nearest_existing(path: str) -> str:
    path = os.path.abspath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path
