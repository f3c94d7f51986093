"""Closes the records that a killed hook, a full disk or a reboot has left open."""

from __future__ import annotations

import contextlib

from gpuhooks.node.control import drop, verdict
from gpuhooks.node.control.index import Index
from gpuhooks.node.control.reconcile import why_not_restored
from gpuhooks.node.lifecycle import closing
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.records import store
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.system import files, schema
from gpuhooks.system.deadline import Deadline, TimedOut, boot_id

_MOMENT_S = 1.0
_RESET_S = 5.0  # for the GPUs of a lost job, which are not this hook's own


def finish(worker: Worker) -> None:
    with worker.trying("close earlier records"):
        for claim_id in worker.claims.ended_ids():
            _close_ended(worker, claim_id)
    with worker.trying("close the records of lost jobs"):
        _close_orphans(worker)


def _close_ended(worker: Worker, claim_id: str) -> None:
    claims = worker.claims
    # Another hook is closing it, or has just done so.
    with contextlib.suppress(TimedOut, FileNotFoundError), claims.lock_one(claim_id, Deadline(0)):
        worker.stop_mps(claim_id, Deadline(worker.site.deadline_s))
        if claim := claims.load(claim_id):
            closing.close(worker, claim, claims.drafts.load(claim_id), {})
        else:
            if problem := claims.problem(claim_id):
                worker.log.warning("claim_dropped", error=problem)
            claims.forget(claim_id)


def _close_orphans(worker: Worker) -> None:
    """An orphan is a record, a verdict or a drop folder whose claim is gone."""
    claims, layout = worker.claims, worker.layout
    # Listed in the order opposite to that of their making, so that nothing new looks lost.
    opened = Index(layout.open_records)
    records, dropped = opened.entries(), files.names_in(layout.drop)
    told = [name.partition(".")[2] for name in files.names_in(layout.verdicts)]
    known = {*files.names_in(layout.claims), *claims.ended_ids()}
    for claim_id in set(dropped) - known:
        drop.remove(f"{layout.drop}/{claim_id}")
    for claim_id in set(told) - known:
        verdict.remove(layout, claim_id)
    for claim_id in set(records) - known - worker.closed.keys():
        try:
            if store.load_summary(records[claim_id]).state != RUNNING:
                continue  # it waits for the filing step
        except schema.Unreadable as error:
            worker.log.warning("record_dropped", error=str(error))
            opened.remove(claim_id)
            continue
        # Whoever holds the lock is closing the same records, or filing one and soon done.
        patience = worker.deadline.within(_MOMENT_S)
        with contextlib.suppress(TimedOut), files.locked(layout.lock("open-records"), patience):
            if (summary := store.load_summary(records[claim_id])).state == RUNNING:
                _end_orphan(worker, summary)
                closing.write_closed(worker, claim_id, records[claim_id], summary, worker.site)


def _end_orphan(worker: Worker, summary: Summary) -> None:
    rebooted = summary.boot_id != boot_id()
    what = "restarted" if rebooted else "lost its state in /run"
    ending = closing.Ending(why_incomplete=f"the node {what} before the job's Epilog")
    closing.stamp_summary(summary, ending)
    worker.log.warning("record_closed_incomplete", job=summary.job_id)
    changed = [gpu for gpu in summary.gpus if any(s.restore for s in gpu.settings.values())]
    lost = [] if rebooted else [gpu.uuid for gpu in changed]
    for gpu in changed:
        worker.backend.expect(gpu.uuid, gpu.nvml_index)
    for uuid in lost:
        worker.claims.journals.mark_lost(uuid)
    outcomes = worker.outcomes(worker.start_reconcile(lost), worker.deadline.within(_RESET_S))
    for gpu in changed:
        is_late = not rebooted and outcomes[gpu.uuid] is None
        trouble = not (rebooted or is_late) and why_not_restored(outcomes[gpu.uuid])
        for setting in gpu.settings.values():
            if setting.restore:
                setting.restore = "failed" if trouble else "pending" if is_late else "done"
                setting.error = "its journal was lost" if trouble else setting.error
