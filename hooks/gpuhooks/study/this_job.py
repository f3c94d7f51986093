"""The job that a command runs in, under Slurm or `gpuhooks run`, and the way into its record."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from gpuhooks.entry.task_prolog import read_verdicts
from gpuhooks.node.control import drop
from gpuhooks.records import marks
from gpuhooks.system import files, schema
from gpuhooks.system.deadline import Deadline, boot_time
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.layout import Layout

RUN = "GPUHOOKS_RUN"  # root, node, job id and script, as `gpuhooks run` tells its command
_CROWDED = drop.MAX_FILES * 3 // 4
_PATIENCE_S = 10


class MarkNotKept(Failure):
    """The mark is sound, but the node can't take it."""


class ThisJob(NamedTuple):  # `gpuhooks mark` would take longer to start with a dataclass.
    id: str
    layout: Layout
    under_slurm: bool
    script: str | None = None  # Only `gpuhooks run` names it.

    def leave(self, kind: str, name: str | None, metrics: dict[str, float]) -> None:
        """Put a mark in the drop folder, from which the sampler or the Epilog takes it."""
        mark = marks.Mark(marks.FORMAT, kind, boot_time(), os.getpid(), name, metrics)
        text = schema.dumps(mark)
        if len(text) > drop.MAX_FILE_BYTES:
            raise InputError("the mark is too long: use shorter names")
        folder = self._drop_folder()
        try:
            if not Deadline(_PATIENCE_S).poll(lambda: len(os.listdir(folder)) < _CROWDED, 0.1):
                raise MarkNotKept(
                    f"nothing collects the marks in {folder}: the sampler may have died"
                )
            files.write(f"{folder}/{drop.MARK_PREFIX}{mark.elapsed_s}.{mark.pid}", text)
        except OSError as error:
            raise MarkNotKept(str(error)) from error

    def _drop_folder(self) -> str:
        try:
            verdicts = read_verdicts(self.layout, self.id)
        except OSError:  # No hook has run on this node.
            verdicts = []
        for verdict in verdicts:
            if verdict["record"]:
                return str(verdict["drop"])
        raise MarkNotKept(f"job {self.id} has no record on {self.layout.node}")


def find(root: str, node: str) -> ThisJob | None:
    """`root` and `node` say where a Slurm job's state is. A run tells that itself."""
    if run := _run():
        return run
    job_id = os.environ.get("SLURM_JOB_ID")
    return ThisJob(job_id, Layout(root, node), under_slurm=True) if job_id else None


def _run() -> ThisJob | None:
    try:
        told = json.loads(os.environ.get(RUN, "null"))
    except json.JSONDecodeError:
        return None
    if not isinstance(told, list) or len(told) != 4:
        return None
    root, node, job_id, script = told
    if not all(isinstance(text, str) for text in (root, node, job_id, script or "")):
        return None
    layout = Layout(root, node)
    try:
        verdicts = files.names_in(layout.verdicts)
    except OSError:  # The run is another user's, whose state is private.
        return None
    # A job that was submitted from a run inherits the variable, and outlives the run.
    if any(name.startswith(f"{job_id}.") for name in verdicts):
        return ThisJob(job_id, layout, under_slurm=False, script=script)
    return None
