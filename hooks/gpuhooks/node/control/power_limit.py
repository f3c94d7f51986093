"""Whose a GPU's power limit is: ours, the driver's after a reload, or someone else's.

It is the one setting that admins change by hand in an emergency, and that can be read back.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from gpuhooks.hardware.errors import DriverError, NotSupported
from gpuhooks.node.control.target import Found

if TYPE_CHECKING:
    from gpuhooks.hardware.backend import ControlValue, Device
    from gpuhooks.node.control.claims import Claims
    from gpuhooks.node.control.journal import Journal
    from gpuhooks.node.control.target import Choices, Target
    from gpuhooks.node.logs import Log


class PowerLimit:
    """For one pass of the reconcile, which acts on the very reading that was judged here."""

    def __init__(
        self, claims: Claims, uuid: str, device: Device, journal: Journal, log: Log
    ) -> None:
        self._claims, self._uuid, self._device = claims, uuid, device
        self._journal, self._log = journal, log
        controls = device.controls().items()
        self.control, self._control = next(pair for pair in controls if "power" in pair[1].serves)
        self._reading: ControlValue | DriverError | None = None
        self._first_w: float | None = None
        self.has_changed = self.is_newly_overruled = False

    def read(self) -> ControlValue:
        """A reading that failed stays so: without one, a write might raise someone's cut."""
        if self._reading is None:
            try:
                if self._control.read is None:
                    raise NotSupported("the power limit can't be read")
                self._reading = self._control.read()
            except DriverError as error:
                self._reading = error
        if isinstance(self._reading, DriverError):
            raise self._reading
        return self._reading

    def changing_to(self, value: ControlValue) -> None:
        self._journal.left_w = [*self.read(), *value]
        self._reading = None

    def look(self, target: Target, wanted: Choices, earlier: Journal) -> Found | None:
        """Bring the journal up to date. None if the limit is of no concern, or can't be read."""
        journal = self._journal
        if not (wanted or target.ceiling_w or journal.changed_by_hand or self._is_ours()):
            journal.left_w = []
            self._claims.journals.take_reloaded(self._uuid)
            return None
        try:
            (watts,) = self.read()
        except DriverError:
            return None
        self._first_w, was_reloaded = watts, self._claims.journals.take_reloaded(self._uuid)
        # A journal of 0.3 or before has only the settings in force.
        left_w = journal.left_w or [w for w in [earlier.in_force.power] if w]
        self.has_changed = bool(left_w) and all(abs(watts - w) > 0.5 for w in left_w)
        if self.has_changed or (was_reloaded and journal.overruled and self._is_default(watts)):
            self._give_way(watts, target, was_reloaded)
        journal.left_w = [watts]
        (found_w,) = journal.before.get(self.control, [watts])
        # The driver is asked for the default only if the answer matters, as it seldom does.
        rises = any(isinstance(value, (float, int)) and value > found_w for _, value in wanted)
        matters = rises or target.ceiling_w or journal.changed_by_hand
        return Found(found_w, by_hand=bool(matters) and not self._is_default(found_w))

    def _is_ours(self) -> bool:
        return self.control in self._journal.before

    def _give_way(self, watts: float, target: Target, was_reloaded: bool) -> None:
        """What we had found there is out of date, and is never put back."""
        journal = self._journal
        journal.before.pop(self.control, None)
        journal.changed_by_hand = not self._is_default(watts)
        journal.overruled_baseline_w = journal.baseline.power if journal.changed_by_hand else None
        by_hand = journal.changed_by_hand or not (was_reloaded or self._may_be_reloaded(target))
        journal.overruled = list(target.running) if by_hand or target.off else []
        if by_hand:
            self.is_newly_overruled = True
            self._log.info("limit_set_by_hand", watts=watts)

    def _is_default(self, watts: float) -> bool:
        with contextlib.suppress(DriverError):  # then it is safer to take it for someone's cut
            if self._control.default:
                return abs(self._control.default()[0] - watts) <= 0.5
        return False

    def _may_be_reloaded(self, target: Target) -> bool:
        """A reload restarts the energy counter. With no job there is no reading to go by."""
        drafts = filter(None, map(self._claims.drafts.load, target.running))
        starts = [gpu.energy_start_mj for d in drafts for gpu in d.gpus if gpu.uuid == self._uuid]
        start_mj = max((mj for mj in starts if mj is not None), default=None)
        with contextlib.suppress(DriverError):
            if start_mj is not None and (now_mj := self._device.energy_mj()) is not None:
                return now_mj < start_mj
        return True

    def would_rise_above(self, ceiling_w: float | None) -> bool:
        """Whether putting back what was there would pass the ceiling."""
        return self._is_ours() and self._journal.before[self.control][0] > (ceiling_w or 0)

    def is_below(self, ceiling_w: float | None) -> bool:
        return self._first_w is not None and self._first_w < (ceiling_w or 0)
