"""The one reconcile: it makes a GPU's settings its target, and journals what was there before."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from gpuhooks.hardware.backend import Backend, Control, ControlValue, Device, SettingValue
from gpuhooks.hardware.device import Settings
from gpuhooks.hardware.errors import DriverError, NotInDriver, NotSupported, Rejected
from gpuhooks.node.control import timeline, wake
from gpuhooks.node.control.claims import ClaimedGpu, Claims
from gpuhooks.node.control.journal import Journal
from gpuhooks.node.control.power_limit import PowerLimit
from gpuhooks.node.control.target import Target, target_for
from gpuhooks.node.logs import Log
from gpuhooks.records.summary import BASELINE, CEILING, JOB
from gpuhooks.system import files
from gpuhooks.system.data import dataclass, field, replace
from gpuhooks.system.deadline import Deadline, TimedOut

EVERYTHING = "all"  # in `stuck`: the GPU could not be reached at all
NO_ANSWER = "the driver did not answer in time"
_ORDER = ("mem_clock", "clock", "power", "compute_mode")  # valid SM clocks depend on the first


@dataclass
class Outcome:
    holder: str | None = None
    applied: dict[str, tuple[SettingValue, str]] = field(default_factory=dict)  # value, control
    failed: dict[str, Exception] = field(default_factory=dict)  # the holder's settings, and why
    stuck: dict[str, str] = field(default_factory=dict)  # what could not be put back, and why
    journal: Journal | None = None
    enforced_w: float | None = None  # the power limit in force, if the holder set one
    over_ceiling: str | None = None  # why the GPU could not be held to its ceiling
    overruled_w: float | None = None  # what someone has just put in place of the holder's limit


def why_not_restored(outcome: Outcome | None) -> str | None:
    """None if all is as it should be. No outcome means that the reconcile was abandoned."""
    if outcome is None:
        return NO_ANSWER
    return "; ".join(sorted(set(outcome.stuck.values()))) or None


def with_carriers(gpu: ClaimedGpu, outcomes: Mapping[str, Outcome | None]) -> Outcome | None:
    """A GPU's outcome, with that of each setting that another GPU carries for it."""
    if (own := outcomes[gpu.uuid]) is None or not gpu.carriers:
        return own
    own = replace(own, applied=dict(own.applied), failed=dict(own.failed))
    for setting, uuid in gpu.carriers.items():
        if uuid not in outcomes:
            continue
        if (its := outcomes[uuid]) is None:
            own.failed[setting] = TimedOut(NO_ANSWER)
            continue
        if setting in its.failed:
            own.failed[setting] = its.failed[setting]
        elif setting in its.applied and its.holder == own.holder:
            own.applied[setting] = its.applied[setting]
        if setting == "power":
            own.enforced_w, own.over_ceiling = its.enforced_w, its.over_ceiling
        if own.journal and its.journal:
            own.journal = own.journal.with_setting(setting, its.journal)
    return own


def reconcile(
    claims: Claims,
    backend: Backend,
    uuid: str,
    log: Log,
    patience: Deadline,
    *,
    spare: Journal | None = None,
    baseline: Settings | None = None,
) -> Outcome:
    """`patience` bounds only the wait for the GPU's lock, whose holder then does our work too.

    `spare` and `baseline` are what an ended claim, or the config, knows of the GPU.
    """
    log = log.bind(gpu=uuid)
    with files.locked(claims.journals.lock(uuid), patience):
        while True:
            with claims.lock():
                target = _target(claims, uuid, baseline)
                claims.journals.mark_dirty(uuid)
            outcome = _carry_out(claims, backend, uuid, log, target, spare)
            # A driver call may take any time, so the claims may be different by now.
            with claims.lock():
                if _target(claims, uuid, baseline) != target:
                    continue
                unsaved = _tell_jobs(claims, uuid, outcome)
                if outcome.stuck:
                    claims.journals.mark_dirty(uuid, outcome.stuck)
                else:
                    claims.journals.mark_clean(uuid)
            if unsaved:
                log.warning("timeline_unsaved", error=str(unsaved))
            if outcome.stuck:
                log.error("gpu_not_restored", stuck=outcome.stuck)
            if outcome.over_ceiling:
                log.error("gpu_over_ceiling", watts=target.ceiling_w, error=outcome.over_ceiling)
            return outcome


def _target(claims: Claims, uuid: str, baseline: Settings | None) -> Target:
    on_gpu, mhz = claims.on(uuid), None
    if on_gpu and on_gpu[0][0].governing:
        from gpuhooks.node.control import governed

        mhz = governed.clock_mhz(claims.layout, on_gpu[0][0].id)
    target = target_for(uuid, on_gpu, baseline, claims.orders(), mhz)
    # With shards or `gpuhooks run`, a job can join just one of the GPUs under a control.
    if target.holder and target.job:
        lapsed = dict.fromkeys(claims.carried_for_others(uuid, target.holder))
        target = replace(target, job=replace(target.job, **lapsed))
    return target


