"""The Prolog's work: claim the job's GPUs, apply the plan, settle the verdict, start capture."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable

from gpuhooks.hardware.device_files import gpu_minor
from gpuhooks.hardware.errors import NoDriver
from gpuhooks.node.control import public, timeline
from gpuhooks.node.control.claims import Claim
from gpuhooks.node.control.verdict import READY, REFUSED, Numbered, Verdict
from gpuhooks.node.lifecycle import claiming, last_steps, new_claim, opening
from gpuhooks.node.lifecycle.applying import Application
from gpuhooks.node.lifecycle.counters import Counters
from gpuhooks.node.lifecycle.gate import Gate
from gpuhooks.node.lifecycle.hook import NO_DRIVER, Hook
from gpuhooks.node.lifecycle.planning import Assessment, Planner
from gpuhooks.node.lifecycle.refusal import cancel_in_background
from gpuhooks.node.lifecycle.search import Search
from gpuhooks.node.lifecycle.worker import METERING_S, SPOOL_S, Worker
from gpuhooks.policy.config import Config
from gpuhooks.policy.loader import Loaded
from gpuhooks.policy.request import parse_request
from gpuhooks.records.summary import Note
from gpuhooks.slurm.job import Job
from gpuhooks.slurm.mapping import Allocation
from gpuhooks.system import files, watchdog
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Deadline, boot_time
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_LAST_UNDO_S = 0.2  # of the second by which a hook may pass its deadline
_WITHOUT_ALLOC = {"serial", "deferbatch"}  # each other flag implies it in every release


def start_job(hook: Hook, link: watchdog.Link, pending: Verdict) -> None:
    loaded = hook.load_config(link.deadline)
    site = hook.site_for(loaded.config)
    if not hook.given:
        watchdog.remember_deadline(hook.layout, site.deadline_s)
    link.set_deadline(site.deadline_s)
    with Worker(hook.layout, site, link, "prolog", hook.job.id) as worker:
        worker.log.info("job_starting", uid=hook.job.uid, slurm_gpus=hook.job.gpus)
        out = replace(pending, wait_until=link.deadline.at, deadline_s=site.deadline_s)
        try:
            follow_up = _start(hook, worker, loaded, out)
        except Failure as error:
            if not hook.job.runner_pid:
                raise
            link.say(str(error))  # `gpuhooks run` stops here, and leaves no record
            link.set_status(NO_DRIVER if isinstance(error, NoDriver) else error.exit_code)
            return
        last_steps.run(worker, after_return=not hook.job.runner_pid, refused=bool(out.refusals))
        if not hook.job.runner_pid:
            with contextlib.suppress(OSError):  # the hooks are back, and not by `enable`
                files.remove(hook.layout.disabled)
        with worker.trying("take up the GPUs that are late"):
            follow_up()
        last_steps.linger(worker)


def _start(hook: Hook, worker: Worker, loaded: Loaded, out: Verdict) -> Callable[[], None]:
    """Return what is left to do once the hook has returned."""
    config, claims = loaded.config, worker.claims
    if loaded.problem:
        worker.log.error("config_unusable", error=loaded.problem)
        out.node_notices.append(printable(loaded.problem))
    if config.admin_group and not worker.site.admin_gid_is_fresh:
        worker.log.warning(
            "admin_group_unknown", group=config.admin_group, using=worker.site.admin_gid
        )
    out.summary = config.summary
    out.report_from = "archive" if config.paths.archive else "sacct" if config.sacct else None
    if hook.job.gres_mps and config.mps.gres:  # its daemon is a request like any other
        out.required |= not parse_request(hook.job.comment, hook.job.options).optional
    out.required = out.required and config.may_enforce_for(hook.job)
    opening.publish_verdict(hook, worker, out)

    to_undo = claims.journals.journalled() or claims.journals.dirty() or claims.live()
    planner = Planner(hook, worker, config, nothing_to_do=config.all_off and not to_undo)
    counters, began_boot_s = Counters(worker), boot_time()
    silence_s = worker.site.deadline_s if _depends_on_its_gpus(hook.job, config) else METERING_S
    if search := planner.search:
        _return_before_srun_gives_up(worker, search)
        search.wait(worker.deadline, silence_s, meanwhile=counters.ask)
    found = planner.assess(worker.deadline)
    if search and found.allocation.doubts:
        for index, why in search.unreadable().items():
            log = worker.log.warning if found.is_late else worker.log.error
            log("gpu_unreadable", nvml_index=index, error=why)
    minors = worker.backend.runtime_minors() if found.allocation.slots else []
    gate, away = Gate(worker), None
    if is_gated := bool(search and not config.all_off):
        gpus = {slot.gpu.uuid: slot.gpu for slot in found.allocation.slots if slot.gpu}.values()
        lacks_some = bool(found.allocation.unidentified) and not found.is_late
        names = [(gpu.uuid, gpu.nvml_index, gpu.pci_bus_id, gpu.minor) for gpu in gpus]
        gate.examine(names, lacks_some=lacks_some)
        gate.note_restores()
        if away := gate.turn_away(hook.job):
            found = replace(found, plan=found.plan.refused([away.why]))
        gate.follow_late_answers()
    claim, draft = new_claim.claim_and_draft(hook, worker.site, found, config)
    counters.ask(claim.recorded_gpus)
    if (affected := claiming.add(worker, claim, draft)) is None:
        worker.log.warning("job_ended_during_prolog")
        return lambda: None

    recorded = {gpu.uuid: gpu for gpu in draft.gpus} if draft else {}
    done = Application(worker, found.plan, claim, recorded)
    patience = worker.deadline.within(silence_s)
    done.run(affected, patience)
    if is_gated and done.faults and not away:  # as when the last job had no Epilog
        gate.note_restores(affected)
        if away := gate.turn_away(hook.job):
            done.refuse([away.why])
    counters.wait(patience.within(METERING_S))
    if draft:
        draft.started_boot_s = counters.origin(began_boot_s)
        counters.put_starts(draft)
    out.refusals = done.refusals
    out.node_notices += done.notices
    if worker.link.retry:
        done.faults.append("the Prolog's worker died, and its work was repeated")
    _mark_started(worker, done, out, draft.started_boot_s if draft else began_boot_s)
    undoing = worker.start_reconcile(done.to_undo)
    answering = {uuid: call for uuid, call in undoing.items() if uuid not in done.late}
    worker.outcomes(answering, Deadline(max(worker.deadline.left(), _LAST_UNDO_S)))

    _settle(out, found, claim, done.exports)
    out.runtime = _in_runtime_order(minors, found.allocation)
    if hook.layout.root != "/" and not hook.job.runner_pid:
        out.exports["GPUHOOKS_ROOT"] = hook.layout.root  # `gpuhooks mark` must find the verdict
    said = out.refusals or out.notices or out.node_notices
    out.quiet = not (said or out.hidden or (out.allocated and out.exports))
    if out.refusals and not (away and away.is_requeued):
        cancel_in_background(hook, "; ".join(out.refusals))
    if done.exports and search and search.conf and search.conf.namespace_plugin:
        from gpuhooks.node.lifecycle import mps_namespace

        mps_namespace.settle_later(hook, worker, found.plan, out)
    else:
        opening.publish_verdict(hook, worker, out)
    worker.log.info(
        "job_refused" if out.refusals else "job_started",
        gpus=out.allocated,
        refusals=out.refusals,
        notices=out.notices + out.node_notices,
    )
    if not hook.job.runner_pid:
        worker.link.shorten(SPOOL_S)
    with worker.trying("open the job's record"):
        opening.save_record(worker, claim.id)
    missing = set() if out.refusals else set(found.allocation.unidentified)

    def follow_up() -> None:
        from gpuhooks.node.lifecycle import late_start

        late_start.take_up(planner, counters, missing, found.allocation.doubts)

    return follow_up


def _return_before_srun_gives_up(worker: Worker, search: Search) -> None:
    """Without PrologFlags=Alloc, srun aborts a step whose Prolog takes over 20 s.

    It is patient with a TaskProlog, and that waits for as long as the verdict is pending.
    """

    def let_return() -> None:
        if search.conf and search.conf.prolog_flags <= _WITHOUT_ALLOC:
            worker.link.done()

    timer = threading.Timer(Deadline(METERING_S, worker.link.started).left(), let_return)
    timer.daemon = True
    timer.start()


def _depends_on_its_gpus(job: Job, config: Config) -> bool:
    """Whether the job would run otherwise, were its GPUs found only after it has begun."""
    request = replace(parse_request(job.comment, job.options), optional=False, sample=None)
    rules = [r for r in config.rules if set(r.match.misses(job, ())) <= {"group", "qos"}]
    is_shaped = any(rule.hide or rule.defaults for rule in rules)
    wants = request.required or is_shaped or (job.gres_mps and config.mps.gres)
    return wants and config.may_enforce_for(job)


def _mark_started(worker: Worker, done: Application, out: Verdict, boot_s: float) -> None:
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
                draft.started_boot_s = boot_s
                draft.prolog_s = max(0.001, round(boot_time() - boot_s, 3))  # 0: still under way
                draft.notices += out.node_notices
                draft.notes += [Note(time.time(), "fault", fault) for fault in done.faults]
                for gpu in draft.gpus:
                    timeline.update(claims, claim, gpu, at_s=0)
        claim.started = True
        claims.save(claim)
        public.write(worker.layout, claim)


def _in_runtime_order(minors: list[int], allocation: Allocation) -> list[Numbered]:
    """A GPU that Slurm does not hand out takes a number too, and no cgroup hides it."""
    if not minors:
        return []
    own = {slot.gpu.minor: slot.uuid for slot in allocation.slots if slot.gpu}
    paths = {gpu_minor(slot.file, "amd"): slot.file for slot in allocation.numbering if slot.file}
    if file := allocation.slots[0].file:  # else it is `gpuhooks run`, which can open them all
        folder = os.path.dirname(os.path.realpath(file))
        paths = {minor: paths.get(minor, f"{folder}/renderD{minor}") for minor in minors}
    return [Numbered(own.get(minor), paths.get(minor)) for minor in minors]


def _settle(out: Verdict, found: Assessment, claim: Claim, exports: dict[str, str]) -> None:
    hidden = {gpu.uuid for gpu in found.plan.gpus if not gpu.shown}
    slots = {slot.uuid: slot.gpu for slot in found.allocation.slots if slot.uuid and slot.gpu}
    out.state = REFUSED if out.refusals else READY
    out.notices = found.common_notices
    out.node_notices += [notice for notice in found.plan.notices if notice not in out.notices]
    out.numbering = [Numbered(slot.uuid, slot.file) for slot in found.allocation.numbering]
    out.positions = found.allocation.positions
    out.allocated = list(slots)
    out.hidden = [uuid for uuid, gpu in slots.items() if gpu.uuid in hidden]
    out.locks_clocks = any(gpu.settings.clock or gpu.settings.mem_clock for gpu in claim.gpus)
    out.locks_clocks |= claim.governing is not None
    out.record, out.exports = claim.record or None, dict(exports)
    if claim.site.simulation:
        out.exports["GPUHOOKS_SIMULATOR"] = claim.site.simulation.folder
