"""The TaskEpilog: notes how a batch script ended, and tells it how it used its GPUs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
import sys
import time

from gpuhooks.entry.task_prolog import read_verdicts
from gpuhooks.system import files
from gpuhooks.system.layout import Layout
from gpuhooks.system.schema import Unreadable

_JOBS_STDERR = "/proc/self/fd/3"  # the launcher puts it there
_TAIL_BYTES = 2**16
_STATES = {
    "TIME LIMIT": "TIMEOUT",
    "PREEMPTION": "PREEMPTED",
    "JOB REQUEUE": "REQUEUED",
    "NODE FAILURE": "NODE_FAIL",
}


def task_epilog(root: str, node: str) -> int:
    job_id = os.environ.get("SLURM_JOB_ID", "")
    for verdict in read_verdicts(Layout(root, node), job_id):
        with contextlib.suppress(OSError):  # the job has removed its output, or its labels
            _note_ending(f"{verdict['drop']}/job.json", job_id)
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


def _note_ending(labels_path: str, job_id: str) -> None:
    """When Slurm ends a job, it gives the Epilog an exit code of 0, and tells only the output."""
    if state := _ending_in(_tail(_JOBS_STDERR), job_id, since=os.stat(labels_path).st_mtime):
        try:
            labels = json.loads(files.read(labels_path, _TAIL_BYTES))
        except ValueError:  # the job has damaged them
            return
        if isinstance(labels, dict):
            files.write(labels_path, json.dumps({**labels, "ended_by": state}))


def _tail(path: str) -> str:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return ""
    with open(path, "rb") as file:
        file.seek(max(0, status.st_size - _TAIL_BYTES))
        return file.read(_TAIL_BYTES).decode("latin-1")


def _ending_in(output: str, job_id: str, since: float) -> str | None:
    """A line from before `since` is that of an earlier attempt, whose output was kept."""
    os.environ.pop("TZ", None)  # slurmstepd writes the node's time, not the user's
    time.tzset()
    start = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(since))
    line = rf"\*\*\* JOB {re.escape(job_id)} ON \S+ CANCELLED AT (\d{{4}}-\S+) (.*)\*\*\*"
    for when, why in re.findall(line, output):
        if when >= start:
            return next((state for words, state in _STATES.items() if words in why), "CANCELLED")
    return None
