"""Lets a job begin: gives its verdict, opens its record, and hands its GPUs to the sampler."""

from __future__ import annotations

from gpuhooks.node.control import verdict
from gpuhooks.node.control.index import Index
from gpuhooks.node.control.verdict import PENDING, Verdict
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.records import store
from gpuhooks.system.deadline import Deadline

_LOCK_S = 5.0
_HAND_OVER_S = 60.0  # the sampler's init may be the last in the driver's queue


def publish_verdict(hook: Hook, worker: Worker, out: Verdict) -> None:
    """Write the verdict, unless the job has ended or the watchdog has given its own."""
    with worker.claims.lock():
        current = verdict.read(hook.layout, hook.job, hook.claim_id)
        if worker.claims.is_live(hook.claim_id) and (not current or current.state == PENDING):
            verdict.write(hook.layout, hook.job, hook.claim_id, out)


def save_record(worker: Worker, claim_id: str) -> None:
    # Under the claim's own lock, so that this can't overwrite what its Epilog has closed.
    with worker.claims.lock_one(claim_id, Deadline(_LOCK_S)):
        claim, draft = worker.claims.load(claim_id), worker.claims.drafts.load(claim_id)
        if claim and draft and worker.claims.is_live(claim_id):
            Index(worker.layout.open_records).add(claim_id, claim.record)
            store.save(claim.record, draft, claim.readers)
            worker.events.copy_to_record(claim.job.id, claim.record, claim.readers)


def hand_over(worker: Worker, claim_id: str) -> None:
    """Stay the GPUs' client until the sampler is: without persistence mode they would unload."""
    claim, draft = worker.claims.load(claim_id), worker.claims.drafts.load(claim_id)
    if not (claim and claim.sampled and draft):
        return
    record, captured = claim.record, [gpu.uuid for gpu in draft.gpus if gpu.captured]

    def is_done() -> bool:
        if not worker.claims.is_live(claim_id):
            return True
        seen = totals.gpus if (totals := store.load_totals(record)) else {}
        return all(uuid in seen and seen[uuid].samples for uuid in captured)

    Deadline(_HAND_OVER_S).poll(is_done, every=0.1)
