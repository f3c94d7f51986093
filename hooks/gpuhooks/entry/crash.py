"""Gets a bug's traceback to the node's log from a process that has no log of its own yet."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import traceback
from collections.abc import Callable

from gpuhooks.system.layout import TASK_CRASH, Layout

_MAX_BYTES = 4000  # the drop folder keeps no larger file
_PATIENCE_S = 5.0


def report(role: str, arguments: list[str], error: BaseException) -> None:
    job_id = os.environ.get("SLURM_JOB_ID")
    if role in ("task_prolog", "task_epilog"):
        _leave_for_the_epilog(Layout(*arguments), job_id, error)
    elif role != "hold":  # that one is a user's, whose command is told through its output
        from gpuhooks.node.lifecycle.last_resort import log_crash
        from gpuhooks.slurm.job import node_name

        node = node_name(os.environ) if role in ("prolog", "epilog") else arguments[1]
        log = functools.partial(log_crash, Layout(arguments[0], node), role, job_id, error)
        if role in ("prolog", "epilog"):
            _in_a_child(log)
        else:
            log()


def _in_a_child(work: Callable[[], None]) -> None:
    """The log's disk may hang. This shares no code with the watchdog, in which the bug may be."""
    ended, alive = os.pipe()
    if not os.fork():
        try:
            os.setsid()
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            work()
        finally:
            os._exit(0)
    os.close(alive)
    select.select([ended], [], [], _PATIENCE_S)
    os.close(ended)


def _leave_for_the_epilog(layout: Layout, job_id: str | None, error: BaseException) -> None:
    """A task hook runs as the job's user, who can write only the job's drop folder."""
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    with contextlib.suppress(OSError):  # in a container there may be no such folder
        for name in os.listdir(layout.drop):
            if name.startswith(f"{job_id}."):
                with open(f"{layout.drop}/{name}/{TASK_CRASH}", "wb") as file:
                    file.write(os.fsencode(text)[-_MAX_BYTES:])
