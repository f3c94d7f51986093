"""Jobs as squeue and sacct list them."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence

from gpuhooks.slurm.clients import Clients
from gpuhooks.slurm.job import split_wait_status
from gpuhooks.system.data import dataclass
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

ENDED = frozenset((
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
))  # fmt: skip
# It has left its nodes, or never had any, and may yet run.
WAITING = frozenset((
    "PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT",
    "EXPEDITING",
))  # fmt: skip

_REQUESTS = ("tres-per-node", "tres-per-job", "tres-per-socket", "tres-per-task")
_PER_GPU = ("cpus-per-tres", "mem-per-tres")
_OF_SQUEUE = (
    "JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "HetJobOffset", "Cluster", "UserID", "State",
    "QOS", "SubmitTime", "StartTime", "EndTime", "TimeLimit", "TimeUsed", "RestartCnt", "exit_code",
    "DerivedEC", "NumCPUs", "NumNodes", "NumTasks", "cpus-per-task", "MinMemory", "tres-alloc",
    *_REQUESTS, *_PER_GPU, "Name",
)  # fmt: skip
_OF_SACCT = (
    "JobIDRaw", "JobID", "Cluster", "UID", "State", "QOS", "Submit", "Start", "End", "Timelimit",
    "Elapsed", "Suspended", "ExitCode", "DerivedExitCode", "AllocCPUS", "NNodes", "AllocTRES",
    "JobName",
)  # fmt: skip
_UNIX_TIMES = {"SLURM_TIME_FORMAT": "%s"}


@dataclass
class JobRow:
    job_id: str
    cluster: str
    uid: int | None
    state: str
    name: str
    qos: str | None
    submitted_at: int | None
    started_at: int | None
    ended_at: int | None  # for a running job, squeue gives the end of its time limit
    time_limit_s: int | None
    elapsed_s: int | None
    cpus: int | None
    node_count: int | None
    allocated: str  # as in cpu=4,mem=8G. It names only the GRES that the accounting tracks
    steps_failed: bool
    exit_code: int | None = None
    exit_signal: int | None = None
    array_job_id: str | None = None
    array_task_id: str | None = None
    het_job_id: str | None = None
    het_job_offset: int | None = None
    suspended_s: int | None = None  # once it has ended
    restarts: int | None = None  # only squeue gives this and the rest
    requested: dict[str, str] | None = None  # GRES, by the field of squeue
    per_gpu: dict[str, str] | None = None  # CPUs and memory, likewise
    tasks: int | None = None
    cpus_per_task: int | None = None
    min_memory_mib: int | None = None  # for each node or for each CPU: squeue does not say which

    @property
    def memory_mib(self) -> int | None:
        return _mib(f",{self.allocated}".partition(",mem=")[2])

    def allocated_count(self, name: str) -> int | None:
        """Of `cpu` or `node`. squeue's own columns fall as a completing job's nodes are freed."""
        return _number(f",{self.allocated}".partition(f",{name}=")[2].partition(",")[0])


def queued(clients: Clients, job_ids: Collection[str]) -> list[JobRow]:
    """What the controller remembers. The id of an array or a heterogeneous job gives its parts."""
    mark = _new_mark()
    # Not as an argument, which the job's user could read and put into the job's name.
    layout = {"SQUEUE_FORMAT2": ",".join(f"{name}:0{mark}" for name in _OF_SQUEUE), **_UNIX_TIMES}
    text = clients.run("squeue", "-ahr", "-tall", "-j", ",".join(job_ids), variables=layout)
    return [_of_squeue(fields) for fields in _split(text, mark, _OF_SQUEUE)]


def accounted(clients: Clients, job_ids: Collection[str]) -> list[JobRow]:
    """Every attempt of every job that has had one of these ids, the oldest first."""
    return [row for row, _ in accounted_with(clients, ("-D", "-j", ",".join(job_ids)))]


def accounted_with(
    clients: Clients, selection: Sequence[str], more: Sequence[str] = ()
) -> list[tuple[JobRow, dict[str, str]]]:
    """Each row that these options of sacct select, with its columns by name."""
    mark, names = _new_mark(), (*_OF_SACCT, *more)
    options = ("-Xnp", f"--delimiter={mark}", "-o", ",".join(names), *selection)
    text = clients.run("sacct", *options, variables=_UNIX_TIMES)
    rows = [(_of_sacct(fields), fields) for fields in _split(text, mark, names)]
    return sorted(rows, key=lambda pair: pair[0].submitted_at or 0)


def seconds(text: str) -> int | None:
    """Of [[DAYS-]HOURS:]MINUTES:SECONDS. None for a word such as UNLIMITED."""
    parts = text.replace("-", ":").split(":")[::-1]
    if not all(map(str.isdecimal, parts)):
        return None
    return sum(int(part) * size for part, size in zip(parts, (1, 60, 3600, 86400)))


def _new_mark() -> str:
    """A job's name may hold any separator that its user can guess, and newlines too."""
    return f"|{os.urandom(8).hex()}|"


