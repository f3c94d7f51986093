"""Does the sampler's work on the spool in a thread, so that a disk that hangs stops no tick."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from typing import TypeVar

from gpuhooks.system.errors import Failure, report_crash

T = TypeVar("T")
_PATIENCE_S = 1.5  # less than makes a gap in the samples
_MAX_BYTES = 32 * 2**20  # of rows that wait: some hours of a full node's


class Spool:
    def __init__(self) -> None:
        self._queue: collections.deque[tuple[Callable[[], object], int]] = collections.deque()
        self._added_bytes = self._written_bytes = 0  # each thread changes only one of them
        self._is_working = False
        # Bare locks as signals, since a queue or an event takes several times the CPU.
        self._asked, self._done = threading.Lock(), threading.Lock()
        self._asked.acquire()
        self._done.acquire()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while self._asked.acquire():
            while self._queue:
                work, size = self._queue.popleft()
                try:
                    work()
                except Exception as error:
                    report_crash(error)
                self._written_bytes += size
            self._done.release()

    @property
    def is_behind(self) -> bool:
        return self._is_working or bool(self._queue)

    @property
    def is_full(self) -> bool:
        return self._added_bytes - self._written_bytes > _MAX_BYTES

    def add(self, work: Callable[[], object], size: int = 0) -> None:
        """It is done after all that was added before, and handles its own errors."""
        self._added_bytes += size
        self._queue.append((work, size))

    def flush(self) -> None:
        """Wait for what was added, but only once for a disk that hangs."""
        if self._is_working and self._done.acquire(blocking=False):
            self._is_working = False
        if self._queue and not self._is_working:
            self._asked.release()
            self._is_working = not self._done.acquire(timeout=_PATIENCE_S)

    def fetch(self, read: Callable[[], T]) -> T:
        found: list[T] = []
        self.flush()
        if not self.is_behind:
            self.add(lambda: found.append(read()))
            self.flush()
        if not found:
            raise Failure("the spool is not answering")
        return found[0]
