"""Which of one GPU's calls are made when. The dear ones lose nothing by being made less often."""

from __future__ import annotations

import math
from collections.abc import Collection

from gpuhooks.hardware.backend import Backend, Health, Telemetry
from gpuhooks.hardware.readings import Reading
from gpuhooks.system.errors import Failure

_COUNTERS = 60  # ticks. After a failed read, as at a reload, they are read at once
_WINDOW_S = 10.0  # of the processes' utilisation: the longest that the driver is known to keep


class Every:
    """Comes due after `count` ticks or as many seconds, whichever is first, and at the start."""

    def __init__(self, count: int) -> None:
        self._count, self._left, self._at = count, 0, 0.0

    def due(self, now: float) -> bool:
        self._left -= 1
        if self._left > 0 and now < self._at:
            return False
        self._left, self._at = self._count, now + self._count
        return True


class Reader:
    def __init__(self, backend: Backend, uuid: str) -> None:
        self._backend, self._uuid = backend, uuid
        self._open: tuple[Telemetry, Health] | None = None
        self._counters, self._lists, self._faults = Every(_COUNTERS), Every(30), Every(5)
        self._pids: Collection[int] = ()
        self._util_at = self._changed_at = -math.inf
        # Set from outside.
        self.shared, self.gpm = False, False
        self.new_slices: list[str] = []

    def read(self, now: float) -> Reading:
        telemetry, health = self._opened()
        telemetry.allow_gpm(self.gpm)
        if self.new_slices:
            wanted, self.new_slices = self.new_slices, []
            telemetry.find_slices(wanted)
        try:
            reading = telemetry.read(now, relist=self._lists.due(now))
        except Failure as error:
            # Why a GPU fell off the bus is in its last event.
            reading = Reading({})
            reading.errors, reading.xids = (str(error),), health.new_xids()
            self.close()
            self._backend.forget(self._uuid)
            return reading
        before, self._pids = self._pids, reading.process_memory_mib or ()
        changed = self._pids is not before and set(self._pids) != set(before)
        self._changed_at = now if changed else self._changed_at
        # Often at first, so that a short process gets a figure too. Long windows are more exact.
        window_over = now - self._util_at >= min(_WINDOW_S - 0.05, (now - self._changed_at) / 2)
        counters = self._counters.due(now)
        if self.shared:
            counters = reading.is_cut = window_over
        if counters:
            telemetry.add_counters(reading)
        if window_over:
            self._util_at = now
            if self._pids or (self.shared and before):
                telemetry.add_process_util(reading)
        # The driver queues them. A process that has gone may have died of one.
        if self._faults.due(now) or reading.errors or changed:
            reading.xids, reading.ecc_errors = health.new_xids(), health.new_ecc_errors()
        return reading

    def news(self, now: float, cut: bool) -> Reading:
        """For when a job comes or goes: faults so far, and with `cut` what shares need."""
        telemetry, health = self._opened()
        reading = Reading({})
        if cut:
            reading.is_cut, self._util_at = True, now
            telemetry.add_counters(reading)
            if self._pids:
                telemetry.add_process_util(reading)
        reading.errors = ()  # the next sample meets them too
        reading.xids, reading.ecc_errors = health.new_xids(), health.new_ecc_errors()
        return reading

    def _opened(self) -> tuple[Telemetry, Health]:
        if self._open is None:
            try:
                device = self._backend.device(self._uuid)
            except Failure:
                self._backend.forget(self._uuid)
                raise
            self._open = device.telemetry(), device.health()
        return self._open

    def close(self) -> None:
        opened, self._open = self._open, None
        self._counters, self._util_at = Every(_COUNTERS), -math.inf
        for part in opened or ():
            part.close()
