"""Xid events and uncorrected ECC errors, from the moment that we began to watch."""

from __future__ import annotations

import contextlib
from typing import Any

from gpuhooks.hardware.errors import DriverError, NotSupported, Rejected
from gpuhooks.hardware.nvidia.nvml import MAX_INSTANCE, Handle, call, number

_XID_EVENT = 0x8
_UNCORRECTED, _VOLATILE = 1, 0
_LAST_XID = 999  # NVML's own, for one that it does not know
_MAX_ECC_ERRORS = 2**30
_MAX_EVENTS = 64  # at a time: a sick GPU can raise them without end


class NvidiaHealth:
    def __init__(self, device: Handle) -> None:
        self._device = device
        self._events: Any = None
        self._has_ecc = True
        self._ecc_errors: int | None = None
        try:
            self._events = call("nvmlEventSetCreate")
            device.call("RegisterEvents", _XID_EVENT, self._events)
        except DriverError:
            self.close()

    def new_xids(self) -> list[tuple[int, int | None]]:
        found: list[tuple[int, int | None]] = []
        for _ in range(_MAX_EVENTS if self._is_listening() else 0):
            try:
                event = call("nvmlEventSetWait_v2", self._events, 0)
            except DriverError as error:  # a timeout is routine
                if isinstance(error, NotSupported):
                    self.close()
                break
            if number(event.eventData, 1, _LAST_XID):
                found.append((event.eventData, number(event.gpuInstanceId, 0, MAX_INSTANCE)))
        return found

    def new_ecc_errors(self) -> int:
        if not (self._has_ecc and self._device.session.is_open):
            return 0
        try:
            count = self._count()
            # A change is a fault for the admins, so it has to be there twice.
            known = self._ecc_errors or 0
            if count != known:
                count = sorted((known, count, self._count()))[1]
        except DriverError as error:
            self._has_ecc = not isinstance(error, Rejected)
            return 0
        before, self._ecc_errors = self._ecc_errors, count
        return 0 if before is None else max(0, count - before)

    def _count(self) -> int:
        return self._device.need("TotalEccErrors", 0, _MAX_ECC_ERRORS, _UNCORRECTED, _VOLATILE)

    def _is_listening(self) -> bool:
        return self._events is not None and self._device.session.is_open

    def close(self) -> None:
        if self._is_listening():
            with contextlib.suppress(DriverError):
                call("nvmlEventSetFree", self._events)
        self._events = None
