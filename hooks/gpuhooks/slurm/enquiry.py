"""Asks Slurm, for a command that finds a record without its facts. It never fails."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

from gpuhooks.records import admin_comment
from gpuhooks.records.admin_comment import JobFigures
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.slurm import admin_comments
from gpuhooks.slurm.admin_comments import Commented
from gpuhooks.slurm.clients import Clients
from gpuhooks.slurm.conf import read_or_empty
from gpuhooks.slurm.facts import Slurm, needs_shards
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_TIMEOUT_S = 5.0
_RECENT = "now-7days"
_MAX_JOBS = 500  # in one question


class Enquiry:
    def __init__(self, slurm_conf: str, warn: Callable[[str], None]) -> None:
        conf = read_or_empty(slurm_conf)
        self._clients = Clients(slurm_conf, _TIMEOUT_S, by_path=True)
        self._slurm = Slurm(conf, self._clients)
        self._has_slurmdbd, self._told = admin_comments.has_slurmdbd(conf), set[str]()
        self._warn, self._is_silent = warn, not self._slurm.exists
        self._settled: set[tuple[str, float]] = set()  # records of which it has no more to say
        self.cluster = self._slurm.cluster

    def complete(self, runs: Sequence[Sequence[Summary]]) -> set[str]:
        """Each run is its nodes' records. Return the ids of the jobs that are still completing."""
        records = [record for nodes in runs for record in self._lacking(nodes)][:_MAX_JOBS]
        completing = set()
        if records and not self._is_silent:
            with self._asking():
                for record, answer in zip(records, self._slurm.about(records)):
                    if answer.facts:
                        record.learn(answer.facts)
                    elif record.state != RUNNING:
                        self._settled.add((record.job_id, record.started_at))
                    if not answer.is_all:
                        completing.add(record.job_id)
        return completing

    def would_ask(self, nodes: Sequence[Summary]) -> bool:
        return bool(self._lacking(nodes))

    def listing(self, job_id: str) -> list[tuple[int | None, str, str | None]]:
        """The uid, id and array task id of the job that last had this id, or of each element."""
        if not self._is_silent:
            with self._asking():
                rows = self._slurm.listing(job_id)
                return [
                    (row.uid, row.job_id, row.array_task_id if row.array_job_id == job_id else None)
                    for row in rows
                    if row.uid == rows[-1].uid
                ]
        return []

    def has_later_job(self, job_id: str, since: float) -> bool:
        """Whether the id has come round to a job that was submitted after this time."""
        if not self._is_silent and job_id.isdecimal():
            with self._asking():
                rows = self._slurm.listing(job_id)
                # A requeue gives a job a new submission time too.
                return any(row.restarts == 0 and (row.submitted_at or 0) > since for row in rows)
        return False

    def accounted(self, job: str | None) -> list[tuple[Summary, JobFigures]]:
        """The summaries in sacct of a job, of an array's elements, or of the caller's latest."""
        if self._is_silent or not self._has_slurmdbd:
            return []
        selection = ("-j", job) if job else ("-u", str(os.getuid()), "-S", _RECENT)
        with self._asking():
            rows = admin_comments.read(self._clients, selection)
            last = {found.row.job_id: found for found in rows}  # of a resized job's rows
            if job is None:
                by_end = sorted(last.values(), key=lambda found: -(found.row.ended_at or 0))
                return list(itertools.islice(filter(None, map(self._summary, by_end)), 1))
            return list(filter(None, map(self._summary, _named(job, list(last.values())))))
        return []

    def _summary(self, found: Commented) -> tuple[Summary, JobFigures] | None:
        row = found.row
        try:
            figures = admin_comment.decode(found.comment)
        except admin_comment.Undecodable as error:
            if row.job_id not in self._told:
                self._warn(
                    printable(f"the summary of job {row.job_id} in sacct is damaged: {error}")
                )
            self._told.add(row.job_id)
            return None
        if not (figures and row.started_at and row.ended_at):
            return None
        if figures.is_ours and figures.submitted_at != row.submitted_at:  # an earlier attempt's
            return None
        return admin_comments.as_summary(found, figures), figures

    def _lacking(self, nodes: Sequence[Summary]) -> list[Summary]:
        first = next((node for node in nodes if node.slurm and node.slurm.name), nodes[0])
        if not self._slurm.may_know(first) or (first.job_id, first.started_at) in self._settled:
            return []
        if first.name and not first.slurm and first.state != RUNNING:
            return []  # a record of 0.1 or 0.2 keeps the facts that it has
        if first.state == RUNNING:
            # A job that reports on itself is not suspended, and may do so from many ranks.
            is_told = bool(first.name) and first.job_id == os.environ.get("SLURM_JOB_ID")
            is_told &= not (first.totals and first.totals.stopped_s)
        else:
            is_told = any(node.slurm and node.slurm.is_final for node in nodes)
        return [node for node in nodes if needs_shards(node) or (node is first and not is_told)]

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Failure as error:
            self._is_silent = True
            self._warn(f"what only Slurm knows may be missing: {error}")


def _named(job: str, rows: list[Commented]) -> list[Commented]:
    """sacct also lists a heterogeneous job's other components."""
    elements = [found for found in rows if found.row.array_job_id == job]
    return elements or [f for f in rows if job in (f.row.job_id, admin_comments.label(f.row))][-1:]
