"""The one reconcile: make a GPU's settings what its live claims say."""

from __future__ import annotations

import contextlib
from typing import Union

from gpuhooks.hardware.device import ClockRange, Settings
from gpuhooks.hardware.nvidia.driver import Driver
from gpuhooks.hardware.nvidia.nvml import NOT_SUPPORTED, Device, DriverError
from gpuhooks.node.control import controls
from gpuhooks.node.control.claims import Claim, ClaimedGpu, Claims
from gpuhooks.node.control.controls import CONTROLS, Value
from gpuhooks.node.control.journal import Journal
from gpuhooks.node.log import Log
from gpuhooks.system import files
from gpuhooks.system.data import dataclass, field, replace
from gpuhooks.system.deadline import Deadline

SettingValue = Union[ClockRange, float, str]
EVERYTHING = "all"  # in `stuck`: the GPU could not be reached at all
NO_ANSWER = "the driver did not answer in time"
_ORDER = ("mem_clock", "clock", "power", "compute_mode")  # valid SM clocks depend on the first


@dataclass(frozen=True)
class Target:
    holder: str | None
    settings: Settings
    baseline: Settings | None  # None: the one in the journal


@dataclass
class Outcome:
    holder: str | None = None
    applied: dict[str, tuple[SettingValue, str]] = field(default_factory=dict)  # value, control
    failed: dict[str, str] = field(default_factory=dict)  # the holder's settings, and why
    stuck: dict[str, str] = field(default_factory=dict)  # what could not be put back, and why
    journal: Journal | None = None


def why_not_restored(outcome: Outcome | None) -> str | None:
    """None if all is as it should be. No outcome means that the reconcile was abandoned."""
    if outcome is None:
        return NO_ANSWER
    return "; ".join(sorted(set(outcome.stuck.values()))) or None


