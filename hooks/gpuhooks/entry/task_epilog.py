"""The TaskEpilog: tells a batch script how it used its GPUs."""

from __future__ import annotations

import contextlib
import functools
import os

from gpuhooks.entry.task_prolog import read_verdicts
from gpuhooks.system.child import Child
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout
from gpuhooks.system.schema import Unreadable

_JOBS_STDERR = 3  # the launcher puts it there. Slurm drops a TaskEpilog's standard output.
_PATIENCE_S = 10.0  # the job keeps its GPUs meanwhile, for the sake of a few lines


def task_epilog(root: str, node: str) -> int:
    """The spool and the job's output may hang, so children touch them, which can be left behind."""
    began = Deadline(0).at
    for verdict in read_verdicts(Layout(root, node), os.environ.get("SLURM_JOB_ID", "")):
        if verdict["summary"] == "never" or verdict["refusals"] or not verdict["record"]:
            continue
        deadline = Deadline(min(_PATIENCE_S, verdict.get("deadline_s", _PATIENCE_S)), began)
        always = verdict["summary"] == "always"
        read = functools.partial(_summary, verdict["record"], always, verdict.get("report_from"))
        with contextlib.suppress(Failure):  # the report has it all
            if text := Child(read).result(deadline):
                Child(functools.partial(os.write, _JOBS_STDERR, text)).result(deadline)
    return 0


def _summary(record: str, always: bool, report_from: str | None) -> bytes:
    os.close(_JOBS_STDERR)  # whoever reads it waits for all its writers
    from gpuhooks.analysis.report.brief import end_of_job_lines

    try:
        lines = end_of_job_lines(record, always, report_from)
    except Unreadable:  # the spool had no room for the record
        return b""
    return os.fsencode("".join(f"{line}\n" for line in lines))
