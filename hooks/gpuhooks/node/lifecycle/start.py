"""The Prolog's work: claim the job's GPUs, apply the plan, settle the verdict, start capture."""

from __future__ import annotations

import os
import time

from gpuhooks.hardware.errors import NoDriver
from gpuhooks.node.control import public, timeline, verdict
from gpuhooks.node.control.claims import Claim
from gpuhooks.node.control.index import Index
from gpuhooks.node.control.verdict import PENDING, READY, REFUSED, Numbered, Verdict
from gpuhooks.node.lifecycle import claiming, last_steps, new_claim
from gpuhooks.node.lifecycle.applying import Application
from gpuhooks.node.lifecycle.hook import NO_DRIVER, Hook
from gpuhooks.node.lifecycle.planning import Assessment, assess
from gpuhooks.node.lifecycle.refusal import cancel_in_background
from gpuhooks.node.lifecycle.worker import Worker
from gpuhooks.policy.loader import Loaded
from gpuhooks.policy.request import parse_request
from gpuhooks.records import store
from gpuhooks.records.summary import Note
from gpuhooks.system import watchdog
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Deadline, boot_time
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_HAND_OVER_S = 5.0


def start_job(hook: Hook, link: watchdog.Link, pending: Verdict) -> None:
    loaded = hook.load_config(link.deadline.part(0.3))
    site = hook.site_for(loaded.config)
    if not hook.given:
        watchdog.remember_deadline(hook.layout, site.deadline_s)
    link.set_deadline(site.deadline_s)
    with Worker(hook.layout, site, link, "prolog", hook.job.id) as worker:
        worker.log.info("job_starting", uid=hook.job.uid, slurm_gpus=hook.job.gpus)
        out = replace(pending, wait_until=link.deadline.at)
        try:
            _start(hook, worker, loaded, out)
        except Failure as error:
            if not hook.job.runner_pid:
                raise
            link.say(str(error))  # `gpuhooks run` stops here, and leaves no record
            link.set_status(NO_DRIVER if isinstance(error, NoDriver) else error.exit_code)
            return
        last_steps.run(worker, after_return=not hook.job.runner_pid, refused=bool(out.refusals))
    _hand_over(worker, hook.claim_id)


def _hand_over(worker: Worker, claim_id: str) -> None:
    """Stay the GPUs' client until the sampler is: without persistence mode they would unload."""
    if (claim := worker.claims.load(claim_id)) and claim.sampled:
        first_totals = os.path.join(claim.record, store.TOTALS)
        Deadline(_HAND_OVER_S).poll(
            lambda: not worker.claims.is_live(claim_id) or os.path.exists(first_totals), every=0.02
        )


def _start(hook: Hook, worker: Worker, loaded: Loaded, out: Verdict) -> None:
    config, claims = loaded.config, worker.claims
    if loaded.problem:
        worker.log.error("config_unusable", error=loaded.problem)
        out.node_notices.append(printable(loaded.problem))
    if config.admin_group and not worker.site.admin_gid_is_fresh:
        worker.log.warning(
            "admin_group_unknown", group=config.admin_group, using=worker.site.admin_gid
        )
    out.summary = config.summary
    if hook.job.gres_mps and config.mps.gres:  # its daemon is a request like any other
        out.required |= not parse_request(hook.job.comment, hook.job.options).optional
    out.required = out.required and config.may_enforce_for(hook.job)
    _publish(hook, worker, out)

    to_undo = claims.journals.journalled() or claims.journals.dirty() or claims.live()
    found = assess(hook, worker, config, nothing_to_do=config.all_off and not to_undo)
    claim, draft = new_claim.claim_and_draft(hook, worker.site, found, config)
    if draft:
        counters = worker.counters(claim.recorded_gpus, worker.deadline.part(0.4))
        for gpu in draft.gpus:
            gpu.energy_start_mj = counters[gpu.uuid]
        draft.started_boot_s = boot_time()
    if (affected := claiming.add(worker, claim, draft)) is None:
        worker.log.warning("job_ended_during_prolog")
        return

    recorded = {gpu.uuid: gpu for gpu in draft.gpus} if draft else {}
    done = Application(worker, found.plan, claim, recorded)
    done.run(affected)
    out.refusals = done.refusals
    out.node_notices += done.notices
    if worker.link.retry:
        done.faults.append("the Prolog's worker died, and its work was repeated")
    _mark_started(worker, done, out)
    worker.reconcile(done.to_undo, worker.deadline.part(0.5))

    _settle(out, found, claim, done.exports)
    if hook.layout.root != "/" and not hook.job.runner_pid:
        out.exports["GPUHOOKS_ROOT"] = hook.layout.root  # `gpuhooks mark` must find the verdict
    said = out.refusals or out.notices or out.node_notices
    out.quiet = not (said or out.hidden or (out.allocated and out.exports))
    if out.refusals:
        cancel_in_background(hook, "; ".join(out.refusals))
    _publish(hook, worker, out)
    worker.log.info(
        "job_refused" if out.refusals else "job_started",
        gpus=out.allocated,
        refusals=out.refusals,
        notices=out.notices + out.node_notices,
    )
    with worker.trying("open the job's record"):
        _open_record(worker, claim.id)


