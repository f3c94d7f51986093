"""Asks Slurm about the attempts that records are of: the controller, and then the accounting."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.slurm import job_rows, shards
from gpuhooks.slurm.clients import Clients
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.slurm.job_rows import ENDED, WAITING, JobRow
from gpuhooks.system.data import dataclass, replace
from gpuhooks.system.errors import Failure

_REQUEUES = ("REQUEUED", "PREEMPTED", "NODE_FAIL")
_NOISE_S = 2  # of two clocks that count whole seconds
_ROUNDED = 0.005  # Slurm may print memory with three digits
_THREADS = (1, 2, 4)  # of a core. Those that a job leaves unused count as CPUs, and get no memory.
_SKEW_S = 60  # between a node's clock and the controller's


@dataclass
class Answer:
    facts: SlurmFacts | None = None  # None: Slurm knows no such attempt
    is_all: bool = True  # else Slurm has more to say of the attempt's end, and soon


class Slurm:
    """Every method raises Failure if the controller can't be asked."""

    def __init__(self, conf: SlurmConf, clients: Clients) -> None:
        self._conf, self._clients = conf, clients
        self.cluster = conf.cluster
        # With no controller in slurm.conf, a client would look for one in DNS.
        self.exists = bool(conf.get("SlurmctldHost") or conf.get("ControlMachine"))
        self._has_accounting = "slurmdbd" in (conf.get("AccountingStorageType") or "").lower()

    def may_know(self, record: Summary) -> bool:
        same_cluster = (
            not (record.cluster and self.cluster) or record.cluster.lower() == self.cluster
        )
        return self.exists and same_cluster and record.job_id.isdecimal()

    def about(self, records: Sequence[Summary]) -> list[Answer]:
        """One call serves them all, and one more those that the controller has moved on from."""
        rows = job_rows.queued(self._clients, {record.job_id for record in records})
        answers = [self._from_controller(record, rows) for record in records]
        past = [
            at
            for at, answer in enumerate(answers)
            if not answer.facts or (answer.facts.state and not answer.facts.is_final)
        ]
        if past and self._has_accounting:
            try:
                rows = job_rows.accounted(self._clients, {records[at].job_id for at in past})
            except Failure:
                if not any(answer.facts for answer in answers):
                    raise
                rows = []
            for at in past:
                answers[at] = self._from_accounting(records[at], rows, answers[at])
        return answers

    def _add_shards(self, facts: SlurmFacts, row: JobRow, record: Summary) -> None:
        if facts.shards is not None or not needs_shards(record):
            return
        offered = shards.are_offered(self._conf, record.node)
        if its := shards.given(self._clients, row, record.node) if offered else shards.Given(0):
            facts.shards = its.count
            facts.gpu_shares = shards.shares(its, record.gpus, self._conf, record.node)

    def without_asking(self, record: Summary) -> SlurmFacts | None:
        """The job's shares of its GPUs, on a node that offers no shards."""
        if shards.are_offered(self._conf, record.node):
            return None
        whole = shards.shares(shards.Given(0), record.gpus, self._conf, record.node)
        return SlurmFacts(shards=0, gpu_shares=whole)

    def listing(self, job_id: str) -> list[JobRow]:
        """The job that last had this id, or all the parts of that array."""
        rows = job_rows.queued(self._clients, [job_id])
        if not rows and self._has_accounting:
            rows = job_rows.accounted(self._clients, [job_id])
        return [row for row in rows if job_id in (row.job_id, row.array_job_id)]

    def _from_controller(self, record: Summary, rows: Sequence[JobRow]) -> Answer:
        own = [row for row in rows if row.job_id == record.job_id and row.uid == record.uid]
        if not own or (row := own[-1]).restarts is None or row.restarts < record.attempt:
            return Answer()
        is_closed = record.state != RUNNING
        if row.restarts > record.attempt or (is_closed and row.state in WAITING):
            # A requeue has cleared all that the controller knew of this attempt's times.
            facts = replace(_known(record), state="REQUEUED")
            _name(facts, row)
            self._add_shards(facts, replace(row, state="REQUEUED"), record)
            return Answer(facts)
        if _is_a_later_job(row, record):
            return Answer()
        facts = self._facts(record, row)
        if row.array_job_id == row.job_id:  # only this element's id lists the others
            listed = {row.array_task_id for row in rows if row.array_job_id == record.job_id}
            facts.array_size = max(facts.array_size or 0, len(listed))
        # If it runs on, it has given this node up, or a lost record was closed early.
        return Answer(facts, is_all=not (is_closed and row.state == "COMPLETING"))

    def _from_accounting(self, record: Summary, rows: Sequence[JobRow], so_far: Answer) -> Answer:
        own = [row for row in rows if (row.job_id, row.uid) == (record.job_id, record.uid)]
        if not (row := attempt_among(own, record)):
            return Answer(so_far.facts, is_all=so_far.facts is None)
        if not row.ended_at:  # the controller's news is still on its way
            return Answer(so_far.facts, is_all=record.state == RUNNING)
        return Answer(self._facts(replace(record, slurm=so_far.facts or record.slurm), row))

    def _facts(self, record: Summary, row: JobRow) -> SlurmFacts:
        facts = _known(record)
        _name(facts, row)
        facts.submitted_at, facts.started_at = row.submitted_at, row.started_at
        facts.time_limit_s = row.time_limit_s
        _add_resources(facts, row)
        if row.state in ENDED or row.state == "REQUEUED":
            facts.state, facts.steps_failed = row.state, row.steps_failed
            facts.exit_code, facts.exit_signal = row.exit_code, row.exit_signal
            facts.elapsed_s, facts.suspended_s = row.elapsed_s, row.suspended_s
        elif row.state in ("RUNNING", "SUSPENDED") and row.elapsed_s is not None:
            facts.elapsed_s, facts.suspended_s = row.elapsed_s, _suspended_so_far_s(row)
        self._add_shards(facts, row, record)
        return facts


