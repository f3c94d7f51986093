"""Structured events, for the node's log and for each job's own record."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

import structlog

from gpuhooks import files
from gpuhooks.deadline import Call, Deadline
from gpuhooks.records.store import EVENTS

Log = structlog.typing.FilteringBoundLogger
_PATIENCE_S = 0.25


class Events:
    """Never raises and never waits long: putting a GPU back must not depend on a disk."""

    def __init__(self, folder: str, node: str, hook: str) -> None:
        self._folder = folder
        self._path = os.path.join(folder, f"{node}.log")
        self._lines: list[tuple[object, str]] = []
        self._keep = hook != "sampler"  # which lives too long to remember its events
        self._stalled = False
        processors: list[Any] = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            structlog.processors.format_exc_info,
            self._emit,
        ]
        self.log: Log = structlog.wrap_logger(
            structlog.ReturnLogger(), processors, structlog.make_filtering_bound_logger(0)
        ).bind(format=1, node=node, hook=hook)

    def _emit(self, logger: object, method: str, event: dict[str, Any]) -> str:
        first = {key: event.pop(key, None) for key in ("time", "level", "event", "job", "gpu")}
        line = json.dumps({**first, **event}, default=str) + "\n"
        if self._keep:
            self._lines.append((first["job"], line))
        writing = Call(lambda: self._append(line))
        self._stalled = not writing.done(Deadline(0.01 if self._stalled else _PATIENCE_S))
        return line

    def _append(self, line: str) -> None:
        files.make_folder(self._folder)
        _append(self._path, line, None)

    def copy_to_record(self, job_id: str, folder: str, readers: files.Readers) -> None:
        """Move the job's events so far into its record."""
        lines, self._lines = self._lines, []
        self._lines += [entry for entry in lines if entry[0] != job_id]
        with contextlib.suppress(OSError):
            text = "".join(line for job, line in lines if job == job_id)
            _append(os.path.join(folder, EVENTS), text, readers)


def _append(path: str, text: str, readers: files.Readers | None) -> None:
    fd = files.open_to_append(path, readers)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)
