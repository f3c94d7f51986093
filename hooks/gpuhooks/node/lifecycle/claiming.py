"""Adds a job's claim, evicting those that it replaces and joining those that it shares with."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from gpuhooks.node.control import public, timeline
from gpuhooks.node.control.claims import Claim, ClaimedGpu, Claims, split_id
from gpuhooks.node.control.target import has_job_settings
from gpuhooks.node.lifecycle import closing
from gpuhooks.node.lifecycle.counters import Counters
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.records.summary import Summary
from gpuhooks.system.deadline import boot_time

_EVICTED = "no Epilog had come when the next job took its GPUs, so its end is not known"


def add(worker: Worker, claim: Claim, draft: Summary | None) -> set[str] | None:
    """Return the GPUs that need a reconcile, or None if the job has ended meanwhile."""
    with worker.claims.lock():
        if not worker.claims.is_live(claim.id):
            return None
        return _enter(worker, claim, draft, claim.gpus)


def extend(
    worker: Worker, now: Claim, its_draft: Summary | None, positions: set[int], counters: Counters
) -> set[str]:
    """Add the GPUs at these positions, which `now` has, to the running job's claim and draft."""
    claims = worker.claims
    with claims.lock():
        claim, draft = claims.load(now.id), claims.drafts.load(now.id)
        if not (claim and draft and claims.is_live(now.id)):
            return set()
        new = {gpu.uuid: gpu for gpu in now.gpus if not claim.gpu(gpu.uuid)}
        claim.gpus += new.values()
        claim.neighbours = now.neighbours
        draft.gpus = [g for g in draft.gpus if not (g.unidentified and g.nvml_index in positions)]
        for gpu in its_draft.gpus if its_draft else []:
            if gpu.uuid in new:
                gpu.late_start_s = round(boot_time() - draft.started_boot_s, 3)
                timeline.update(claims, claim, gpu, gpu.late_start_s)
                draft.gpus.append(gpu)
        counters.put_starts(draft)
        draft.gpus.sort(key=lambda gpu: gpu.slurm_positions)
        affected = _enter(worker, claim, draft, new.values())
        public.write(worker.layout, claim)
        return affected


def excuse(worker: Worker, claim_id: str, doubts: Collection[str], *, was_lost: bool) -> None:
    """All the job's GPUs have answered, so an admin has nothing to do, unless one left the bus."""
    with worker.claims.lock(), worker.claims.editing_draft(claim_id) as draft:
        for note in draft.notes if draft else []:
            if note.message in doubts:
                note.kind = "fault" if was_lost else "gap"
                note.message = f"in the Prolog only: {note.message}"


def _enter(
    worker: Worker, claim: Claim, draft: Summary | None, new: Iterable[ClaimedGpu]
) -> set[str]:
    """With the claims lock held."""
    claims, journals, affected = worker.claims, worker.claims.journals, set()
    for name in [name for name in claims.live_ids() if _replaces(claims, claim, name)]:
        worker.log.warning("claim_evicted", claim=name)
        closing.stamp(claims, name, closing.Ending(why_incomplete=_EVICTED))
        worker.expect(old.gpus if (old := claims.load(name)) else [])
        affected.update(claims.end(name))
        claim.follows_same_id |= split_id(name)[0] == claim.job.id
    orders = claims.orders()
    for gpu in new:
        lapses = not gpu.passive and _join(claims, claim, draft, gpu)
        changed_before = gpu.uuid in journals.journalled() and _is_outdated(claims, gpu)
        dirty = not claim.job.runner_pid and gpu.uuid in journals.dirty()
        capped = orders and orders.ceiling_w(gpu.uuid)
        lapses |= not gpu.passive and any(c.governing for c, _ in claims.on(gpu.uuid))
        if gpu.settings or gpu.baseline or lapses or changed_before or dirty or capped:
            affected.add(gpu.uuid)
    for gpu in claim.neighbours:
        was_changed = gpu.uuid in (*journals.journalled(), *journals.dirty())
        is_due = gpu.baseline or was_changed or (orders and orders.ceiling_w(gpu.uuid))
        if is_due and gpu.uuid not in claims.held_by_torn_claims():
            affected.add(gpu.uuid)
    if draft:
        claims.drafts.save(claim.id, draft)
    claims.save(claim)
    for uuid in affected:
        journals.mark_dirty(uuid)
    return affected


def _is_outdated(claims: Claims, gpu: ClaimedGpu) -> bool:
    """Whether a GPU that we have changed may have a baseline or a ceiling that is no more."""
    if gpu.baseline is not None:
        return True
    return bool((journal := claims.journals.load(gpu.uuid)) and journal.ceiling_w)


def _replaces(claims: Claims, claim: Claim, name: str) -> bool:
    (job_id, born), our_birth = split_id(name), split_id(claim.id)[1]
    if job_id == claim.job.id:
        return born < our_birth
    if claim.job.runner_pid or not (old := claims.load(name)):
        return False
    pairs = [(ours, theirs) for theirs in old.gpus if (ours := claim.gpu(theirs.uuid))]
    if old.job.runner_pid:  # a `gpuhooks run` gives way to Slurm, unless it only watches
        return any(not theirs.passive for _, theirs in pairs)
    # Slurm never gives a GPU out as gres/mps and in another way at once.
    other_kind = old.job.gres_mps != claim.job.gres_mps
    return born <= our_birth and any(
        not ours.shareable or (other_kind and not ours.mig) for ours, _ in pairs
    )


def _join(claims: Claims, claim: Claim, draft: Summary | None, ours: ClaimedGpu) -> bool:
    """Record the sharing. Return whether it makes other jobs' settings lapse."""
    sharers = [(other, gpu) for other, gpu in claims.on(ours.uuid) if other.id != claim.id]
    if recorded := draft and next((gpu for gpu in draft.gpus if gpu.uuid == ours.uuid), None):
        recorded.jobs_at_start = len(sharers) + 1
    if not has_job_settings(sharers) or has_job_settings([*sharers, (claim, ours)]):
        return False
    for other, gpu in sharers:
        if theirs := claims.drafts.load(other.id):
            since_s = draft.started_at - theirs.started_at if draft else 0
            when = f"after {since_s:.0f} s, while another job shared {ours.uuid}"
            claims.note(other.id, "drift", f"{gpu.settings} lapsed {when}")
    return True
