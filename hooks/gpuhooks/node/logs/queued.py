"""The log of a hook's worker. structlog takes longer to import than a whole Prolog may.

Its events wait in /run until the hook has returned. If the worker is killed before then, the next
one writes them out.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable

from gpuhooks.node.logs import Event, crashes
from gpuhooks.node.logs.file import LogFile, context_of
from gpuhooks.records.store import EVENTS
from gpuhooks.system import files
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import is_running, read_stat

_MAX_QUEUE_BYTES = 2**24


class QueuedLog:
    def __init__(self, emit: Callable[[Event], None], context: Event) -> None:
        self._emit, self._context = emit, context

    def bind(self, **context: object) -> QueuedLog:
        return QueuedLog(self._emit, {**self._context, **context})

    def info(self, event: str, /, **fields: object) -> None:
        self._log("info", event, fields)

    def warning(self, event: str, /, **fields: object) -> None:
        self._log("warning", event, fields)

    def error(self, event: str, /, **fields: object) -> None:
        if given := fields.pop("exc_info", None):
            import traceback

            if isinstance(given, BaseException):
                lines = traceback.format_exception(type(given), given, given.__traceback__)
            else:
                lines = [traceback.format_exc()]
            fields["exception"] = "".join(lines).rstrip()
        self._log("error", event, fields)

    def _log(self, level: str, event: str, fields: Event) -> None:
        seconds, micros = divmod(time.time_ns() // 1000, 10**6)
        now = time.strftime(f"%Y-%m-%dT%H:%M:%S.{micros:06}Z", time.gmtime(seconds))
        self._emit({"time": now, "level": level, "event": event, **self._context, **fields})


class EventQueue:
    """A file named after this process. While it is there, others know that a worker is at work."""

    def __init__(self, layout: Layout, folder: str, hook: str) -> None:
        self._layout, self._file = layout, LogFile(folder, layout.node)
        self._path = f"{layout.events}/{os.getpid()}.{read_stat(os.getpid()).start_ticks}"
        self._queued: list[Event] | None = []  # None once it is flushed
        self._uncopied: list[Event] = []
        self._switching = threading.Lock()
        self.log = QueuedLog(self._emit, context_of(layout.node, hook))

    def _emit(self, event: Event) -> None:
        if "exception" in event:
            crashes.note(self._layout, event)
        with self._switching:
            self._uncopied.append(event)
            if self._queued is not None:
                self._queued.append(event)
                with contextlib.suppress(OSError):  # /run is full: they are still in memory
                    files.append(self._path, _lines([event]))
                return
        self._file.append(_lines([event]))

    def flush(self) -> None:
        """Write out our events, and those of killed workers. Later ones go straight to the log."""
        adopted = self._adopt()
        with self._switching:
            ours, self._queued = self._queued or [], None
        if text := "".join(map(_whole_lines, adopted)) + _lines(ours):
            self._file.append(text)
        for path in (*adopted, self._path):
            with contextlib.suppress(OSError):  # it was never made, or /run is read-only
                os.unlink(path)

    def _adopt(self) -> list[str]:
        adopted = []
        for name in files.names_in(self._layout.events):
            if not _is_at_work(name):
                path = f"{self._path}.{os.urandom(4).hex()}"
                with contextlib.suppress(OSError):  # another worker's rename came first
                    os.rename(f"{self._layout.events}/{name}", path)
                    adopted.append(path)
        return adopted

    def copy_to_record(self, job_id: str, folder: str, readers: files.Readers) -> None:
        """Move the job's events so far into its record."""
        with self._switching:
            events = [event for event in self._uncopied if event["job"] == job_id]
            self._uncopied = [event for event in self._uncopied if event["job"] != job_id]
        with contextlib.suppress(OSError):  # the spool is full: the node's log has them too
            files.append(os.path.join(folder, EVENTS), _lines(events), readers)


def a_worker_is_at_work(layout: Layout) -> bool:
    return any(map(_is_at_work, files.names_in(layout.events)))


def _is_at_work(queue_name: str) -> bool:
    pid, start_ticks, *_ = queue_name.split(".")
    return is_running(int(pid), int(start_ticks))


def _lines(events: Iterable[Event]) -> str:
    return "".join(json.dumps(event, default=str) + "\n" for event in events)


def _whole_lines(path: str) -> str:
    """A kill or a full disk may have torn some of a queue's lines."""
    events = []
    with contextlib.suppress(OSError):  # it is over the limit
        for line in files.read(path, _MAX_QUEUE_BYTES).splitlines():
            with contextlib.suppress(ValueError):
                events.append(json.loads(line))
    return _lines(events)