def _tell_jobs(claims: Claims, uuid: str, outcome: Outcome) -> OSError | None:
    try:
        if outcome.journal and timeline.tell_jobs(claims, uuid, outcome.journal):
            wake.poke(claims.layout)  # the sampler judges drift by the timeline
        # The timeline now lacks these settings, so the sampler will not miss them.
        holder = claims.load(outcome.holder) if outcome.holder and outcome.failed else None
        if holder and holder.started and outcome.journal:
            for setting, why in outcome.failed.items():
                message = f"{setting} did not hold, and could not be set again on {uuid}: {why}"
                claims.note(holder.id, "drift", message)
        if outcome.holder and outcome.overruled_w:
            message = (
                f"power did not hold on {uuid}: it was set to {outcome.overruled_w:g} W by hand"
            )
            claims.note(outcome.holder, "drift", message)
    except OSError as error:
        return error
    return None


def _carry_out(
    claims: Claims, backend: Backend, uuid: str, log: Log, target: Target, spare: Journal | None
) -> Outcome:
    journals = claims.journals
    try:
        device = backend.device(uuid)
        if (journal := journals.load(uuid)) is None:
            spare = next((gpu.journal for _, gpu in claims.on(uuid) if gpu.journal), spare)
            using = "the claim's copy" if spare else "driver defaults"
            log.warning("journal_torn", using=using, error=journals.problem(uuid))
            journal = spare or _assume_everything_changed(device.controls(), Journal())
        if journals.is_lost(uuid):
            log.warning("journal_torn", using="driver defaults")
            journals.replace_lost(uuid, _assume_everything_changed(device.controls(), journal))
    except DriverError as error:
        backend.forget(uuid)
        failed: dict[str, Exception] = dict.fromkeys(target.job.given(), error)
        return Outcome(target.holder, failed=failed, stuck={EVERYTHING: str(error)})
    journal.simulation = backend.simulation
    return _Pass(claims, uuid, device, journal, log).run(target)


def _assume_everything_changed(controls: Mapping[str, Control], journal: Journal) -> Journal:
    for name, control in controls.items():
        if control.is_anothers:
            continue
        with contextlib.suppress(DriverError):  # this GPU has no such control
            if control.default:
                journal.before[name] = control.default()
            elif control.read and name not in journal.before:
                journal.before[name] = control.read()
    return journal


