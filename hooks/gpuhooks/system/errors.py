"""Errors that we expect, and report in one line. Any other is a bug, and gets a traceback."""

import errno
import sys


class Failure(Exception):
    """The work could not be done."""

    exit_code = 1


class InputError(Failure):
    """A file, option or value is wrong. The message names it and says why."""

    exit_code = 2


class Crashed(Failure):
    """A bug kept some work from being done. Its traceback has been reported."""


EXPECTED = (Failure, OSError)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_OF_THE_NODE = (*NO_ROOM, errno.EIO, errno.ESTALE, errno.ENOMEM, errno.ENFILE, errno.EAGAIN)


def is_a_bug(error: BaseException) -> bool:
    """For an error that nothing has handled. A full or failing disk is no bug, nor a slow lock."""
    return not isinstance(error, Failure) and getattr(error, "errno", None) not in _OF_THE_NODE


def report_crash(error: BaseException) -> Crashed:
    """Hand a bug to `sys.excepthook`, which each of our processes points at its log."""
    sys.excepthook(type(error), error, error.__traceback__)
    return Crashed(f"internal error: {error!r}")
