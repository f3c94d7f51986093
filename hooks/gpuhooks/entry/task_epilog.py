"""The TaskEpilog: tells a batch script how it used its GPUs."""

from __future__ import annotations

import contextlib
import os
import sys

from gpuhooks.entry.task_prolog import read_verdicts
from gpuhooks.system.layout import Layout
from gpuhooks.system.schema import Unreadable


def task_epilog(root: str, node: str) -> int:
    job_id = os.environ.get("SLURM_JOB_ID", "")
    for verdict in read_verdicts(Layout(root, node), job_id):
        if verdict["summary"] == "never" or verdict["refusals"] or not verdict["record"]:
            continue
        with contextlib.suppress(Unreadable):  # the spool had no room for the record
            _tell(verdict["record"], always=verdict["summary"] == "always")
    return 0


def _tell(record: str, always: bool) -> None:
    from gpuhooks.analysis.report.brief import end_of_job_lines

    if lines := end_of_job_lines(record, always):
        # Slurm drops a TaskEpilog's standard output.
        print("\n".join(lines), file=sys.stderr, flush=True)
