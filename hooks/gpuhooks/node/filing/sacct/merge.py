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


class Outcome(enum.Enum):
    TOO_EARLY = "the database does not have the job's end yet"
    REQUEUED = "the job was requeued, and only its last attempt's row can be changed"
    TAKEN = "the job has an AdminComment that is not ours"
    WROTE_ALL = "we wrote it, and it has every node"
    WROTE_SOME = "we wrote it, and other nodes are still to come"
    FOUND_ALL = "it has every node"
    FOUND_SOME = "it has our parts, and other nodes are still to come"


def merge(
    clients: Clients, own: Summary, parts: Mapping[str, Part], expected: list[str]
) -> Outcome:
    found = admin_comments.read(clients, ("--duplicates", "-j", own.job_id))
    found = [each for each in found if (each.row.job_id, each.row.uid) == (own.job_id, own.uid)]
    rows = [each.row for each in found]
    if not (row := attempt_among(rows, own)) or not row.ended_at or _is_earlier(row, rows, own):
        return Outcome.TOO_EARLY
    newest = found[-1]
    stored = admin_comment.ours(newest.comment)
    if (newest.row.state, newest.row.ended_at) != (row.state, row.ended_at):
        # A requeue may come between a look and a write, which then lands on the next attempt.
        if stored and stored.row_started_at != newest.row.started_at:
            admin_comments.write(clients, row, "")
        return Outcome.REQUEUED
    if row.state not in ENDED:  # the next row is on its way
        return Outcome.TOO_EARLY if row.state == "RESIZING" else Outcome.REQUEUED
    if newest.comment and not stored:
        return Outcome.TAKEN

    if not stored or stored.row_started_at != newest.row.started_at:
        stored = JobFigures(
            attempt=own.attempt, row_started_at=newest.row.started_at, elapsed_s=row.elapsed_s or 0
        )
    elif stored.attempt != own.attempt:
        return Outcome.TOO_EARLY if stored.attempt < own.attempt else Outcome.REQUEUED
    new = {
        name: figures_of(part, row, own.slurm)
        for name, part in parts.items()
        if name == own.node or not stored.has(name)
    }
    merged = stored.adding(new, expected)
    if merged == stored:
        return Outcome.FOUND_SOME if merged.missing_nodes else Outcome.FOUND_ALL
    admin_comments.write(clients, row, admin_comment.encode(merged))
    return Outcome.WROTE_SOME if merged.missing_nodes else Outcome.WROTE_ALL


def _is_earlier(row: JobRow, rows: list[JobRow], own: Summary) -> bool:
    """Until an attempt's row has arrived, that of the one before it is the nearest."""
    attempts = sum(each.state != "RESIZING" for each in rows)
    return attempts <= own.attempt and (row.ended_at or 0) < own.started_at
