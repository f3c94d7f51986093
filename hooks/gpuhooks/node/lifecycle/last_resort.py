"""Logs a bug that a process meets before it has opened its own log."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING

from gpuhooks.node.logs import crashes
from gpuhooks.node.logs.queued import EventQueue
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.layout import Layout

if TYPE_CHECKING:
    from gpuhooks.policy.config import Config

_PATIENCE_S = 5.0


def log_crash(layout: Layout, hook: str, job_id: str | None, error: BaseException) -> None:
    """All but the log is imported late, since the bug may be in any module."""
    reporting, config = sys.excepthook, None
    sys.excepthook = sys.__excepthook__  # a second bug on the way must not lead back here
    try:
        try:
            from gpuhooks.policy.loader import last_good

            config = last_good(layout)
        finally:
            with contextlib.suppress(OSError):  # /run is full, but the log may not be
                layout.create()
            queue = EventQueue(layout, (config and config.paths.log) or layout.default_log, hook)
            crashes.log_unhandled(queue.log.bind(job=job_id), error)
            queue.flush()
        if config and config.paths.textfile:
            Call(lambda: _publish(layout, config)).done(Deadline(_PATIENCE_S))
    finally:
        sys.excepthook = reporting


def _publish(layout: Layout, config: Config) -> None:
    """After a broken upgrade every hook may end here, and no filing step ever start."""
    from gpuhooks.node.filing.exporters.publish import publish
    from gpuhooks.node.site import site_for

    publish(layout, site_for(config, layout))
