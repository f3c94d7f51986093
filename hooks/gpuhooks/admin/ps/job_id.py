"""The id under which the node knows the job that a user names."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

if TYPE_CHECKING:
    from gpuhooks.analysis.report.search import Search


def job_id_of(job: str, open_search: Callable[[], Search]) -> str:
    if re.fullmatch(r"run-[0-9-]+|s[0-9A-Z]{13}", job):
        return job
    if re.fullmatch(r"[0-9]{1,10}", job):
        return str(int(job))
    if not re.fullmatch(r"[0-9]+_[0-9]+", job):
        raise InputError(f"'{printable(job, 80)}' is not a job id such as 4242 or 4242_7")
    # An array's task has an id of its own, and only its record links the two.
    if runs := open_search().runs_of(job):
        return runs[-1].nodes[0].job_id
    raise Failure(f"no record names task {job}: give its own id, from `squeue -j {job} -o %A`")
