"""The Prolog's work: claim the job's GPUs, apply the plan, settle the verdict, start capture."""

from __future__ import annotations

import time
from dataclasses import replace

from gpuhooks.control import mps, verdict
from gpuhooks.control.claims import Claim, split_id
from gpuhooks.control.reconcile import Outcome, SettingValue
from gpuhooks.control.verdict import PENDING, READY, REFUSED, Numbered, Verdict
from gpuhooks.deadline import boot_time
from gpuhooks.entry import closing, opening, site_config, watchdog
from gpuhooks.entry.assess import Assessment, assess
from gpuhooks.entry.hook import Hook
from gpuhooks.entry.prolog import cancel_in_background
from gpuhooks.entry.worker import Worker
from gpuhooks.errors import Failure
from gpuhooks.gpu.device import ClockRange, Settings
from gpuhooks.policy.request import request_name
from gpuhooks.records import store
from gpuhooks.records.summary import Applied, Note
from gpuhooks.text import printable


def start_job(hook: Hook, link: watchdog.Link, pending: Verdict) -> None:
    if hook.given:
        loaded, site = site_config.Loaded(hook.given[0]), hook.given[1]
    else:
        patience = link.deadline.part(0.3)
        loaded = site_config.load(hook.layout, hook.job.slurm_conf, hook.config_path, patience)
        site = site_config.site_for(loaded.config, hook.layout)
        watchdog.remember_deadline(hook.layout, site.deadline_s)
    link.set_deadline(site.deadline_s)
    worker = Worker(hook.layout, site, link, "prolog", hook.job.id)
    start = _Start(hook, worker, loaded, replace(pending, wait_until=link.deadline.at))
    try:
        start.run()
    except Failure as error:
        if not hook.job.runner_pid:
            raise
        link.say(str(error))  # `gpuhooks run` stops here, and leaves no record
        link.set_status(error.exit_code)
        return
    closing.tidy(worker)
    if worker.linger():
        closing.tidy(worker)