def reconcile(
    claims: Claims,
    driver: Driver,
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
            outcome = _carry_out(claims, driver, uuid, log, target, spare)
            # A driver call may take any time, so the claims may be different by now.
            with claims.lock():
                if _target(claims, uuid, baseline) != target:
                    continue
                if outcome.stuck:
                    claims.journals.mark_dirty(uuid, outcome.stuck)
                else:
                    claims.journals.mark_clean(uuid)
            if outcome.stuck:
                log.error("gpu_not_restored", stuck=outcome.stuck)
            return outcome


def in_force(held: list[tuple[Claim, ClaimedGpu]]) -> bool:
    """Whether a GPU with these claims has their settings, and not its baseline."""
    # Jobs with gres/mps have one setting, their daemon's compute mode, which holds if all want it.
    together = len(held) == 1 or {claim.job.gres_mps for claim, _ in held} == {True}
    return together and all(hold.settings for _, hold in held)


def _target(claims: Claims, uuid: str, baseline: Settings | None) -> Target:
    held = claims.on(uuid)
    baseline = next((hold.baseline for _, hold in held if hold.baseline is not None), baseline)
    if in_force(held):
        return Target(held[0][0].id, held[0][1].settings, baseline)
    return Target(None, Settings(), baseline)


def _carry_out(
    claims: Claims, driver: Driver, uuid: str, log: Log, target: Target, spare: Journal | None
) -> Outcome:
    try:
        device = driver.device(uuid)
        journal = claims.journals.load(uuid)
        if journal is None:
            spare = next((hold.journal for _, hold in claims.on(uuid) if hold.journal), spare)
            log.warning("journal_torn", using="the claim's copy" if spare else "driver defaults")
            journal = spare or _assume_everything_changed(device, Journal())
        if claims.journals.is_lost(uuid):
            log.warning("journal_torn", using="driver defaults")
            claims.journals.replace_lost(uuid, _assume_everything_changed(device, journal))
    except DriverError as error:
        driver.forget(uuid)
        failed = dict.fromkeys(target.settings.given(), str(error))
        return Outcome(target.holder, failed=failed, stuck={EVERYTHING: str(error)})
    journal.simulation = driver.simulation
    return _Pass(claims, uuid, device, journal, log).run(target)


def _assume_everything_changed(device: Device, journal: Journal) -> Journal:
    for name, control in CONTROLS.items():
        if name != controls.PERSISTENCE or name not in journal.before:  # it has no default
            with contextlib.suppress(DriverError):
                journal.before[name] = control.default(device)
    return journal


class _Pass:
    """Apply what is wanted, then undo every journalled control that nothing wanted uses."""

    def __init__(
        self, claims: Claims, uuid: str, device: Device, journal: Journal, log: Log
    ) -> None:
        self._journals, self._uuid, self._journal = claims.journals, uuid, journal
        self._device, self._log = device, log
        self._in_use: dict[str, Value] = {}

    def run(self, target: Target) -> Outcome:
        journal, outcome = self._journal, Outcome(target.holder)
        if target.baseline is not None:
            journal.baseline = target.baseline
        journal.holder = target.holder or journal.holder
        journal.in_force = Settings()
        for name in _ORDER:
            if (value := getattr(target.settings, name)) is not None:
                try:
                    outcome.applied[name] = self._apply(name, value)
                    continue
                except (DriverError, OSError) as error:
                    outcome.failed[name] = str(error)
                    self._log.warning("setting_failed", setting=name, error=str(error))
            if (value := getattr(journal.baseline, name)) is not None:
                try:
                    self._apply(name, value)
                except (DriverError, OSError) as error:
                    self._log.warning("baseline_failed", setting=name, error=str(error))
                    # Trying again can't help a baseline that this GPU or account can't have.
                    if not (isinstance(error, DriverError) and error.rejected):
                        outcome.stuck[name] = str(error)
        if not journal.in_force:
            self._in_use.clear()
        for name, control in CONTROLS.items():
            if name in journal.before and name not in self._in_use:
                try:
                    self._undo(name)
                except DriverError as error:
                    outcome.stuck.update(dict.fromkeys(control.serves, str(error)))
        if not outcome.stuck:
            journal.holder = target.holder
        with contextlib.suppress(OSError):  # an entry that outlives its change is harmless
            self._journals.save(self._uuid, journal)
        outcome.journal = journal
        return outcome

    def _apply(self, name: str, value: SettingValue) -> tuple[SettingValue, str]:
        if controls.PERSISTENCE not in self._in_use:
            try:
                self._put(controls.PERSISTENCE, [1])
            except DriverError as error:
                if not error.unsupported:
                    raise
        if isinstance(value, ClockRange):
            value, control = self._apply_clock(name, value)
        elif isinstance(value, str):
            self._put(control := controls.COMPUTE_MODE, [controls.COMPUTE_MODES[value]])
        else:
            self._put(control := controls.POWER_LIMIT, [round(value, 3)])
        self._journal.in_force = replace(self._journal.in_force, **{name: value})  # type: ignore[arg-type]
        return value, control

    def _apply_clock(self, name: str, clocks: ClockRange) -> tuple[ClockRange, str]:
        lock = controls.GPU_LOCK if name == "clock" else controls.MEMORY_LOCK
        try:
            self._put(lock, [clocks.min_mhz, clocks.max_mhz])
            return clocks, lock
        except DriverError as error:
            if not error.unsupported:
                raise
        # Application clocks come as a pair, and take no range.
        control = controls.APPLICATION_CLOCKS
        pair = self._in_use.get(control) or self._journal.before.get(control)
        mem_mhz, sm_mhz = map(int, pair or self._device.application_clocks())
        if name == "clock":
            sm_mhz = clocks.max_mhz
        else:
            mem_mhz = clocks.max_mhz
            supported = self._device.sm_clocks(mem_mhz) or [sm_mhz]
            sm_mhz = min(supported, key=lambda mhz: abs(mhz - sm_mhz))
        self._put(control, [mem_mhz, sm_mhz])
        return ClockRange(clocks.max_mhz, clocks.max_mhz), control

    def _put(self, name: str, value: Value) -> None:
        read, before = CONTROLS[name].read, self._journal.before
        current = read(self._device) if read else []
        if current != value:
            first = name not in before
            try:
                if first:
                    before[name] = current
                    self._journals.save(self._uuid, self._journal)
                self._write(name, value)
            except (DriverError, OSError) as error:
                if first and (isinstance(error, OSError) or error.rejected):
                    del before[name]
                raise
        self._in_use[name] = value

    def _undo(self, name: str) -> None:
        read, value = CONTROLS[name].read, self._journal.before[name]
        try:
            if read is None or read(self._device) != value:
                self._write(name, value)
        except DriverError as error:
            # A lock is journalled before the driver says whether this GPU has locks at all.
            if read or error.code != NOT_SUPPORTED:
                raise
        del self._journal.before[name]

    def _write(self, name: str, value: Value) -> None:
        control = CONTROLS[name]
        control.write(self._device, value)
        self._log.info("gpu_changed", control=name, value=value or "reset")
        # Turning persistence off can invalidate the handle.
        if control.read and (name, value) != (controls.PERSISTENCE, [0]):
            found = control.read(self._device)
            if found != value:
                raise DriverError(f"the driver accepted {name} {value}, yet it reads {found}")