def _split(text: str, mark: str, names: Sequence[str]) -> Iterator[dict[str, str]]:
    *cells, rest = text.split(mark)
    if rest.strip() or len(cells) % len(names):
        raise Failure(f"Slurm's answer is not in the form asked for: {printable(text, 200)}")
    for at in range(0, len(cells), len(names)):
        yield dict(zip(names, map(str.strip, cells[at : at + len(names)])))


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _mib(text: str) -> int | None:
    found = re.match(r"([0-9]+(?:\.[0-9]+)?)([KMGTP])", text)
    return round(float(found[1]) * 1024.0 ** ("KMGTP".index(found[2]) - 1)) if found else None


def _status(text: str) -> tuple[int | None, int | None]:
    """The exit code or the signal, from CODE:SIGNAL, or from an older squeue's wait status."""
    code, is_pair, signal = text.partition(":")
    if is_pair:
        return (None, _number(signal)) if _number(signal) else (_number(code), None)
    status = _number(text)
    return (None, None) if status is None or status > 0xFFFF else split_wait_status(status)


def _of_squeue(fields: dict[str, str]) -> JobRow:
    row = JobRow(
        job_id=fields["JobID"],
        cluster=fields["Cluster"],
        uid=_number(fields["UserID"]),
        state=fields["State"],
        name=printable(fields["Name"], 200),
        qos=fields["QOS"].removeprefix("(null)") or None,
        submitted_at=_number(fields["SubmitTime"]),
        started_at=_number(fields["StartTime"]),
        ended_at=_number(fields["EndTime"]),
        time_limit_s=seconds(fields["TimeLimit"]),
        elapsed_s=seconds(fields["TimeUsed"]),
        cpus=_number(fields["NumCPUs"]),
        node_count=_number(fields["NumNodes"]),
        allocated=fields["tres-alloc"],
        steps_failed=any(_status(fields["DerivedEC"])),
        restarts=_number(fields["RestartCnt"]),
        requested={name: fields[name] for name in _REQUESTS},
        per_gpu={name: fields[name] for name in _PER_GPU},
        tasks=_number(fields["NumTasks"]),
        cpus_per_task=_number(fields["cpus-per-task"]),
        min_memory_mib=_mib(fields["MinMemory"]),
    )
    # The controller also gives the status 1, which reads as SIGHUP, to a job whose launch failed.
    if (status := _status(fields["exit_code"])) != (None, 1):
        row.exit_code, row.exit_signal = status
    if fields["ArrayTaskID"].isdecimal():
        row.array_job_id, row.array_task_id = fields["ArrayJobID"], fields["ArrayTaskID"]
    if _number(fields["HetJobID"]):
        row.het_job_id, row.het_job_offset = fields["HetJobID"], _number(fields["HetJobOffset"])
    if row.state in ENDED and row.started_at and row.ended_at and row.elapsed_s is not None:
        row.suspended_s = max(0, row.ended_at - row.started_at - row.elapsed_s)
    return row


def _of_sacct(fields: dict[str, str]) -> JobRow:
    row = JobRow(
        job_id=fields["JobIDRaw"],
        cluster=fields["Cluster"],
        uid=_number(fields["UID"]),
        state=fields["State"].partition(" ")[0],  # as in CANCELLED by 1000
        name=printable(fields["JobName"], 200),
        qos=fields["QOS"] or None,
        submitted_at=_number(fields["Submit"]),
        started_at=_number(fields["Start"]),
        ended_at=_number(fields["End"]),
        time_limit_s=seconds(fields["Timelimit"]),
        elapsed_s=seconds(fields["Elapsed"]),
        cpus=_number(fields["AllocCPUS"]),
        node_count=_number(fields["NNodes"]),
        allocated=fields["AllocTRES"],
        steps_failed=any(_status(fields["DerivedExitCode"])),
        suspended_s=seconds(fields["Suspended"]),
    )
    row.exit_code, row.exit_signal = _status(fields["ExitCode"])
    if element := re.fullmatch(r"([0-9]+)_([0-9]+)", fields["JobID"]):
        row.array_job_id, row.array_task_id = element.groups()
    if component := re.fullmatch(r"([0-9]+)\+([0-9]+)", fields["JobID"]):
        row.het_job_id, row.het_job_offset = component[1], int(component[2])
    return row
