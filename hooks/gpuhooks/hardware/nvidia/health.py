"""Xid events and uncorrected ECC errors, from the moment that we began to watch."""

from __future__ import annotations

import contextlib
from typing import Any

from gpuhooks.hardware.errors import DriverError, NotSupported, Rejected
from gpuhooks.hardware.nvidia.nvml import Handle, call

_XID_EVENT = 0x8
_UNCORRECTED, _VOLATILE = 1, 0
_NO_INSTANCE = 0xFFFFFFFF
_MAX_EVENTS = 64  # at a time: a sick GPU can raise them without end


class NvidiaHealth:
    def __init__(self, device: Handle) -> None:
        self._device = device
        self._events: Any = None
        self._has_ecc, self._ecc_errors = True, None
        try:
            self._events = call("nvmlEventSetCreate")
            device.call("RegisterEvents", _XID_EVENT, self._events)
        except DriverError:
            self.close()

    def new_xids(self) -> list[tuple[int, int | None]]:
        found: list[tuple[int, int | None]] = []
        while self._is_listening() and len(found) < _MAX_EVENTS:
            try:
                event = call("nvmlEventSetWait_v2", self._events, 0)
            except DriverError as error:  # a timeout is routine
                if isinstance(error, NotSupported):
                    self.close()
                break
            instance = None if event.gpuInstanceId == _NO_INSTANCE else event.gpuInstanceId
            found.append((event.eventData, instance))
        return found

    def new_ecc_errors(self) -> int:
        if not (self._has_ecc and self._device.session.is_open):
            return 0
        try:
            count = self._device.call("GetTotalEccErrors", _UNCORRECTED, _VOLATILE)
        except DriverError as error:
            self._has_ecc = not isinstance(error, Rejected)
            return 0
        before, self._ecc_errors = self._ecc_errors, count
        return 0 if before is None else max(0, count - before)

    def _is_listening(self) -> bool:
        return self._events is not None and self._device.session.is_open

    def close(self) -> None:
        if self._is_listening():
            with contextlib.suppress(DriverError):
                call("nvmlEventSetFree", self._events)
        self._events = None
