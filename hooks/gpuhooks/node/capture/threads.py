"""Reads each GPU in a thread of its own, so that one that hangs holds up no other."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping

from gpuhooks.hardware.backend import Backend
from gpuhooks.hardware.readings import Reading
from gpuhooks.node.capture.reader import Reader
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure, report_crash

_STUCK_S = 5.0
_Work = Callable[[Reader], Reading]


def _failed(why: str) -> Reading:
    reading = Reading({})
    reading.errors = (why,)
    return reading


class _Thread:
    """Lives as long as its GPU is watched: starting one costs as much as a tick's driver calls."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.started_at: float | None = None  # None: it has no work, and no result waiting
        self._work: _Work | None = None
        self._result: Reading = Reading({})
        # Bare locks as signals, since a queue or an event takes several times the CPU.
        self._asked, self._answered = threading.Lock(), threading.Lock()
        self._asked.acquire()
        self._answered.acquire()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while self._asked.acquire() and (work := self._work):
            try:
                self._result = work(self.reader)
            except Failure as error:
                self._result = _failed(str(error))
            except Exception as error:
                self._result = _failed(str(report_crash(error)))
            self._answered.release()
        try:
            self.reader.close()
        except Exception as error:
            report_crash(error)

    def ask(self, work: _Work | None, now: float) -> None:
        """With None, end."""
        self._work, self.started_at = work, now
        self._asked.release()

    def answer(self, wait_s: float) -> Reading | None:
        if not self._answered.acquire(timeout=wait_s):
            return None
        self.started_at = None
        return self._result


class ReaderThreads:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._threads: dict[str, _Thread] = {}

    def reader(self, uuid: str) -> Reader:
        if uuid not in self._threads:
            self._threads[uuid] = _Thread(Reader(self._backend, uuid))
        return self._threads[uuid].reader

    def read(self, uuids: Collection[str], now: float, patience: Deadline) -> dict[str, Reading]:
        """A reading for each GPU, perhaps only of an error, but for those that are slow so far."""
        return self._do(dict.fromkeys(uuids, lambda reader: reader.read(now)), now, patience)

    def news(self, cuts: Mapping[str, bool], now: float, patience: Deadline) -> dict[str, Reading]:
        def work(cut: bool) -> _Work:
            return lambda reader: reader.news(now, cut)

        free = [uuid for uuid in cuts if self._threads[uuid].started_at is None]
        return self._do({uuid: work(cuts[uuid]) for uuid in free}, now, patience)

    def _do(self, work: Mapping[str, _Work], now: float, patience: Deadline) -> dict[str, Reading]:
        results, waiting = {}, {}
        for uuid in work:
            thread = self._threads[uuid]
            waiting[uuid] = thread.started_at
            if thread.started_at is None:
                thread.ask(work[uuid], now)
        for uuid, since in waiting.items():
            reading = self._threads[uuid].answer(patience.left() if since is None else 0)
            stuck = since is not None and now - since >= _STUCK_S
            if reading:
                reading.values = {} if stuck else reading.values  # too old to be this tick's
                results[uuid] = reading
            elif stuck:
                results[uuid] = _failed("the driver is not answering")
        return results

    def keep_only(self, uuids: Collection[str]) -> None:
        for uuid, thread in list(self._threads.items()):
            if uuid not in uuids and (thread.started_at is None or thread.answer(0)):
                self._threads.pop(uuid).ask(None, 0)
