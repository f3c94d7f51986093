"""Questions for slurmctld. No hook asks one, but a Prolog that needs its job's QOS."""

from __future__ import annotations

import os
import subprocess

from gpuhooks.slurm import hostlist
from gpuhooks.slurm.job import Job
from gpuhooks.system.data import dataclass
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure

_TIMEOUT_S = 20
_SILENT = ("Unable to contact", "timed out", "Zero Bytes", "Communication")
_ENDED = frozenset((
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT", "PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT",
))  # fmt: skip


@dataclass(frozen=True)
class Queued:
    name: str  # 12, 12_3 for an array's element, or 12+1 for a heterogeneous job's component
    state: str
    reason: str
    nodes: str
    time_used: str = ""  # [[DAYS-]HOURS:]MINUTES:SECONDS, less any time suspended
    qos: str = ""

    @property
    def run_s(self) -> int | None:
        parts = self.time_used.replace("-", ":").split(":")[::-1]
        if not all(map(str.isdecimal, parts)):
            return None
        return sum(int(part) * size for part, size in zip(parts, (1, 60, 3600, 86400)))


def _run(slurm_conf: str, *argv: str) -> subprocess.CompletedProcess[str]:
    # A clean environment, as SQUEUE_* and SCANCEL_* variables would filter the jobs.
    env = {"PATH": os.environ.get("PATH", os.defpath), "SLURM_CONF": slurm_conf}
    try:
        return subprocess.run(
            argv, env=env, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"can't ask the controller: {error}") from None


def _complaint(done: subprocess.CompletedProcess[str]) -> Failure:
    return Failure(f"{done.args[0]} failed: {' '.join(done.stderr.split())}")


def _parts(slurm_conf: str, job_id: str) -> dict[str, Queued]:
    """By id. For an array's or a heterogeneous job's own id, all its parts are listed."""
    done = _run(slurm_conf, "squeue", "-ahr", "-tall", "-j", job_id, "-o", "%A|%i|%T|%r|%N|%M|%q")
    if done.returncode and "Invalid job id" not in done.stderr:
        raise _complaint(done)
    rows = (line.split("|") for line in done.stdout.splitlines())
    listed = [(row[0], Queued(*row[1:7])) for row in rows if len(row) >= 5]
    return dict(reversed(listed))  # an array's waiting elements share its id


def look_up(job: Job) -> Queued | None:
    """None if the controller says that there is no such job. Raise Failure if it says nothing."""
    return _parts(job.slurm_conf, job.id).get(job.id)


def qos_of(job: Job, deadline: Deadline) -> str:
    """Empty on a cluster that has no QOS."""
    patience = Deadline(min(_TIMEOUT_S, deadline.left()))
    if (queued := Call(lambda: look_up(job)).result(patience, "the controller")) is None:
        raise Failure("the controller does not know the job")
    return queued.qos.removeprefix("(null)")


def is_starting(job: Job, queued: Queued) -> bool:
    """Whether a Prolog is still to finish, also in a heterogeneous job's other components."""
    parts = _parts(job.slurm_conf, job.het_leader).values() if job.het_leader else [queued]
    return any(part.state == "CONFIGURING" or part.reason == "Prolog" for part in parts)


def has_left(job: Job) -> bool:
    """Whether the controller says that the job is no longer on its node."""
    queued = look_up(job)
    if queued is None or queued.state in _ENDED:
        return True
    return queued.state == "RUNNING" and not hostlist.contains(queued.nodes, job.node)


def notify(job: Job, message: str) -> None:
    """Raise Failure if the controller is silent. It may refuse, as for a job that is ending."""
    done = _run(job.slurm_conf, "scontrol", "notify", job.het_leader or job.id, message)
    if any(words in done.stderr for words in _SILENT):
        raise _complaint(done)


def cancel(job: Job, queued: Queued) -> None:
    # One element of an array has the array's own id, and that number would cancel them all.
    done = _run(job.slurm_conf, "scancel", job.het_leader or queued.name)
    if done.returncode:
        raise _complaint(done)
