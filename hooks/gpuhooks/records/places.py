"""Folders that must be found in a place where any user can take their name first.

If NAME is taken, its rightful owner makes a stand-in, NAME~RANDOM. Readers take NAME and all its
stand-ins, and trust each by its owner alone.
"""

from __future__ import annotations

import errno
import os

_MARK = "~"  # no node's name has it
_NOBODY = (65534, 2**32 - 2)
# In such a place, any user can leave a link that leads nowhere, or a folder that is closed.
SHUT = (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG)


def new_stand_in(name: str) -> str:
    return f"{name}{_MARK}{os.urandom(8).hex()}"


def stands_for(name: str) -> str:
    return name.partition(_MARK)[0]


def names_for(name: str, parent: str) -> list[str]:
    """The name itself, whether it is there or not, and then its stand-ins."""
    found = (entry for entry in listable(parent) if entry.startswith(name + _MARK))
    return [name, *found]


def listable(folder: str) -> list[str]:
    """Its entries in order, or none if the caller can't list it."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, *SHUT):
            raise
        return []


def status_of(path: str) -> os.stat_result | None:
    """Of the entry itself, and not of what a link leads to. None if there is none to be seen."""
    try:
        return os.lstat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTCONN, *SHUT):
            raise
        return None


def is_roots(owner: int) -> bool:
    """A server that squashes root gives its files to nobody."""
    if owner in (0, *_NOBODY):
        return True
    import pwd

    try:
        return pwd.getpwuid(owner).pw_name in ("nobody", "nfsnobody")
    except KeyError:
        return False


def was_made_by(uid: int, owner: int) -> bool:
    return owner == uid or (uid == 0 and is_roots(owner))
