"""Reads each GPU in a thread of its own, so that one that hangs holds up no other."""

from __future__ import annotations

import functools
from collections.abc import Collection

from gpuhooks.deadline import Call, Deadline
from gpuhooks.errors import Failure
from gpuhooks.gpu.driver import Driver
from gpuhooks.gpu.telemetry import Reading, Telemetry

_COUNTERS_EVERY_S = 10.0
_PROCESS_UTIL_EVERY_S = 5.0
_STUCK_S = 5.0


class _Reader:
    def __init__(self, driver: Driver, uuid: str, gpm: bool) -> None:
        self._driver, self._uuid, self._gpm = driver, uuid, gpm
        self._telemetry: Telemetry | None = None
        self._counters_at = self._util_at = -float("inf")
        self._pids: set[int] = set()
        self._pids_since = 0.0
        self._util_pct: dict[int, float] = {}
        self.call: Call[Reading] | None = None
        self.started_at = 0.0

    def read(self, now: float) -> Reading:
        counters = now - self._counters_at >= _COUNTERS_EVERY_S
        # Often at first, so that a short process gets a figure too. Long windows are more exact.
        util_every_s = min(_PROCESS_UTIL_EVERY_S, (now - self._pids_since) / 2)
        process_util = bool(self._pids) and now - self._util_at >= util_every_s
        try:
            self._telemetry = self._telemetry or Telemetry(
                self._driver.device(self._uuid), gpm=self._gpm
            )
            reading = self._telemetry.read(counters=counters, process_util=process_util)
        except Failure:
            self.close()
            self._driver.forget(self._uuid)
            raise
        self._counters_at = now if counters else self._counters_at
        self._util_at = now if process_util else self._util_at
        pids = set(reading.process_memory_mib or ())
        self._pids_since = now if pids - self._pids else self._pids_since
        self._pids = pids
        if reading.process_util_pct is not None or not pids:
            self._util_pct = reading.process_util_pct or {}
        reading.latest_process_util_pct = self._util_pct
        return reading

    def close(self) -> None:
        telemetry, self._telemetry, self._counters_at = self._telemetry, None, -float("inf")
        if telemetry:
            telemetry.close()


class Gpus:
    def __init__(self, driver: Driver, gpm: bool) -> None:
        self._driver, self._gpm = driver, gpm
        self._readers: dict[str, _Reader] = {}

    def read(
        self, uuids: Collection[str], now: float, patience: Deadline
    ) -> dict[str, Reading | str]:
        """A reading or an error for each GPU, but for those that are merely slow so far."""
        started = []
        for uuid in uuids:
            reader = self._readers.setdefault(uuid, _Reader(self._driver, uuid, self._gpm))
            if reader.call is None:
                reader.call, reader.started_at = Call(functools.partial(reader.read, now)), now
                started.append(reader.call)
        for call in started:
            call.done(patience)
        results: dict[str, Reading | str] = {}
        for uuid in uuids:
            reader = self._readers[uuid]
            if reader.call and reader.call.done():
                call, reader.call = reader.call, None
                try:
                    reading = call.result(patience)
                    if now - reader.started_at < _STUCK_S:  # else it is too old to be this tick's
                        results[uuid] = reading
                except Failure as error:
                    results[uuid] = str(error)
            elif now - reader.started_at >= _STUCK_S:
                results[uuid] = "the driver is not answering"
        return results

    def keep_only(self, uuids: Collection[str]) -> None:
        for uuid, reader in list(self._readers.items()):
            if uuid not in uuids and (reader.call is None or reader.call.done()):
                Call(self._readers.pop(uuid).close)
