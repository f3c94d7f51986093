"""Runs the command of `gpuhooks run`, and passes signals on to it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable, Iterator, Mapping

from gpuhooks.cli import common

_PR_SET_CHILD_SUBREAPER = 36
_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


@contextlib.contextmanager
def ignoring_interrupts() -> Iterator[None]:
    """A handler that does nothing, since SIG_IGN would pass on to the sampler."""
    with _handling(lambda number: None):
        yield


@contextlib.contextmanager
def _handling(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda n, _: handler(n)) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def execute(command: list[str], env: Mapping[str, str]) -> int:
    """Return the command's wait status."""
    # Its orphans then stay our descendants, and so the job's.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = os.posix_spawnp(
            command[0], command, env, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
        )
    except OSError as error:
        common.warn(f"{command[0]}: {error.strerror}")
        return (127 if isinstance(error, FileNotFoundError) else 126) << 8

    def pass_on(number: int) -> None:
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():
            os.kill(child, number)

    with _handling(pass_on):
        while True:
            pid, status = os.wait()
            if pid == child:
                ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
                return status


def _in_foreground() -> bool:
    """The terminal then sends its signals to the command by itself."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
