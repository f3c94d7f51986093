"""The job that a command runs in, under Slurm or `gpuhooks run`, and the way into its record."""

from __future__ import annotations

import argparse
import contextlib
import json
import os

from gpuhooks.entry.task_prolog import read_verdicts
from gpuhooks.node.control import drop
from gpuhooks.records import marks
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass
from gpuhooks.system.deadline import Deadline, boot_time
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.layout import Layout

RUN = "GPUHOOKS_RUN"  # root, node, job id and script, as `gpuhooks run` tells its command
_CROWDED = drop.MAX_FILES * 3 // 4
_PATIENCE_S = 10


@dataclass
class ThisJob:
    id: str
    layout: Layout
    under_slurm: bool
    script: str | None = None  # of a run

    def leave(self, kind: str, name: str | None, metrics: dict[str, float]) -> None:
        """Put a mark in the drop folder, from which the sampler or the Epilog takes it."""
        mark = marks.Mark(marks.FORMAT, kind, boot_time(), os.getpid(), name, metrics)
        text = schema.dumps(mark)
        if len(text) > drop.MAX_FILE_BYTES:
            raise InputError("the mark is too long: use shorter names")
        folder = self._drop_folder()
        if not Deadline(_PATIENCE_S).poll(lambda: len(os.listdir(folder)) < _CROWDED, 0.1):
            raise Failure(f"nothing collects the marks in {folder}: the sampler may have died")
        files.write(f"{folder}/{drop.MARK_PREFIX}{mark.elapsed_s}.{mark.pid}", text)

    def _drop_folder(self) -> str:
        with contextlib.suppress(OSError):
            for verdict in read_verdicts(self.layout, self.id):
                if verdict["record"]:
                    return str(verdict["drop"])
        raise Failure(f"job {self.id} has no record on {self.layout.node}")


def find(args: argparse.Namespace) -> ThisJob | None:
    with contextlib.suppress(KeyError, OSError, TypeError, ValueError):
        root, node, job_id, script = json.loads(os.environ[RUN])
        layout = Layout(root, node)
        # A job that was submitted from a run inherits the variable, and outlives the run.
        if any(name.startswith(f"{job_id}.") for name in files.names_in(layout.verdicts)):
            return ThisJob(job_id, layout, under_slurm=False, script=script)
    job_id = os.environ.get("SLURM_JOB_ID")
    return ThisJob(job_id, Layout(args.root, args.node), under_slurm=True) if job_id else None
