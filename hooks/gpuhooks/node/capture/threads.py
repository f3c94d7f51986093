"""Reads each GPU in a thread of its own, so that one that hangs holds up no other."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Mapping

from gpuhooks.hardware.backend import Backend
from gpuhooks.hardware.readings import Reading
from gpuhooks.node.capture.reader import Needs, NoReading, Reader, Source
from gpuhooks.system.deadline import Deadline, boot_time
from gpuhooks.system.errors import Failure, report_crash
from gpuhooks.system.layout import Layout

_STUCK_S = 5.0
_Work = Callable[[Source], Reading]
_Place = Callable[[str, "int | None"], Source]  # makes a GPU's source, from its UUID and index


class _Thread:
    """Lives as long as its GPU is watched: starting one costs as much as a tick's driver calls."""

    def __init__(self, uuid: str, index: int | None, place: _Place) -> None:
        self._gpu, self._place, self._source = (uuid, index), place, place(uuid, index)
        self.needs = Needs()
        self.started_at: float | None = None  # None: it has no work, and no result waiting
        self.has_ended = False
        self._work: _Work | None = None
        self._result: Reading = NoReading()
        self._untold: list[Reading] = []  # the last news of earlier sources
        self._using = threading.Lock()
        # Bare locks as signals, since a queue or an event takes several times the CPU.
        self._asked, self._answered = threading.Lock(), threading.Lock()
        self._asked.acquire()
        self._answered.acquire()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while self._asked.acquire() and (work := self._work):
            with self._using:
                self._result = result = _tried(work, self._source)
                while self._untold:
                    news = self._untold.pop()
                    result.xids = [*news.xids, *result.xids]
                    result.ecc_errors += news.ecc_errors
            self._answered.release()
        with self._using:
            _tried(_close, self._source)
            self.has_ended = True

    def ask(self, work: _Work | None, now: float) -> None:
        """With None, end."""
        self._work, self.started_at = work, now
        self._asked.release()

    def answer(self, wait_s: float) -> Reading | None:
        if not self._answered.acquire(timeout=wait_s):
            return None
        self.started_at = None
        return self._result

    def move(self, place: _Place, *, must: bool) -> None:
        """Go on from another source. Both are open for a moment, so that no event is missed."""
        if place is self._place:
            return
        new = place(*self._gpu)
        try:
            if self._work or self.started_at is None:  # else it is ending
                new.prepare(boot_time(), self.needs)
        except Failure:
            if not (must or isinstance(self._result, NoReading)):
                _tried(_close, new)
                raise
        with self._using:
            if self.has_ended:
                _tried(_close, new)
                return
            _tried(_news, new)  # The old one has these too.
            self._untold.append(_tried(_news, self._source))
            _tried(_close, self._source)
            self._place, self._source = place, new


def _tried(work: _Work, source: Source) -> Reading:
    try:
        return work(source)
    except Failure as error:
        return NoReading(error)
    except Exception as error:
        return NoReading(report_crash(error))


def _news(source: Source) -> Reading:
    return source.news(boot_time(), cut=False)


def _close(source: Source) -> Reading:
    source.close()
    return NoReading()


class ReaderThreads:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._threads: dict[str, _Thread] = {}
        self._ending: list[_Thread] = []
        self._here: _Place = functools.partial(Reader, backend)
        self._place: _Place = self._here
        self._changing = threading.Lock()  # the threads, or the place
        self._opened: set[str] = set()  # since we last connected to the driver

    def watch(self, uuid: str, index: int | None) -> None:
        with self._changing:
            if uuid not in self._threads:
                self._threads[uuid] = _Thread(uuid, index, self._place)
                self._opened.add(uuid)

    def read(
        self, needs: Mapping[str, Needs], now: float, patience: Deadline
    ) -> dict[str, Reading]:
        """A reading for each GPU, or a `NoReading`, but for those that are only slow so far."""

        def work(uuid: str) -> _Work:
            self._threads[uuid].needs = its = needs[uuid]
            return lambda source: source.read(now, its)

        return self._do({uuid: work(uuid) for uuid in needs}, now, patience)

    def news(self, cuts: Mapping[str, bool], now: float, patience: Deadline) -> dict[str, Reading]:
        def work(cut: bool) -> _Work:
            return lambda source: source.news(now, cut)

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
                results[uuid] = NoReading()
        return results

    def keep_only(self, uuids: Collection[str]) -> None:
        with self._changing:
            self._ending = [thread for thread in self._ending if not thread.has_ended]
            for uuid, thread in list(self._threads.items()):
                if uuid not in uuids and (thread.started_at is None or thread.answer(0)):
                    self._ending.append(self._threads.pop(uuid))
                    thread.ask(None, 0)

    def holds_too_many(self) -> bool:
        """Whether the driver keeps a GPU open for us that we no longer read."""
        with self._changing:
            return not self._opened.issubset(self._threads)

    def let_go(self, layout: Layout) -> None:
        """Close those GPUs. The others' readings go on meanwhile, so call it from another thread.

        A driver lets go of one GPU only with all the rest. Those would miss samples and events,
        and without persistence mode lose their settings and counters, so a bridge keeps them.
        """
        from gpuhooks.node.capture.bridge import Bridge

        with contextlib.closing(Bridge(layout, self._backend.simulation)) as bridge:
            try:
                self._move_all(bridge.reader, must=False)
                self._backend.close()
                with self._changing:
                    self._opened = set(self._threads)
            finally:
                self._move_all(self._here, must=True)

    def _move_all(self, place: _Place, *, must: bool) -> None:
        with self._changing:
            self._place, threads = place, [*self._threads.values(), *self._ending]
        for thread in threads:
            thread.move(place, must=must)
