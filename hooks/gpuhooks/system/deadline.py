"""Bounded waits. Nothing can interrupt a stuck driver call or mount, so they get a thread."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from gpuhooks.system.errors import EXPECTED, Failure, report_crash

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

    def part(self, fraction: float) -> Deadline:
        """A deadline for one step, which leaves the rest of the time to the steps after it."""
        return Deadline(self.left() * fraction)

    def poll(self, ready: Callable[[], bool], every: float = 0.005) -> bool:
        pause = every / 32  # most waits are for a lock that is held for under a millisecond
        while not ready():
            if not self.left():
                return False
            time.sleep(min(pause := min(2 * pause, every), self.left()))
        return True


class Call(Generic[T]):
    """Work that starts at once and may be abandoned."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except EXPECTED as error:
            self._error = error
        except Exception as error:  # reported at once, since nobody may ever ask for the result
            self._error = report_crash(error)

    def done(self, deadline: Deadline | None = None) -> bool:
        self._thread.join(deadline.left() if deadline else 0)
        return not self._thread.is_alive()

    def join(self) -> None:
        self._thread.join()

    def result(self, deadline: Deadline, what: str = "the driver") -> T:
        if not self.done(deadline):
            raise TimedOut(f"{what} did not answer in time")
        if self._error:
            raise self._error
        return self._value


def calls_for(work: Callable[[K], T], keys: Iterable[K]) -> dict[K, Call[T]]:
    """A call for each key, such that one that hangs holds up no other.

    Each gets a head start: threads that take turns with the GIL need twice the time for quick work.
    """
    calls: dict[K, Call[T]] = {}
    before = None
    for key in keys:
        if before:
            before.done(Deadline(_HEAD_START_S))
        calls[key] = before = Call(functools.partial(work, key))
    return calls
