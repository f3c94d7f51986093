"""Tells at once that a task has ended. Its job's cgroup may have only milliseconds left."""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Callable

from gpuhooks.system.errors import report_crash

_MAX_WATCHED = 256  # each takes a file descriptor


class TaskEnds:
    """It has a thread, since the sampler's own may be waiting for a GPU."""

    def __init__(self) -> None:
        self._poll: select.epoll | None = None
        self._watched: dict[int, Callable[[], None]] = {}

    def watch(self, pid: int, on_end: Callable[[], None]) -> None:
        if len(self._watched) >= _MAX_WATCHED:
            return
        try:
            fd = os.pidfd_open(pid)
        except (AttributeError, OSError):  # it has ended, or Linux is older than 5.3
            return
        if self._poll is None:
            self._poll = select.epoll()
            threading.Thread(target=self._run, args=(self._poll,), daemon=True).start()
        self._watched[fd] = on_end
        self._poll.register(fd, select.EPOLLIN)

    def _run(self, poll: select.epoll) -> None:
        while True:
            calls = set()
            for fd, _ in poll.poll():
                poll.unregister(fd)
                calls.add(self._watched.pop(fd))
                os.close(fd)
            for call in calls:
                try:
                    call()
                except Exception as error:
                    report_crash(error)
