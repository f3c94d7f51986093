"""Which of one GPU's calls are made when. The dear ones lose nothing by being made less often."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from typing import Protocol

from gpuhooks.hardware import vitals
from gpuhooks.hardware.backend import Backend, Health, Telemetry, vitals_of
from gpuhooks.hardware.errors import Lost
from gpuhooks.hardware.readings import Reading
from gpuhooks.system.data import dataclass
from gpuhooks.system.deadline import TimedOut
from gpuhooks.system.errors import Failure

_COUNTERS = 60  # ticks. After a failed read, as at a reload, they are read at once
_VITALS_S = 60.0  # between looks at a GPU that gives no sign of trouble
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


@dataclass(frozen=True)
class Needs:
    """What the jobs on a GPU need of its readings."""

    gpm: bool = False
    progress: bool = False  # its job has a governor
    cuts: bool = False  # they share it
    counter: bool = False  # one of them has no reading of it yet
    slices: tuple[str, ...] = ()


class NoReading(Reading):
    """The driver failed, or with no `error` is late. Only a lost GPU is a fault at once."""

    def __init__(self, error: Failure | None = None) -> None:
        super().__init__({})
        self.error = None if error is None or isinstance(error, TimedOut) else str(error)
        self.lost = isinstance(error, Lost)
        self.errors = (str(error),) if self.lost else ()


class Source(Protocol):
    """A GPU's `Reader`, in this process or another. Each method may raise Failure, or hang."""

    def prepare(self, now: float, needs: Needs) -> None:
        """Open the GPU, so that the next reading is quick and whole."""

    def read(self, now: float, needs: Needs) -> Reading: ...

    def news(self, now: float, cut: bool) -> Reading:
        """Its faults so far, if it is open, and with `cut` what shares need."""

    def close(self) -> None: ...


class Reader:
    def __init__(self, backend: Backend, uuid: str, index: int | None) -> None:
        backend.expect(uuid, index)
        self._backend, self._uuid = backend, uuid
        self._open: tuple[Telemetry, Health] | None = None
        self._counters, self._lists, self._faults = Every(_COUNTERS), Every(30), Every(5)
        self._pids: Collection[int] = ()
        self._slices: tuple[str, ...] = ()
        self._limit_w: float | None = None
        self._util_at = self._changed_at = -math.inf
        self._vitals: vitals.Vitals | None = None
        self._vitals_at: float | None = None
        self._lost_checks = Every(5)

    def prepare(self, now: float, needs: Needs) -> None:
        telemetry, _ = self._opened()
        telemetry.allow_gpm(needs.gpm, progress=needs.progress)
        self._pids = telemetry.read(now).process_memory_mib or ()

    def read(self, now: float, needs: Needs) -> Reading:
        try:
            reading = self._read(now, needs)
        except Lost as error:
            reading = NoReading(error)
        self._add_vitals(reading, now)
        if isinstance(reading, NoReading):
            self._backend.forget(self._uuid)
        return reading

    def _add_vitals(self, reading: Reading, now: float) -> None:
        """On a sign of trouble, and else rarely. The Prolog has had the first look."""
        self._vitals_at = now if self._vitals_at is None else self._vitals_at
        is_event = bool(reading.xids or reading.ecc_errors)
        if newly_lost := reading.lost and not (self._vitals and self._vitals.lost):
            newly_lost = self._lost_checks.due(now)  # it may be one call that keeps saying so
        is_due = bool(reading.values) and now - self._vitals_at >= _VITALS_S
        if is_event or is_due or newly_lost:
            read = functools.partial(vitals_of, self._backend, self._uuid, is_event)
            self._vitals_at, found = now, read()
            if is_event or found != self._vitals:
                reading.vitals = self._vitals = vitals.confirmed(found, read)

    def _read(self, now: float, needs: Needs) -> Reading:
        telemetry, health = self._opened()
        telemetry.allow_gpm(needs.gpm, progress=needs.progress)
        if needs.slices != self._slices:
            self._slices = needs.slices
            telemetry.find_slices(needs.slices)
        try:
            reading = telemetry.read(now, relist=self._lists.due(now))
        except Failure as error:
            reading = NoReading(error)
            reading.xids = health.new_xids()  # Why a GPU fell off the bus is in its last event.
            self.close()
            return reading
        before, self._pids = self._pids, reading.process_memory_mib or ()
        changed = self._pids is not before and set(self._pids) != set(before)
        self._changed_at = now if changed else self._changed_at
        # Often at first, so that a short process gets a figure too. Long windows are more exact.
        window_over = now - self._util_at >= min(_WINDOW_S - 0.05, (now - self._changed_at) / 2)
        counters = self._counters.due(now)
        if needs.cuts:
            counters = reading.is_cut = window_over
        elif window_over and not reading.traits.power_is_mean:
            # Samples of an instant can miss much of a young job's energy so far.
            counters |= now - self._changed_at < _COUNTERS
        if faults := self._faults.due(now):
            telemetry.add_enforced_limit(reading)
            # With them comes the limit that is set, which tells whether the job's has drifted.
            counters |= reading.enforced_limit_w != self._limit_w
            self._limit_w = reading.enforced_limit_w
        if counters or needs.counter:
            telemetry.add_counters(reading)
        if window_over:
            self._util_at = now
            if self._pids or (needs.cuts and before):
                telemetry.add_process_util(reading)
        # The driver queues them. A process that has gone may have died of one.
        if faults or reading.lost or changed:
            reading.xids, reading.ecc_errors = health.new_xids(), health.new_ecc_errors()
        return reading

    def news(self, now: float, cut: bool) -> Reading:
        reading = Reading({})
        if not (cut or self._open):
            return reading
        telemetry, health = self._opened()
        if cut:
            reading.is_cut, self._util_at = True, now
            telemetry.add_counters(reading)
            if self._pids:
                telemetry.add_process_util(reading)
        reading.errors = ()  # the next sample meets them too
        reading.xids, reading.ecc_errors = health.new_xids(), health.new_ecc_errors()
        self._add_vitals(reading, now)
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