class _Start:
    def __init__(
        self, hook: Hook, worker: Worker, loaded: site_config.Loaded, pending: Verdict
    ) -> None:
        self.hook, self.worker, self.claims = hook, worker, worker.claims
        self.loaded, self.verdict = loaded, pending
        self.notes: list[Note] = []

    def run(self) -> None:
        config, worker = self.loaded.config, self.worker
        worker.log.info("job_starting", uid=self.hook.job.uid, slurm_gpus=self.hook.job.gpus)
        if self.loaded.problem:
            worker.log.error("config_unusable", error=self.loaded.problem)
            self.verdict.node_notices.append(printable(self.loaded.problem))
        if worker.link.retry:
            self._note("fault", "the Prolog's worker died, and its work was repeated")
        if "enforce" not in (config.mode, *(rule.mode for rule in config.rules)):
            self.verdict.required = False
        self._publish()

        journals = self.claims.journals
        untouched = not (journals.journalled() or journals.dirty() or self.claims.live())
        idle = config.all_off and untouched
        found = assess(self.hook, worker, config, nothing_to_do=idle)
        claim = opening.new_claim(self.hook, worker.site, found, recorded=not config.all_off)
        self._read_counters(claim)
        if (affected := self._take(claim)) is None:
            worker.log.warning("job_ended_during_prolog")
            return
        self.verdict.refusals += found.plan.refusals
        self._apply(found, claim, affected)
        self._settle(found, claim)
        with worker.trying("open the job's record"):
            self._open_record()
        with worker.trying("start the sampler"):
            worker.keep_sampler(worker.deadline.part(0.8))
        if claim.record:
            worker.events.copy_to_record(claim.job.id, claim.record, claim.readers)

    def _note(self, kind: str, message: str) -> None:
        self.notes.append(Note(time.time(), kind, message))

    def _publish(self) -> None:
        """Write the verdict, unless the job has ended or the watchdog has given its own."""
        hook = self.hook
        with self.claims.lock():
            current = verdict.read(hook.layout, hook.job, hook.claim_id)
            if self.claims.is_live(hook.claim_id) and (not current or current.state == PENDING):
                verdict.write(hook.layout, hook.job, hook.claim_id, self.verdict)

    def _read_counters(self, claim: Claim) -> None:
        if claim.summary:
            gpus = claim.summary.gpus
            counters = self.worker.counters([g.uuid for g in gpus], self.worker.deadline.part(0.4))
            claim.summary.started_boot_s = boot_time()
            for gpu in gpus:
                gpu.energy_start_mj = counters[gpu.uuid]

    def _take(self, claim: Claim) -> set[str] | None:
        """Add the claim and evict those it replaces. Return the GPUs that need a reconcile."""
        claims, journals = self.claims, self.claims.journals
        with claims.lock():
            if not claims.is_live(claim.id):
                return None
            evicted = self._evictable(claim)
            affected = {uuid for old in evicted for uuid in self._evict(old, claim)}
            for hold in claim.holds:
                sharers = [other for other, _ in claims.on(hold.uuid) if other.id != claim.id]
                lapsing = not hold.passive and self._join(claim, hold.uuid, sharers)
                changed_before = hold.baseline is not None and hold.uuid in journals.journalled()
                dirty = not hold.passive and hold.uuid in journals.dirty()
                if hold.settings or hold.baseline or lapsing or changed_before or dirty:
                    affected.add(hold.uuid)
            claims.save(claim)
            for uuid in affected:
                journals.mark_dirty(uuid)
        for old in evicted:
            with self.worker.trying("stop an MPS daemon"):
                mps.stop(claims, old, self.worker.site, self.worker.deadline.part(0.3))
        return affected

    def _evictable(self, claim: Claim) -> list[str]:
        evictable = []
        for name in self.claims.live_ids():
            job_id, born = split_id(name)
            if job_id == claim.job.id:
                evict = born < self.hook.born
            elif claim.job.runner_pid or not (old := self.claims.load(name)):
                evict = False
            else:
                pairs = ((claim.hold(theirs.uuid), theirs) for theirs in old.holds)
                by_hand = old.job.runner_pid is not None
                evict = any(
                    not theirs.passive if by_hand else not ours.shareable and born <= self.hook.born
                    for ours, theirs in pairs
                    if ours
                )
            if evict:
                evictable.append(name)
        return evictable

    def _evict(self, old: str, claim: Claim) -> list[str]:
        claim.follows_same_id |= split_id(old)[0] == claim.job.id
        self.worker.log.warning("claim_evicted", claim=old)
        why = "no Epilog had come when the next job took its GPUs, so its end is not known"
        closing.stamp(self.claims, old, closing.Ending(why_incomplete=why))
        return self.claims.end(old)

    def _join(self, claim: Claim, uuid: str, sharers: list[Claim]) -> bool:
        """Record the sharing. Return whether it makes another job's settings lapse."""
        for gpu in claim.summary.gpus if claim.summary else []:
            if gpu.uuid == uuid:
                gpu.jobs_at_start = len(sharers) + 1
        hold = sharers[0].hold(uuid) if len(sharers) == 1 else None
        if not (hold and hold.settings):
            return False
        if summary := sharers[0].summary:
            message = f"{hold.settings} lapsed on {uuid} while another job shared it"
            summary.notes = [*summary.notes[:20], Note(time.time(), "drift", message)]
            self.claims.save(sharers[0])
        return True

    def _apply(self, found: Assessment, claim: Claim, affected: set[str]) -> None:
        worker, plan = self.worker, found.plan
        outcomes = worker.reconcile(affected, worker.deadline.part(0.7))
        unwanted = set()
        for gpu_plan in plan.gpus:
            asked = opening.with_mps(gpu_plan, plan.mps).asked
            for name, why in self._record_outcome(claim, gpu_plan.uuid, outcomes).items():
                what = f"{request_name(name)}={asked[name].text}"
                self._unmet(what, why, asked[name].required)
                if outcomes.get(gpu_plan.uuid) is None:
                    unwanted.add(gpu_plan.uuid)  # or it would take effect whenever the call ends
        if plan.mps and not self.verdict.refusals:
            shown = [gpu.uuid for gpu in plan.gpus if gpu.shown]
            try:
                self.verdict.exports |= mps.start(
                    self.claims, claim, shown, worker.deadline.part(0.6)
                )
            except (Failure, OSError) as error:
                self._unmet("gpu-mps", str(error), plan.mps.required)
                unwanted |= self._drop_mps_mode(found, claim)
        if self.verdict.refusals:
            unwanted |= self._roll_back(claim)
        self._save(claim)
        if unwanted:
            worker.reconcile(unwanted, worker.deadline.part(0.5))

    def _record_outcome(
        self, claim: Claim, uuid: str, outcomes: dict[str, Outcome | None]
    ) -> dict[str, str]:
        """Keep in the claim only what took effect. Return why each other setting did not."""
        hold, outcome = claim.hold(uuid), outcomes.get(uuid)
        if hold is None or uuid not in outcomes:
            return {}
        if outcome is None:
            failed = dict.fromkeys(hold.settings.given(), "the driver did not answer in time")
        elif outcome.holder != claim.id:
            failed = dict.fromkeys(hold.settings.given(), "another job shares the GPU")
        else:
            failed = outcome.failed
        if outcome is None or outcome.stuck:
            why = "; ".join(sorted(set(outcome.stuck.values()))) if outcome else "no answer"
            message = f"{uuid} may not be at its baseline: {why}"
            self._note("fault", message)
            self.verdict.node_notices += [] if failed else [message]
        hold.journal = outcome.journal if outcome else None
        hold.settings = replace(hold.settings, **dict.fromkeys(failed))
        for gpu in claim.summary.gpus if claim.summary else []:
            for name, setting in gpu.settings.items() if gpu.uuid == uuid else ():
                setting.error = failed.get(name)
                if outcome and name in outcome.applied and name not in failed:
                    value, setting.method = outcome.applied[name]
                    setting.applied = _applied(value)
                    if value != (wanted := getattr(hold.settings, name)):
                        self.verdict.node_notices.append(
                            f"{gpu.name} can't hold a range of clocks: {wanted} becomes {value}"
                        )
        return failed

    def _unmet(self, what: str, why: str, required: bool) -> None:
        if "Insufficient Permissions" in why:
            why = "only root can change a GPU's settings"
        if required:
            self.verdict.refusals.append(f"{what} is refused: {why}")
        else:
            self.verdict.node_notices.append(f"{what} is not applied: {why}")

    def _drop_mps_mode(self, found: Assessment, claim: Claim) -> set[str]:
        """With no daemon, exclusive mode would lock out all but one of the job's processes."""
        uuids = {gpu.uuid for gpu in found.plan.gpus if not gpu.settings.compute_mode}
        for hold in claim.holds:
            if hold.uuid in uuids:
                hold.settings = replace(hold.settings, compute_mode=None)
        for gpu in claim.summary.gpus if claim.summary else []:
            if gpu.uuid in uuids and "compute_mode" in gpu.settings:
                gpu.settings["compute_mode"].applied = None
        return uuids

    def _roll_back(self, claim: Claim) -> set[str]:
        changed = {hold.uuid for hold in claim.holds if hold.settings}
        for hold in claim.holds:
            hold.settings = Settings()
        for gpu in claim.summary.gpus if claim.summary else []:
            for setting in gpu.settings.values():
                setting.applied = None
        return changed

    def _save(self, claim: Claim) -> None:
        self.verdict.refusals = list(dict.fromkeys(self.verdict.refusals))
        self.verdict.node_notices = list(dict.fromkeys(self.verdict.node_notices))
        with self.claims.editing(claim.id) as live:
            if live is None:
                return
            for old, new in zip(live.holds, claim.holds):
                if old.settings != new.settings:
                    self.claims.journals.mark_dirty(new.uuid)
            live.holds, live.started = claim.holds, True
            if live.summary and claim.summary:  # its notes may be another Prolog's by now
                live.summary.gpus = claim.summary.gpus
                live.summary.refusals = self.verdict.refusals
                live.summary.notices += self.verdict.node_notices
                live.summary.notes += self.notes

    def _settle(self, found: Assessment, claim: Claim) -> None:
        out, plan, slots = self.verdict, found.plan, found.allocation.slots
        hidden = {gpu.uuid for gpu in plan.gpus if not gpu.shown}
        out.state = REFUSED if out.refusals else READY
        out.notices = found.common_notices
        out.node_notices += [notice for notice in plan.notices if notice not in out.notices]
        out.numbering = [Numbered(slot.uuid, slot.file) for slot in found.allocation.numbering]
        out.allocated = [slot.uuid for slot in slots if slot.uuid]
        out.hidden = [
            slot.uuid for slot in slots if slot.uuid and slot.gpu and slot.gpu.uuid in hidden
        ]
        out.locks_clocks = any(h.settings.clock or h.settings.mem_clock for h in claim.holds)
        out.record, out.summary = claim.record or None, self.loaded.config.summary
        if simulation := self.worker.site.simulation:
            out.exports["GPUHOOKS_SIMULATOR"] = simulation.folder
        if out.refusals:
            cancel_in_background(self.hook, "; ".join(out.refusals))
        self._publish()
        self.worker.log.info(
            "job_refused" if out.refusals else "job_started",
            gpus=out.allocated,
            refusals=out.refusals,
            notices=out.notices + out.node_notices,
        )

    def _open_record(self) -> None:
        claim = self.claims.load(self.hook.claim_id)
        if claim and claim.summary and self.claims.is_live(claim.id):
            store.Index(self.hook.layout.open_records).add(claim.id, claim.record)
            store.save(claim.record, claim.summary, claim.readers)


def _applied(value: SettingValue) -> Applied:
    if isinstance(value, ClockRange):
        return Applied(min_mhz=value.min_mhz, max_mhz=value.max_mhz)
    return Applied(mode=value) if isinstance(value, str) else Applied(watts=value)
