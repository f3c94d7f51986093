"""Runs the command of `gpuhooks run`, and passes signals on to it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Mapping

_PR_SET_CHILD_SUBREAPER = 36
_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


class Command:
    """While this is entered no ordinary signal ends us, so the Epilog always gets its turn."""

    def __init__(self, argv: list[str], *, keep_stdout: bool) -> None:
        self._argv, self._keep_stdout = argv, keep_stdout
        self._pid: int | None = None
        self._early: list[int] = []

    def __enter__(self) -> Command:
        numbers = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
        self._before = {number: signal.signal(number, self._pass_on) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _pass_on(self, number: int, frame: object) -> None:
        if self._pid is None:
            self._early.append(number)
        elif number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def execute(self, env: Mapping[str, str]) -> int:
        """Return the command's wait status."""
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # its orphans stay ours, and so the job's
        try:
            self._pid = os.posix_spawnp(
                self._argv[0],
                self._argv,
                env,
                file_actions=[] if self._keep_stdout else [(os.POSIX_SPAWN_DUP2, 2, 1)],
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
            for number in self._early:
                os.kill(self._pid, number)
            while (ended := os.wait())[0] != self._pid:
                pass
            return ended[1]
        except OSError as error:
            print(f"gpuhooks: {self._argv[0]}: {error.strerror}", file=sys.stderr)
            return (127 if isinstance(error, FileNotFoundError) else 126) << 8
        finally:
            self._pid = None
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _in_foreground() -> bool:
    """The terminal then sends its signals to the command by itself."""
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:  # there is no terminal, or it has hung up
        return False
