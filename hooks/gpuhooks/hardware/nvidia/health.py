"""Xid events and uncorrected ECC errors, from the moment that we began to watch."""

from __future__ import annotations

import contextlib
from typing import Any

from gpuhooks.hardware.nvidia.nvml import Device, DriverError, call

_XID_EVENT = 0x8
_UNCORRECTED, _VOLATILE = 1, 0
_NO_INSTANCE = 0xFFFFFFFF
_MAX_EVENTS = 64  # at a time: a sick GPU can raise them without end


class Health:
    """Never raises: a GPU that fails is reported by the calls that read its values."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._events: Any = None
        self._has_ecc, self._ecc_errors = True, None
        try:
            self._events = call("nvmlEventSetCreate")
            device.call("RegisterEvents", _XID_EVENT, self._events)
        except DriverError:
            self.close()

    def new_xids(self) -> list[tuple[int, int | None]]:
        """Each with the GPU instance that it struck, under MIG."""
        found: list[tuple[int, int | None]] = []
        while self._events is not None and len(found) < _MAX_EVENTS:
            try:
                event = call("nvmlEventSetWait_v2", self._events, 0)
            except DriverError as error:  # a timeout is routine
                if error.unsupported:
                    self.close()
                break
            instance = None if event.gpuInstanceId == _NO_INSTANCE else event.gpuInstanceId
            found.append((event.eventData, instance))
        return found

    def new_ecc_errors(self) -> int:
        if not self._has_ecc:
            return 0
        try:
            count = self._device.call("GetTotalEccErrors", _UNCORRECTED, _VOLATILE)
        except DriverError as error:
            self._has_ecc = not error.rejected
            return 0
        before, self._ecc_errors = self._ecc_errors, count
        return 0 if before is None else max(0, count - before)

    def close(self) -> None:
        events, self._events = self._events, None
        if events is not None:
            with contextlib.suppress(DriverError):
                call("nvmlEventSetFree", events)
