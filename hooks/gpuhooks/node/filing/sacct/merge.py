"""One look at a job's row, and one write if its AdminComment lacks our parts."""

from __future__ import annotations

import enum
from collections.abc import Mapping

from gpuhooks.node.filing.sacct.figures import Part, figures_of
from gpuhooks.records import admin_comment
from gpuhooks.records.admin_comment import JobFigures
from gpuhooks.records.summary import Summary
from gpuhooks.slurm import admin_comments
from gpuhooks.slurm.clients import Clients
from gpuhooks.slurm.facts import attempt_among
from gpuhooks.slurm.job_rows import ENDED, JobRow
from gpuhooks.system.data import dataclass, field, replace


class Outcome(enum.Enum):
    TOO_EARLY = "the database does not have the job's end yet"
    REQUEUED = "the job was requeued, and only its last attempt's row can be changed"
    TAKEN = "the job has an AdminComment that is not ours"
    WROTE = "we have added our parts"
    FOUND = "it has our parts"


@dataclass
class Look:
    outcome: Outcome
    value: JobFigures = field(default_factory=JobFigures)  # as written or found


def merge(
    clients: Clients, own: Summary, parts: Mapping[str, Part], expected: list[str], again: bool
) -> Look:
    """`again` says that this node has written before."""
    found = admin_comments.read(clients, ("--duplicates", "-j", own.job_id))
    found = [each for each in found if each.row.job_id == own.job_id]
    # The newest row may have uid 0, if its attempt was cancelled before the database knew of it.
    rows = [each.row for each in found if each.row.uid == own.uid]
    # Times alone can't tell apart two attempts that meet within a second.
    row = attempt_among(rows[min(own.attempt, len(rows) - 1) :], own)
    if not row or not row.ended_at or _is_earlier(row, rows, own):
        return Look(Outcome.TOO_EARLY)
    newest = found[-1]
    stored = admin_comment.ours(newest.comment)
    if (newest.row.state, newest.row.ended_at) != (row.state, row.ended_at):
        # A requeue may come between a look and a write, which then lands on the next attempt.
        if stored and stored.submitted_at != newest.row.submitted_at:
            admin_comments.write(clients, row, "")
        return Look(Outcome.REQUEUED)
    if row.state not in ENDED:  # the next row is on its way
        return Look(Outcome.TOO_EARLY if row.state == "RESIZING" else Outcome.REQUEUED)
    if newest.comment and not stored:
        return Look(Outcome.TAKEN)

    if not stored or stored.submitted_at != newest.row.submitted_at:
        stored = JobFigures(
            attempt=own.attempt,
            started_at=row.started_at,
            submitted_at=newest.row.submitted_at,
            elapsed_s=row.elapsed_s or 0,
        )
    elif stored.attempt != own.attempt:
        return Look(Outcome.TOO_EARLY if stored.attempt < own.attempt else Outcome.REQUEUED)
    new = {
        name: figures_of(part, row, own.slurm)
        for name, part in parts.items()
        if not stored.has(name) or (name == own.node and not again)
    }
    merged = replace(stored, rewritten=stored.rewritten or again).adding(new, expected)
    if not new or merged == stored:
        return Look(Outcome.FOUND, stored)
    admin_comments.write(clients, row, admin_comment.encode(merged))
    return Look(Outcome.WROTE, merged)


def _is_earlier(row: JobRow, rows: list[JobRow], own: Summary) -> bool:
    """Until an attempt's row has arrived, that of the one before it is the nearest."""
    attempts = sum(each.state != "RESIZING" for each in rows)
    return attempts <= own.attempt and (row.ended_at or 0) < own.started_at