def _publish(hook: Hook, worker: Worker, out: Verdict) -> None:
    """Write the verdict, unless the job has ended or the watchdog has given its own."""
    with worker.claims.lock():
        current = verdict.read(hook.layout, hook.job, hook.claim_id)
        if worker.claims.is_live(hook.claim_id) and (not current or current.state == PENDING):
            verdict.write(hook.layout, hook.job, hook.claim_id, out)


def _mark_started(worker: Worker, done: Application, out: Verdict) -> None:
    """Save what took effect. From here on the sampler takes the job up."""
    claims, claim = worker.claims, done.claim
    with claims.lock():
        if not claims.is_live(claim.id) or (saved := claims.load(claim.id)) is None:
            return
        for before, now in zip(saved.gpus, claim.gpus):
            if before.settings != now.settings:
                claims.journals.mark_dirty(now.uuid)
        with claims.editing_draft(claim.id) as draft:  # another Prolog may have added notes to it
            if draft:
                draft.gpus, draft.refusals = list(done.recorded.values()), out.refusals
                draft.notices += out.node_notices
                draft.notes += [Note(time.time(), "fault", fault) for fault in done.faults]
                for gpu in draft.gpus:
                    if journal := claims.journals.load(gpu.uuid):
                        timeline.add(gpu, journal, at_s=0)
        claim.started = True
        claims.save(claim)
        public.write(worker.layout, claim)


def _settle(out: Verdict, found: Assessment, claim: Claim, exports: dict[str, str]) -> None:
    hidden = {gpu.uuid for gpu in found.plan.gpus if not gpu.shown}
    slots = {slot.uuid: slot.gpu for slot in found.allocation.slots if slot.uuid and slot.gpu}
    out.state = REFUSED if out.refusals else READY
    out.notices = found.common_notices
    out.node_notices += [notice for notice in found.plan.notices if notice not in out.notices]
    out.numbering = [Numbered(slot.uuid, slot.file) for slot in found.allocation.numbering]
    out.allocated = list(slots)
    out.hidden = [uuid for uuid, gpu in slots.items() if gpu.uuid in hidden]
    out.locks_clocks = any(gpu.settings.clock or gpu.settings.mem_clock for gpu in claim.gpus)
    out.record, out.exports = claim.record or None, exports
    if claim.site.simulation:
        out.exports["GPUHOOKS_SIMULATOR"] = claim.site.simulation.folder


def _open_record(worker: Worker, claim_id: str) -> None:
    # Under the claim's own lock, so that this can't overwrite what its Epilog has closed.
    with worker.claims.lock_one(claim_id, worker.deadline):
        claim, draft = worker.claims.load(claim_id), worker.claims.drafts.load(claim_id)
        if claim and draft and worker.claims.is_live(claim_id):
            Index(worker.layout.open_records).add(claim_id, claim.record)
            store.save(claim.record, draft, claim.readers)
            worker.events.copy_to_record(claim.job.id, claim.record, claim.readers)
