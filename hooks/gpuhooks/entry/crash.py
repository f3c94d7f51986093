"""Gets a bug's traceback to the node's log from a process that has no log of its own yet."""

from __future__ import annotations

import contextlib
import os
import traceback

from gpuhooks.system.layout import TASK_CRASH, Layout

_MAX_BYTES = 4000  # the drop folder keeps no larger file


def report(role: str, arguments: list[str], error: BaseException) -> None:
    job_id = os.environ.get("SLURM_JOB_ID")
    if role in ("task_prolog", "task_epilog"):
        _leave_for_the_epilog(Layout(*arguments), job_id, error)
    elif role != "hold":  # that one is a user's, whose command is told through its output
        from gpuhooks.node.lifecycle.last_resort import log_crash
        from gpuhooks.slurm.job import node_name

        node = node_name(os.environ) if role in ("prolog", "epilog") else arguments[1]
        log_crash(Layout(arguments[0], node), role, job_id, error)


def _leave_for_the_epilog(layout: Layout, job_id: str | None, error: BaseException) -> None:
    """A task hook runs as the job's user, who can write only the job's drop folder."""
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    with contextlib.suppress(OSError):  # in a container there may be no such folder
        for name in os.listdir(layout.drop):
            if name.startswith(f"{job_id}."):
                with open(f"{layout.drop}/{name}/{TASK_CRASH}", "wb") as file:
                    file.write(os.fsencode(text)[-_MAX_BYTES:])