def needs_shards(record: Summary) -> bool:
    is_known = record.slurm is not None and record.slurm.shards is not None
    return not is_known and any(gpu.shareable for gpu in record.gpus)


def _known(record: Summary) -> SlurmFacts:
    return replace(record.slurm) if record.slurm else SlurmFacts()


def _name(facts: SlurmFacts, row: JobRow) -> None:
    facts.name, facts.qos = row.name, row.qos
    facts.array_job_id, facts.array_task_id = row.array_job_id, row.array_task_id
    facts.het_job_id, facts.het_job_offset = row.het_job_id, row.het_job_offset


def _add_resources(facts: SlurmFacts, row: JobRow) -> None:
    facts.cpus, facts.memory_mib = row.allocated_count("cpu") or row.cpus, row.memory_mib
    facts.node_count = nodes = row.allocated_count("node") or row.node_count
    if row.requested is None:  # the accounting knows no more
        return
    facts.tasks, facts.cpus_per_task = row.tasks, row.cpus_per_task
    requested = {**row.requested, **(row.per_gpu or {})}
    facts.requested = {name: text for name, text in requested.items() if text not in ("", "N/A")}
    if facts.memory_per_node_mib or facts.memory_per_cpu_mib:  # The job may have shrunk since.
        return
    if not (row.min_memory_mib and row.memory_mib):
        return
    times, cpus = row.memory_mib / row.min_memory_mib, facts.cpus or 0
    # A partition's DefMemPerGPU shows even where the job's own request overrides it.
    is_by_gpu = "mem-per-tres" in facts.requested
    each_mib = facts.requested.get("mem-per-tres", "").rpartition(":")[2]
    if each_mib.isdecimal() and math.isclose(int(each_mib), row.min_memory_mib, rel_tol=_ROUNDED):
        return  # 26.05 gives the memory for each GPU as MinMemory
    if math.isclose(times, nodes or 0, rel_tol=_ROUNDED):
        facts.memory_per_node_mib = row.min_memory_mib
    elif not is_by_gpu or any(math.isclose(times * n, cpus, rel_tol=_ROUNDED) for n in _THREADS):
        facts.memory_per_cpu_mib = row.min_memory_mib


def _suspended_so_far_s(row: JobRow) -> int:
    """Our clock may differ from the controller's, which moves a job's end back as it resumes."""
    start, limit_s = row.started_at or 0, row.time_limit_s
    seconds = int(time.time()) - start - (row.elapsed_s or 0)
    if row.state == "RUNNING":
        seconds = min(seconds, (row.ended_at or 0) - start - limit_s) if limit_s else seconds
    return seconds if seconds > _NOISE_S else 0


def _is_a_later_job(row: JobRow, record: Summary) -> bool:
    """Ids come round."""
    if record.slurm and record.slurm.submitted_at:
        return row.submitted_at != record.slurm.submitted_at
    return (row.submitted_at or 0) > record.started_at + _SKEW_S


def attempt_among(rows: Sequence[JobRow], record: Summary) -> JobRow | None:
    """sacct does not number the attempts, so the one that ran when the record began is taken."""
    attempts: list[JobRow] = []
    for row in rows:
        if attempts and (part := attempts[-1]).state == "RESIZING":  # each size has a row
            attempts[-1] = replace(
                row,
                submitted_at=part.submitted_at,
                started_at=part.started_at,
                elapsed_s=(part.elapsed_s or 0) + (row.elapsed_s or 0),
                suspended_s=(part.suspended_s or 0) + (row.suspended_s or 0),
            )
        elif row.started_at:
            attempts.append(row)
        elif row.state in _REQUEUES:  # it was requeued before its start had reached the database
            attempts.append(replace(row, elapsed_s=None, suspended_s=None))
    middle = record.started_at + (record.duration_s or 0) / 2

    def distance_s(row: JobRow) -> float:
        if record.slurm and row.started_at and record.slurm.started_at == row.started_at:
            return -1
        start, end = row.started_at or row.submitted_at or 0, row.ended_at or time.time()
        return min(max(start - at, at - end - 1, 0) for at in (record.started_at, middle))

    nearest = min(attempts, key=distance_s, default=None)
    return nearest if nearest and distance_s(nearest) <= _SKEW_S else None
