"""Bounded waits. Nothing can interrupt a stuck driver call or mount, so they get a thread."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from gpuhooks.system.errors import EXPECTED, Crashed, Failure, report_crash

T = TypeVar("T")
K = TypeVar("K")

_HEAD_START_S = 0.005


def boot_time() -> float:
    """Seconds since boot: the same in every process, and deaf to the wall clock."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def boot_id() -> str | None:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except (FileNotFoundError, PermissionError):  # as in some sandboxes
        return None


class TimedOut(Failure):
    pass


class Deadline:
    def __init__(self, seconds: float, start: float | None = None) -> None:
        self.at = (time.monotonic() if start is None else start) + seconds

    def left(self) -> float:
        return max(0.0, self.at - time.monotonic())

    def within(self, seconds: float) -> Deadline:
        """For a wait that has a reason of its own to end after `seconds`."""
        return Deadline(min(seconds, self.left()))

    def poll(self, ready: Callable[[], bool], every: float = 0.005) -> bool:
        pause = every / 32  # most waits are for a lock that is held for under a millisecond
        while not ready():
            if not self.left():
                return False
            time.sleep(min(pause := min(2 * pause, every), self.left()))
        return True


class Call(Generic[T]):
    """Work that starts at once, in a thread, and may be abandoned."""

    def __init__(self, work: Callable[[], T], *, start: bool = True) -> None:
        self._work = work
        self.error: Exception | None = None
        self.took_s = 0.0
        self._finished = threading.Event()
        _unfinished.add(self)
        try:
            if start:
                threading.Thread(target=self._run, daemon=True).start()
        except Exception:  # as at the limit of threads
            _unfinished.discard(self)
            raise

    def _run(self) -> None:
        began = time.monotonic()
        try:
            self._value = self._work()
        except EXPECTED as error:
            self.error = error
        except Exception as error:  # reported at once, since nobody may ever ask for the result
            self.error = Crashed(repr(error))  # should even the report fail
            self.error = report_crash(error)
        finally:
            self.took_s = time.monotonic() - began
            _unfinished.discard(self)
            self._finished.set()

    def done(self, deadline: Deadline | None = None) -> bool:
        return self._finished.wait(deadline.left()) if deadline else self._finished.is_set()

    def join(self) -> None:
        self._finished.wait()

    def succeeded(self) -> bool:
        return self._finished.is_set() and self.error is None

    def result(self, deadline: Deadline, what: str = "the driver") -> T:
        if not self.done(deadline):
            raise TimedOut(f"{what} did not answer in time")
        if self.error:
            raise self.error
        return self._value


_unfinished: set[Call[Any]] = set()


def any_call_is_unfinished() -> bool:
    return bool(_unfinished)


def wait_for_any(calls: Sequence[Call[Any]], deadline: Deadline) -> bool:
    """Return whether one of them has finished."""
    while not any(call.done() for call in calls):
        if not (calls and deadline.left()):
            return False
        calls[0].done(deadline.within(0.02))
    return True


def wait_for_most(calls: Iterable[Call[Any]], deadline: Deadline, lag_s: float = 1.0) -> None:
    """Wait for all the calls, but not for one that lags `lag_s` behind the last to finish.

    While none has finished it is the driver that is slow, and that is waited for.
    """
    waiting, patience = list(calls), deadline
    while wait_for_any(waiting, patience):
        waiting, patience = [call for call in waiting if not call.done()], deadline.within(lag_s)


def calls_for(work: Callable[[K], T], keys: Iterable[K]) -> dict[K, Call[T]]:
    """A call for each key, such that one that hangs holds up no other.

    One thread takes them in turn for as long as each is quick, and a slow one leaves the rest to a
    new thread. A thread for each of eight GPUs would cost a Prolog a tenth of its time.
    """
    calls = {key: Call(functools.partial(work, key), start=False) for key in keys}
    waiting, head_start = list(reversed(calls.values())), Deadline(0)

    def take_in_turn() -> None:
        nonlocal head_start
        while True:
            try:
                call = waiting.pop()
            except IndexError:
                return
            head_start = Deadline(_HEAD_START_S)
            call._run()

    while waiting:
        head_start = Deadline(_HEAD_START_S)
        (thread := threading.Thread(target=take_in_turn, daemon=True)).start()
        while waiting and (left_s := head_start.left()):
            thread.join(left_s)
    return calls