class _Pass:
    """Applies what is wanted, then undoes every journalled control that nothing wanted uses."""

    def __init__(
        self, claims: Claims, uuid: str, device: Device, journal: Journal, log: Log
    ) -> None:
        self._journals, self._uuid, self._journal = claims.journals, uuid, journal
        self._device, self._controls, self._log = device, device.controls(), log
        self._in_use: dict[str, ControlValue] = {}
        self._power = PowerLimit(claims, uuid, device, journal, log)

    def run(self, target: Target) -> Outcome:
        journal, outcome = self._journal, Outcome(target.holder, journal=self._journal)
        earlier = replace(journal)
        if target.baseline is not None:
            journal.baseline = target.baseline
        journal.holder = target.holder or journal.holder
        journal.in_force, journal.sources = Settings(), {}
        # Two journals of one control would each take the other's value for what was there before.
        anothers = {name for c in self._controls.values() if c.is_anothers for name in c.serves}
        if "power" in anothers:
            target = replace(target, ceiling_w=None, ceiling_by=None)
        for setting in _ORDER:
            if setting not in anothers:
                self._set(setting, target, earlier, outcome)
        if not journal.in_force:
            self._in_use.clear()
        if target.governor is not None:  # To turn it off between probes could void the handles.
            self._keep("persistence")
        if outcome.over_ceiling and self._power.would_rise_above(target.ceiling_w):
            self._keep("power")
            if self._power.is_below(target.ceiling_w):  # an ended job's limit is still there
                outcome.stuck["power"] = outcome.over_ceiling
        for name, control in self._controls.items():
            if name in journal.before and name not in self._in_use:
                try:
                    self._undo(name)
                except DriverError as error:
                    outcome.stuck.update(dict.fromkeys(control.serves, str(error)))
        if not outcome.stuck:
            journal.holder = target.holder
        journal.ceiling_w, journal.ceiling_by = target.ceiling_w, target.ceiling_by
        journal.over_ceiling = outcome.over_ceiling
        with contextlib.suppress(OSError):  # an entry that outlives its change is harmless
            self._journals.save(self._uuid, journal)
        if "power" in outcome.applied:
            with contextlib.suppress(DriverError):  # the limit is set all the same
                outcome.enforced_w = self._device.enforced_limit_w()
        return outcome

    def _set(self, setting: str, target: Target, earlier: Journal, outcome: Outcome) -> None:
        choices = target.choices(setting, self._journal.baseline)
        is_jobs = setting in target.job.given()
        if setting == "power":
            found = self._power.look(target, choices, earlier)
            if self._power.is_newly_overruled and earlier.sources.get(setting) == JOB and found:
                outcome.overruled_w = found.watts
            # Under a ceiling the job's limit only waits, and is its own again afterwards.
            has_it = earlier.sources.get(setting) in (JOB, CEILING) and not self._power.has_changed
            if is_jobs and target.is_frozen and not has_it:
                choices, is_jobs = choices[1:], False
            choices = target.limit_power(choices, found, self._journal)
        elif is_jobs and target.is_frozen:
            if earlier.sources.get(setting) == JOB:
                self._keep(setting)
                self._put_in_force(setting, JOB, earlier.in_force.given()[setting])
            return
        for at, (source, value) in enumerate(choices):
            if self._apply(setting, source, value, is_jobs and at == 0, outcome):
                break

    def _apply(
        self, setting: str, source: str, value: SettingValue, for_job: bool, outcome: Outcome
    ) -> bool:
        """`for_job`: this is the job's own value, or the one that outranks it."""
        try:
            value, control = self._device.apply(setting, value, self)
        except (DriverError, OSError) as error:
            event = "setting_failed" if source == JOB else f"{source}_failed"
            self._log.warning(event, setting=setting, error=str(error))
            if for_job:
                outcome.failed[setting] = error
            if source == CEILING:  # the GPU is not spoiled by that, so it is no reason to drain
                outcome.over_ceiling = str(error)
            # No second try helps what this GPU can't have.
            elif source == BASELINE and not isinstance(error, Rejected):
                outcome.stuck[setting] = str(error)
            return False
        self._put_in_force(setting, source, value)
        if setting == "power":
            outcome.over_ceiling = None
        if for_job:
            outcome.applied[setting] = value, control
        return True

    def _put_in_force(self, setting: str, source: str, value: SettingValue) -> None:
        journal = self._journal
        journal.in_force = replace(journal.in_force, **{setting: value})  # type: ignore[arg-type]
        journal.sources[setting] = source

    def _keep(self, setting: str) -> None:
        """Neither write nor undo the controls that carry it out, and what they depend on."""
        for name, control in self._controls.items():
            if not {setting, "persistence"}.isdisjoint(control.serves):
                self._in_use.setdefault(name, [])

    def in_use(self, control: str) -> ControlValue | None:
        return self._in_use.get(control)

    def before(self, control: str) -> ControlValue | None:
        return self._journal.before.get(control)

    def put(self, control: str, value: ControlValue) -> None:
        before, current = self._journal.before, self._read(control) or []
        if current != value:
            first, is_power = control not in before, control == self._power.control
            if is_power:
                self._journal.left_w = [*current, *value]
            try:
                if first:
                    before[control] = current
                    self._journals.save(self._uuid, self._journal)
                elif is_power:
                    with contextlib.suppress(OSError):  # it is saved again after the change
                        self._journals.save(self._uuid, self._journal)
                self._write(control, value)
            except (Rejected, OSError):
                if first:  # nothing was changed, so there is nothing to undo
                    del before[control]
                raise
        self._in_use[control] = value

    def _read(self, name: str) -> ControlValue | None:
        if name == self._power.control:
            return self._power.read()
        return read() if (read := self._controls[name].read) else None

    def _undo(self, name: str) -> None:
        read, value = self._controls[name].read, self._journal.before[name]
        try:
            if self._read(name) != value:
                self._write(name, value)
        except NotSupported as error:
            # A lock is journalled before the driver says whether this GPU has locks at all.
            if read or isinstance(error, NotInDriver):
                raise
        del self._journal.before[name]

    def _write(self, name: str, value: ControlValue) -> None:
        control = self._controls[name]
        if name == self._power.control:
            self._power.changing_to(value)
        control.write(value)
        self._log.info("gpu_changed", control=name, value=value or "reset")
        if control.read and value != control.unreadable_after:
            try:
                found = control.read()
            except Rejected as error:  # only the read was, so the journal must keep its entry
                raise DriverError(f"{name} could not be read back: {error}") from None
            if found != value:
                raise DriverError(f"the driver accepted {name} {value}, yet it reads {found}")
        if name == self._power.control:
            self._journal.left_w = list(value)
