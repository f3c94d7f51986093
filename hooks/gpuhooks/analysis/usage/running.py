"""Adds the running jobs' lines so far. A job that has ended since has a later one, which counts."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from gpuhooks.analysis.usage.ledgers import OWN, Ledgers
from gpuhooks.records import ledger, running
from gpuhooks.records.snapshot import JobOnNode
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure

_ANSWER_S = 30.0


def added_to(ledgers: Ledgers, archive: str | None, warn: Callable[[str], None]) -> Ledgers:
    if not archive:
        raise Failure("--running needs paths.archive, where the nodes show their running jobs")
    call = Call(lambda: _jobs(archive, ledgers.scope != OWN, warn))
    jobs = call.result(Deadline(_ANSWER_S), archive)
    if silent := {job.node for job in jobs if not running.is_live(job)}:
        warn(f"nodes that have fallen silent, whose running jobs are left out: {len(silent)}")
    lines = (job.ledger_line.encode() for job in jobs if job.ledger_line and running.is_live(job))
    entries = [*ledgers.entries, *filter(None, map(ledger.parse, lines))]
    return replace(ledgers, entries=entries, has_running=True)


def _jobs(archive: str, everyone: bool, warn: Callable[[str], None]) -> list[JobOnNode]:
    reader = running.Reader(archive, warn)
    if everyone:  # With no snapshots the reader would take the records, which users can edit.
        if not (folders := running.snapshot_folders(archive)):
            warn(f"{archive} has no node's snapshot, so no running job is counted")
            return []
        if closed := [folder for folder in folders if not os.access(folder, os.R_OK | os.X_OK)]:
            raise Failure(f"can't read {closed[0]}: it is for root and the config's admin_group")
    return reader.jobs(everyone)
