"""Logs a bug that a process meets before it has opened its own log."""

from __future__ import annotations

from gpuhooks.node.logs.queued import EventQueue
from gpuhooks.system.layout import Layout


def log_crash(layout: Layout, hook: str, job_id: str | None, error: BaseException) -> None:
    """This needs the standard library alone, as the bug may be that another one is missing."""
    folder = layout.default_log
    try:
        from gpuhooks.policy.loader import last_good

        if config := last_good(layout):
            folder = config.paths.log or folder
    finally:  # also if the bug is in the config's code
        queue = EventQueue(layout, folder, hook)
        queue.log.error("crashed", job=job_id, error=repr(error), exc_info=error)
        queue.flush()
