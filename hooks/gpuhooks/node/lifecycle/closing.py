"""Ends claims and closes their records. Every step is safe to repeat, by any later hook."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping

from gpuhooks.node.control import drop
from gpuhooks.node.control.claims import Claim, Claims
from gpuhooks.node.control.index import Index
from gpuhooks.node.control.reconcile import EVERYTHING, Outcome
from gpuhooks.node.health import register
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.node.site import Site
from gpuhooks.records import energy, store
from gpuhooks.records.summary import COMPLETE, FORMAT, INCOMPLETE, RUNNING, GpuRecord, Note, Summary
from gpuhooks.slurm import hostlist
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, replace
from gpuhooks.system.deadline import Deadline, boot_id, boot_time
from gpuhooks.system.errors import InputError
from gpuhooks.system.layout import Layout

_LAST_TOTALS_S = 3.0


@dataclass(frozen=True)
class Ending:
    exit_code: int | None = None
    exit_signal: int | None = None
    why_incomplete: str | None = None

    @property
    def by_own_epilog(self) -> bool:
        return self.why_incomplete is None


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
        name=job.name,
        nodelist=job.nodelist,
        mps_pct=job.mps_pct,
        simulated=site.simulation is not None,
    )
    with contextlib.suppress(InputError):  # not a host list, so we know only of this node
        summary.node_count = hostlist.count(job.nodelist or job.node)
    return summary


def unidentified_gpu(position: int, why: str) -> GpuRecord:
    return GpuRecord(
        uuid=f"slurm-{position}",
        name="unknown",
        nvml_index=position,
        slurm_positions=[position],
        captured=False,
        shareable=True,  # for all we know, so Slurm is asked for the job's part of it
        unidentified=why,
    )


def stamp(claims: Claims, claim_id: str, ending: Ending) -> None:
    """With the claims lock held: note in the draft how the job ended, unless it says already."""
    claim, draft = claims.load(claim_id), claims.drafts.load(claim_id)
    if claim and draft and draft.state == RUNNING:
        if not claim.started:
            draft.notes.append(Note(time.time(), "fault", "the Prolog did not finish"))
        stamp_summary(draft, replace(ending, exit_code=None) if claim.run_in_job else ending)
        with contextlib.suppress(OSError):  # /run is read-only: it is stamped again in memory
            claims.drafts.save(claim_id, draft)


def stamp_summary(summary: Summary, ending: Ending) -> None:
    summary.exit_code, summary.exit_signal = ending.exit_code, ending.exit_signal
    summary.state = INCOMPLETE if ending.why_incomplete else COMPLETE
    if ending.why_incomplete:
        summary.notes.append(Note(time.time(), "gap", ending.why_incomplete))
    # A GPU that has been silent from the job's start to its end was not merely late.
    never = {gpu.unidentified for gpu in summary.gpus}
    for note in summary.notes:
        note.kind = "fault" if note.message in never else note.kind


def close(
    worker: Worker, claim: Claim, draft: Summary | None, outcomes: Mapping[str, Outcome | None]
) -> None:
    """Write the record. The claim is kept for as long as a GPU of its is not put back."""
    claims, drop_folder = worker.claims, f"{worker.layout.drop}/{claim.id}"
    if draft is not None:
        if draft.state == RUNNING:
            stamp_summary(draft, Ending(why_incomplete="the Epilog did not finish"))
        if traceback := drop.task_crash(drop_folder, claim.job.uid):
            worker.log.warning("task_hook_crashed", job=claim.job.id, said=traceback)
        restored = _update_restores(claims, claim, draft, outcomes)
        _note_ailments(worker.layout, draft)
        with contextlib.suppress(OSError):  # the record is written from memory in any case
            claims.drafts.save(claim.id, draft)
        if drop.has_marks(drop_folder):  # The sampler may be folding, which replaces their file.
            claims.wait_for_sampler(claim.id, Deadline(_LAST_TOTALS_S))
        drop.collect_marks(drop_folder, claim, draft.started_boot_s)
        drop.remove(drop_folder)
        os.path.exists(claim.record)  # on a spool that hangs, the sampler's last totals wait too
        claims.wait_for_sampler(claim.id, Deadline(_LAST_TOTALS_S))
        write_closed(worker, claim.id, claim.record, draft, claim.site)
        if not restored:
            return
    claims.forget(claim.id)


def _note_ailments(layout: Layout, summary: Summary) -> None:
    """A GPU that can't be put back did no harm to the job that had it."""
    for chart in register.load(layout).sick:
        causes = [ailment.cause for ailment in chart.sick if ailment.check != "unrestored"]
        for gpu in summary.gpus:
            if chart.is_gone if gpu.unidentified else gpu.uuid == chart.uuid:
                gpu.ailments = list(dict.fromkeys([*gpu.ailments, *causes]))


def _update_restores(
    claims: Claims, claim: Claim, summary: Summary, outcomes: Mapping[str, Outcome | None]
) -> bool:
    unfinished = []
    for gpu in summary.gpus:
        carriers = claimed.carriers if (claimed := claim.gpu(gpu.uuid)) else {}
        for name, setting in gpu.settings.items():
            if setting.restore in (None, "done"):
                continue
            outcome = outcomes.get(uuid := carriers.get(name, gpu.uuid))
            stuck = (outcome.stuck or None) if outcome else claims.journals.stuck(uuid)
            why = stuck and (stuck.get(name) or stuck.get(EVERYTHING))
            setting.restore = "failed" if why else "pending" if stuck == {} else "done"
            setting.error = why or setting.error
            unfinished.append(setting.restore != "done")
    return not any(unfinished)


def write_closed(worker: Worker, claim_id: str, folder: str, summary: Summary, site: Site) -> None:
    """All that `gpuhooks report` needs. The rest is the filing step's."""
    readers, earlier = site.readers(summary.uid), None
    with contextlib.suppress(schema.Unreadable):  # the Prolog had no room for one
        earlier = store.load_summary(folder)
    if earlier and (earlier.state, summary.state) == (COMPLETE, INCOMPLETE):
        summary = earlier  # its Epilog came, but could not end the claim
    if earlier and not earlier.slurm:  # it began under 0.1 or 0.2, whose sampler named it
        for key in ("name", "array_job_id", "array_task_id", "array_task_count", "shards"):
            setattr(summary, key, getattr(summary, key) or getattr(earlier, key))
    store.add_slurm_facts(folder, summary)
    energy.add_totals(summary, store.load_totals(folder) or (earlier and earlier.totals) or None)
    if summary != earlier:
        files.remove(f"{folder}/{store.ARCHIVED}")
        store.save(folder, summary, readers)
    worker.events.copy_to_record(summary.job_id, folder, readers)
    files.remove(f"{folder}/{store.TOTALS}")
    Index(worker.layout.open_records).add(claim_id, folder)
    worker.closed[claim_id] = site
