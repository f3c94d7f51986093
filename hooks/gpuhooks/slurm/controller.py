"""Questions for slurmctld. A hook asks only for a rule's QOS, or to leave a sick GPU."""

from __future__ import annotations

from gpuhooks.slurm import hostlist, job_rows
from gpuhooks.slurm.clients import TIMEOUT_S, Clients, Refused
from gpuhooks.slurm.job import Job
from gpuhooks.system.data import dataclass
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure

_FORMAT = "%A|%i|%T|%r|%N|%M|%q"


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
        return job_rows.seconds(self.time_used)


def _parts(slurm_conf: str, job_id: str) -> dict[str, Queued]:
    """By id. For an array's or a heterogeneous job's own id, all its parts are listed."""
    text = Clients(slurm_conf).run("squeue", "-ahr", "-tall", "-j", job_id, "-o", _FORMAT)
    rows = (line.split("|") for line in text.splitlines())
    listed = [(row[0], Queued(*row[1:7])) for row in rows if len(row) >= 5]
    return dict(reversed(listed))  # an array's waiting elements share its id


def look_up(job: Job) -> Queued | None:
    """None if the controller says that there is no such job. Raise Failure if it says nothing."""
    return _parts(job.slurm_conf, job.id).get(job.id)


def qos_of(job: Job, deadline: Deadline) -> str:
    """Empty on a cluster that has no QOS."""
    patience = Deadline(min(TIMEOUT_S, deadline.left()))
    if (queued := Call(lambda: look_up(job)).result(patience, "the controller")) is None:
        raise Failure("the controller does not know the job")
    return queued.qos.removeprefix("(null)")


def is_starting(job: Job, queued: Queued) -> bool:
    """Whether a Prolog is still to finish, also in a heterogeneous job's other components."""
    parts = _components(job, queued)
    return any(part.state == "CONFIGURING" or part.reason == "Prolog" for part in parts)


def _components(job: Job, queued: Queued) -> list[Queued]:
    return list(_parts(job.slurm_conf, job.het_leader).values()) if job.het_leader else [queued]


def has_left(job: Job) -> bool:
    """Whether the controller says that the job is no longer on its node."""
    queued = look_up(job)
    return queued is None or _is_elsewhere(job, queued)


def _is_elsewhere(job: Job, queued: Queued) -> bool:
    if queued.state in job_rows.ENDED | job_rows.WAITING:
        return True
    return queued.state == "RUNNING" and not hostlist.contains(queued.nodes, job.node)


def notify(job: Job, message: str) -> None:
    """Raise Failure if the controller is silent. It may refuse, as for a job that is ending."""
    try:
        Clients(job.slurm_conf).run("scontrol", "notify", job.het_leader or job.id, message)
    except Refused:
        return


def cancel(job: Job, queued: Queued) -> None:
    # One element of an array has the array's own id, and that number would cancel them all.
    Clients(job.slurm_conf).run("scancel", job.het_leader or queued.name)


def requeue(job: Job) -> None:
    """Raise Refused for a job that is not a batch job, or that has --no-requeue."""

    def still_here() -> Queued | None:
        """Another of its nodes may be quicker, and the next attempt must be left alone."""
        queued = look_up(job)
        is_gone = queued is None or queued.state == "COMPLETING" or _is_elsewhere(job, queued)
        return None if is_gone else queued

    if (queued := still_here()) is None:
        return
    try:
        Clients(job.slurm_conf).run("scontrol", "requeue", job.het_leader or queued.name)
    except Refused:
        if still_here():
            raise
