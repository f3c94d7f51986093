"""Structured events, for the node's log and for each job's own record."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from gpuhooks.records.store import EVENTS
from gpuhooks.system import files
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.imports import postponed

Event = dict[str, Any]
_PATIENCE_S = 5.0
_MAX_QUEUE_BYTES = 2**24


class Log:
    """Called like a structlog logger, which takes longer to import than a Prolog may."""

    def __init__(self, emit: Callable[[Event], None], context: Event) -> None:
        self._emit, self._context = emit, context

    def bind(self, **context: object) -> Log:
        return Log(self._emit, {**self._context, **context})

    def info(self, event: str, /, **fields: object) -> None:
        self._log("info", event, fields)

    def warning(self, event: str, /, **fields: object) -> None:
        self._log("warning", event, fields)

    def error(self, event: str, /, exc_info: bool = False, **fields: object) -> None:
        if exc_info:
            import traceback

            fields["exception"] = traceback.format_exc().rstrip()
        self._log("error", event, fields)

    def exception(self, event: str, /, **fields: object) -> None:
        self.error(event, exc_info=True, **fields)

    def _log(self, level: str, event: str, fields: Event) -> None:
        seconds, micros = divmod(time.time_ns() // 1000, 10**6)
        now = time.strftime(f"%Y-%m-%dT%H:%M:%S.{micros:06}Z", time.gmtime(seconds))
        first = {"time": now, "level": level, "event": event, "job": None, "gpu": None}
        self._emit({**first, **self._context, **fields})


class Events:
    """Never raises and never waits long: putting a GPU back must not depend on a disk.

    Given a `queue`, a file in /run, events wait there until `flush`. If this process is killed
    first, another passes the file to its own `flush`.
    """

    def __init__(self, folder: str, node: str, hook: str, queue: str | None = None) -> None:
        self._path, self._queue = os.path.join(folder, f"{node}.log"), queue
        self._queued: list[Event] = []
        self._uncopied: list[Event] = []
        self._keep = queue is not None
        self._switching = threading.Lock()
        self._stalled = False
        self.log = Log(self._emit, {"format": 1, "node": node, "hook": hook})

    def _emit(self, event: Event) -> None:
        with self._switching:
            self._uncopied += [event] * self._keep
            if self._queue:
                self._queued.append(event)
                with contextlib.suppress(OSError):
                    _append(self._queue, _lines([event]))
                return
        self._publish([event])

    def flush(self, orphans: Iterable[str] = ()) -> None:
        """Write out what is queued. Later events go straight to the log."""
        orphans = list(orphans)
        events = [event for path in orphans for event in _read_queue(path)]
        with self._switching:
            queue, self._queue = self._queue, None
            events, self._queued = events + self._queued, []
        if events:
            self._publish(events)
        for path in filter(None, [*orphans, queue]):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _publish(self, events: list[Event]) -> None:
        with contextlib.suppress(ImportError):  # in mid-upgrade
            text = _render(events)
            writing = Call(lambda: self._write(text))
            self._stalled = not writing.done(Deadline(0.01 if self._stalled else _PATIENCE_S))

    def _write(self, text: str) -> None:
        files.make_folder(os.path.dirname(self._path))
        _append(self._path, text)

    def copy_to_record(self, job_id: str, folder: str, readers: files.Readers) -> None:
        """Move the job's events so far into its record."""
        with self._switching:
            events = [event for event in self._uncopied if event["job"] == job_id]
            self._uncopied = [event for event in self._uncopied if event["job"] != job_id]
        with contextlib.suppress(OSError):
            _append(os.path.join(folder, EVENTS), _lines(events), readers)


def _render(events: Iterable[Event]) -> str:
    # Half of its cost is asyncio, for calls that we don't make.
    with postponed("asyncio"):
        import structlog

    render = structlog.processors.JSONRenderer(default=str)
    log = structlog.wrap_logger(structlog.ReturnLogger(), [render], structlog.BoundLogger)
    return "".join(log.new(**event).msg() + "\n" for event in events)


def _lines(events: Iterable[Event]) -> str:
    return "".join(json.dumps(event, default=str) + "\n" for event in events)


def _read_queue(path: str) -> list[Event]:
    events = []
    with contextlib.suppress(OSError):
        for line in files.read(path, _MAX_QUEUE_BYTES).splitlines():
            with contextlib.suppress(ValueError):  # torn
                events.append(json.loads(line))
    return events


def _append(path: str, text: str, readers: files.Readers | None = None) -> None:
    fd = files.open_to_append(path, readers)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)
