"""After the Epilog has returned: sees through the restores and counters that were late."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from gpuhooks.node.control.claims import Claim
from gpuhooks.node.control.reconcile import EVERYTHING
from gpuhooks.node.lifecycle import closing
from gpuhooks.node.lifecycle.counters import Counters
from gpuhooks.node.lifecycle.gate import Gate
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.records import store
from gpuhooks.slurm.job import Job
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline

_HUNG_S = 60.0  # past the deadline, a GPU that has still not answered is no longer only late


def watch_restores(worker: Worker, job: Job, uuids: Collection[str]) -> None:
    """By the GPUs' marks, since another worker may hold their locks and do the work."""
    journals, waiting, failed = worker.claims.journals, set(uuids), []

    def have_answered() -> bool:
        for uuid in sorted(waiting):
            if (stuck := journals.stuck(uuid)) != {}:
                waiting.remove(uuid)
                failed.extend([uuid] if stuck else [])
        return not waiting or bool(failed)

    if not Deadline(_HUNG_S).poll(have_answered, every=0.1):
        with worker.claims.lock():
            for uuid in waiting:
                if journals.stuck(uuid) == {}:
                    stuck = {EVERYTHING: f"the driver did not answer for over {_HUNG_S:g} s"}
                    journals.mark_dirty(uuid, stuck)
                    worker.log.error("gpu_not_restored", gpu=uuid, stuck=stuck)
                    failed.append(uuid)
    if failed and not job.runner_pid:
        worker.link.extend(worker.site.deadline_s)
        gate = Gate(worker)
        gate.note_restores(failed)
        gate.drain_if_sick()


def add_counters(worker: Worker, claim: Claim, counters: Counters) -> None:
    claims, patience = worker.claims, Deadline(_HUNG_S)
    for call in counters.awaited():
        call.done(patience)
    # With the next job on a GPU, its counter holds that job's joules too.
    counters.calls = {u: c for u, c in counters.calls.items() if not claims.on(u)}
    with contextlib.ExitStack() as locks:
        patience = Deadline(worker.site.deadline_s)
        with contextlib.suppress(FileNotFoundError):  # the claim is kept only for a restore
            locks.enter_context(claims.lock_one(claim.id, patience))
            if (draft := claims.drafts.load(claim.id)) and counters.put_ends(draft):
                claims.drafts.save(claim.id, draft)
        locks.enter_context(files.locked(worker.layout.lock("open-records"), patience))
        if counters.put_ends(summary := store.load_summary(claim.record)):
            closing.write_closed(worker, claim.id, claim.record, summary, claim.site)
