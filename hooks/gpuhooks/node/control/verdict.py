"""What the Prolog leaves for the job's tasks, which entry/task_*.py read as plain JSON."""

from __future__ import annotations

import contextlib
import os

from gpuhooks.slurm.job import Job
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.layout import Layout

PENDING, READY, REFUSED = "pending", "ready", "refused"


@dataclass
class Numbered:
    """One of the node's devices, at the place that Slurm's numbers give it."""

    uuid: str | None
    file: str | None


@dataclass
class Verdict:
    FORMAT = 1

    format: int
    state: str
    required: bool  # a task must not start while this is pending
    wait_until: float  # on the monotonic clock
    drop: str
    refusals: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # that every node of the job has
    node_notices: list[str] = field(default_factory=list)
    numbering: list[Numbered] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # the job's places in `numbering`
    allocated: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    exports: dict[str, str] = field(default_factory=dict)
    locks_clocks: bool = False
    record: str | None = None
    summary: str = "never"
    quiet: bool = False  # there is nothing to tell a task, so its launcher starts no Python
    deadline_s: float = 10.0  # for the TaskEpilog


def _job_ids(job: Job) -> list[str]:
    """A heterogeneous job's tasks have their leader's id."""
    return sorted({job.id, job.het_leader or job.id})


def _path(layout: Layout, job_id: str, claim_id: str) -> str:
    return os.path.join(layout.verdicts, f"{job_id}.{claim_id}")


def write(layout: Layout, job: Job, claim_id: str, verdict: Verdict) -> None:
    for job_id in _job_ids(job):
        files.write(_path(layout, job_id, claim_id), schema.dumps(verdict), files.Readers(job.uid))


def read(layout: Layout, job: Job, claim_id: str) -> Verdict | None:
    try:
        return schema.read(Verdict, _path(layout, job.id, claim_id), 2**20)
    except (FileNotFoundError, schema.Unreadable):
        return None


def withdraw(layout: Layout, job: Job, claim_id: str) -> None:
    """Let the tasks start as if there were no hooks. This needs no disk space."""
    for job_id in _job_ids(job):
        with contextlib.suppress(OSError):  # /run is read-only, so none was written
            files.remove(_path(layout, job_id, claim_id))


def remove(layout: Layout, claim_id: str) -> None:
    """With all else that is named after the claim there."""
    with contextlib.suppress(OSError):  # whatever is left, the next hook tries again
        for name in os.listdir(layout.verdicts):
            if f".{claim_id}." in name + ".":
                files.remove(os.path.join(layout.verdicts, name))
