"""Ends claims and closes their records. Every step is safe to repeat, by any later hook."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence

from gpuhooks.node.capture import wake
from gpuhooks.node.control import drop
from gpuhooks.node.control.claims import Claim, Claims
from gpuhooks.node.control.reconcile import EVERYTHING, Outcome, why_not_restored
from gpuhooks.node.lifecycle import leftovers
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.mps import daemons
from gpuhooks.node.site import Site
from gpuhooks.records import energy, store
from gpuhooks.records.summary import COMPLETE, FORMAT, INCOMPLETE, RUNNING, Note, Summary
from gpuhooks.slurm import hostlist
from gpuhooks.system import files
from gpuhooks.system.data import dataclass, replace
from gpuhooks.system.deadline import Deadline, TimedOut, boot_id, boot_time
from gpuhooks.system.errors import Failure


@dataclass(frozen=True)
class Ending:
    exit_code: int | None = None
    exit_signal: int | None = None
    why_incomplete: str | None = None


def new_summary(hook: Hook, site: Site) -> Summary:
    job = hook.job
    summary = Summary(
        format=FORMAT,
        job_id=job.id,
        attempt=job.attempt,
        node=job.node,
        uid=job.uid,
        gid=job.gid,
        user=job.user,
        started_at=hook.started_at,
        started_boot_s=boot_time(),
        boot_id=boot_id(),
        cluster=job.cluster,
        partition=job.partition,
        account=job.account,
        nodelist=job.nodelist,
        mps_pct=job.mps_pct,
        simulated=site.simulation is not None,
    )
    with contextlib.suppress(Failure):
        summary.node_count = hostlist.count(job.nodelist or job.node)
    return summary


def stamp(claims: Claims, claim_id: str, ending: Ending) -> None:
    """Note in the claim how its job ended, unless that is known already."""
    claim = claims.load(claim_id)
    if claim and claim.summary and claim.summary.state == RUNNING:
        if not claim.started:
            claim.summary.notes.append(Note(time.time(), "fault", "the Prolog did not finish"))
        ending = replace(ending, exit_code=None) if claim.run_in_job else ending
        stamp_summary(claim.summary, ending)
        with contextlib.suppress(OSError):
            claims.save(claim)


def stamp_summary(summary: Summary, ending: Ending) -> None:
    summary.exit_code, summary.exit_signal = ending.exit_code, ending.exit_signal
    summary.state = INCOMPLETE if ending.why_incomplete else COMPLETE
    if ending.why_incomplete:
        summary.notes.append(Note(time.time(), "gap", ending.why_incomplete))


def end_claims(
    worker: Worker,
    claim_ids: Sequence[str],
    ending: Ending,
    on_unrestored: Callable[[list[str]], None] | None = None,
) -> None:
    """End claims, put their GPUs back and close their records.

    `on_unrestored` hears of the GPUs not put back before the spool, which may hang, is touched.
    """
    claims, deadline = worker.claims, worker.deadline
    with contextlib.ExitStack() as stack:
        for claim_id in claim_ids:  # keeps other hooks from closing the record half done
            with contextlib.suppress(TimedOut, OSError):
                stack.enter_context(claims.lock_one(claim_id, deadline.part(0.2)))
        # Before the sampler lets go of them.
        held = (claim.gpus for claim_id in claim_ids if (claim := claims.load(claim_id)))
        worker.attach({uuid for uuids in held for uuid in uuids}, deadline.part(0.15))
        with claims.lock():
            affected = set()
            for claim_id in claim_ids:
                stamp(claims, claim_id, ending)
                affected.update(claims.end(claim_id))
        wake.poke(worker.layout)

        ended = [claim for claim_id in claim_ids if (claim := claims.load(claim_id))]
        holds = {hold.uuid: hold for claim in ended for hold in claim.holds if not hold.passive}
        affected.update(uuid for uuid in claims.journals.dirty() if uuid in holds)
        for claim in ended:
            with worker.trying("read the energy counters"):
                _count(worker, claim, ending)
        for claim in () if ending.why_incomplete else ended:  # only for the job's own Epilog
            with worker.trying("look for leftover processes"):
                leftovers.handle(worker, claim, deadline.part(0.2))
        for claim_id in claim_ids:
            with worker.trying("stop the MPS daemon"):
                daemons.stop(claims, claim_id, worker.site, deadline.part(0.4))
        outcomes = worker.reconcile(affected, deadline.part(0.75), holds)
        unrestored = [uuid for uuid, outcome in outcomes.items() if why_not_restored(outcome)]
        if unrestored and on_unrestored:
            on_unrestored(unrestored)
        worker.log.info("job_ended", exit_code=ending.exit_code, not_restored=unrestored)
        for claim in ended:
            with worker.trying("close the job's record"):
                close(worker, claim, outcomes)


def _count(worker: Worker, claim: Claim, ending: Ending) -> None:
    summary = claim.summary
    if summary is None or claim.counted:
        return
    if summary.state == RUNNING:  # the claim could not be written to
        stamp_summary(summary, ending)
    if worker.link.retry:
        message = "the Epilog's worker died, and its work was repeated"
        summary.notes.append(Note(time.time(), "fault", message))
    uuids = [gpu.uuid for gpu in summary.gpus if gpu.energy_start_mj is not None]
    patience = worker.deadline.part(0.4)
    counters = worker.counters(uuids, patience)
    summary.duration_s = round(boot_time() - summary.started_boot_s, 3)
    for gpu in summary.gpus:
        gpu.energy_end_mj = counters.get(gpu.uuid)
    claim.counted = True
    worker.claims.save(claim)


def close(worker: Worker, claim: Claim, outcomes: Mapping[str, Outcome | None]) -> None:
    """Write the record. The claim is kept for as long as a GPU of its is not put back."""
    claims, layout, summary = worker.claims, worker.layout, claim.summary
    drop_folder = f"{layout.drop}/{claim.id}"
    if summary is not None:
        if summary.state == RUNNING:
            stamp_summary(summary, Ending(why_incomplete="the Epilog did not finish"))
        vars(summary).update(drop.labels(drop_folder, claim.job.uid))
        restored = _update_restores(claims, summary, outcomes)
        with contextlib.suppress(OSError):
            claims.save(claim)
        drop.collect_marks(drop_folder, claim)
        drop.remove(drop_folder)
        # The sampler lets go once it has written the last totals.
        patience = Deadline(min(3, worker.deadline.left() / 2))
        with contextlib.suppress(TimedOut, OSError):
            os.close(files.lock(f"{claims.folder(claim.id)}/capture.lock", patience))
        write_closed(worker, claim.id, claim.record, summary, claim.site)
        if not restored:
            return
    claims.forget(claim.id)


def _update_restores(
    claims: Claims, summary: Summary, outcomes: Mapping[str, Outcome | None]
) -> bool:
    unfinished = []
    for gpu in summary.gpus:
        outcome = outcomes.get(gpu.uuid)
        stuck = (outcome.stuck or None) if outcome else claims.journals.stuck(gpu.uuid)
        for name, setting in gpu.settings.items():
            if setting.restore in (None, "done"):
                continue
            why = stuck and (stuck.get(name) or stuck.get(EVERYTHING))
            setting.restore = "failed" if why else "pending" if stuck == {} else "done"
            setting.error = why or setting.error
            unfinished.append(setting.restore != "done")
    return not any(unfinished)


def write_closed(worker: Worker, claim_id: str, folder: str, summary: Summary, site: Site) -> None:
    """All that `gpuhooks report` needs. The rest waits in the index for `tidy.file_away`."""
    readers, earlier = files.Readers(summary.uid, site.admin_gid), None
    with contextlib.suppress(Failure):
        earlier = store.load_summary(folder)
    if earlier and (earlier.state, summary.state) == (COMPLETE, INCOMPLETE):
        summary = earlier  # its Epilog came, but could not end the claim
    energy.add_totals(summary, store.load_totals(folder) or (earlier and earlier.totals) or None)
    if summary != earlier:
        files.remove(f"{folder}/{store.ARCHIVED}")
        store.save(folder, summary, readers)
    worker.events.copy_to_record(summary.job_id, folder, readers)
    files.remove(f"{folder}/{store.TOTALS}")
    store.Index(worker.layout.open_records).add(claim_id, folder)
    worker.closed[claim_id] = site
