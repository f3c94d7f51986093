"""Asks a driver or a disk from a child. A thread that is stuck there keeps its process alive."""

from __future__ import annotations

import contextlib
import marshal
import os
import select
import sys
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from gpuhooks.system.deadline import Deadline, TimedOut
from gpuhooks.system.errors import EXPECTED, Failure

T = TypeVar("T")
_SIGKILL = 9


class Child(Generic[T]):
    """Work that starts at once. It must return only built-in types."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._pipe, theirs = os.pipe()
        self._pid: int | None = os.fork()
        if not self._pid:
            _serve(work, theirs)
        os.close(theirs)

    def result(self, deadline: Deadline) -> T:
        data = b""
        try:
            while select.select([self._pipe], [], [], deadline.left())[0]:
                if not (more := os.read(self._pipe, 2**16)):
                    break
                data += more
            else:
                raise TimedOut("the driver did not answer in time")
        finally:
            os.close(self._pipe)
            with contextlib.suppress(ProcessLookupError):
                if self._pid:
                    os.kill(self._pid, _SIGKILL)
        try:
            error, value, crashes = marshal.loads(data)
        except (EOFError, ValueError):
            raise Failure("the driver's library crashed") from None
        if crashes:
            raise RuntimeError(f"a child crashed:\n{crashes[0]}")
        if error:
            raise Failure(error)
        result: T = value
        return result

    def is_gone(self) -> bool:
        """After `result`. One that is stuck in the kernel outlives SIGKILL."""
        with contextlib.suppress(ChildProcessError):
            if self._pid and not os.waitpid(self._pid, os.WNOHANG)[0]:
                return False
        self._pid = None
        return True


def _traceback(error: BaseException) -> str:
    import traceback

    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def _serve(work: Callable[[], Any], pipe: int) -> NoReturn:
    try:
        nothing = os.open(os.devnull, os.O_RDWR)
        # Whoever reads the command's output waits for all its writers.
        for fd in {0, 1, 2} - {pipe}:
            os.dup2(nothing, fd)
        answer: tuple[str | None, Any]
        crashes: list[str] = []
        # The threads of `work` report their bugs here.
        sys.excepthook = lambda _, error, __: crashes.append(_traceback(error))
        try:
            answer = None, work()
        except EXPECTED as error:
            answer = str(error), None
        except Exception as error:
            answer = None, None
            crashes.append(_traceback(error))
        with open(pipe, "wb") as out:
            out.write(marshal.dumps((*answer, crashes)))
    finally:
        os._exit(0)
