"""The structlog logger of the sampler, the filing step, the helpers and the commands."""

from __future__ import annotations

import structlog
from structlog.typing import EventDict

from gpuhooks.node.logs import Log, crashes
from gpuhooks.node.logs.file import LogFile, context_of
from gpuhooks.system.layout import Layout


class _ToFile:
    def __init__(self, file: LogFile) -> None:
        self._file = file

    def msg(self, line: str) -> None:
        self._file.append(line + "\n")

    info = warning = error = msg


def logger(layout: Layout, folder: str, hook: str) -> Log:
    """`hook` names the kind of process, or the command."""

    def count_crash(_: object, __: str, event: EventDict) -> EventDict:
        if "exception" in event:
            crashes.note(layout, dict(event))
        return event

    processors: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%Y-%m-%dT%H:%M:%S.%fZ", utc=True, key="time"),
        structlog.processors.format_exc_info,
        count_crash,
        _lead_with_time,
        structlog.processors.JSONRenderer(default=str),
    ]
    file = _ToFile(LogFile(folder, layout.node))
    log: Log = structlog.wrap_logger(file, processors).bind(**context_of(layout.node, hook))
    return log


def _lead_with_time(_: object, __: str, event: EventDict) -> EventDict:
    return {key: event[key] for key in ("time", "level", "event")} | dict(event)
