"""Calls into NVML, whose error codes become our types here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import pynvml as pynvml

from gpuhooks.hardware import errors
from gpuhooks.hardware.device import MAX_MEMORY_MIB

T = TypeVar("T")
MIB = 2**20
GRAPHICS_CLOCK, SM_CLOCK, MEMORY_CLOCK = 0, 1, 2

# By number, since an older binding lacks some of the names.
_ERRORS: dict[int, type[errors.DriverError]] = {
    1: errors.Disconnected,  # UNINITIALIZED
    2: errors.Rejected,  # INVALID_ARGUMENT
    3: errors.NotSupported,
    4: errors.NotPermitted,
    6: errors.NotFound,
    9: errors.Disconnected,  # DRIVER_NOT_LOADED
    10: errors.DriverTimedOut,
    12: errors.NotInstalled,  # LIBRARY_NOT_FOUND
    13: errors.NotInDriver,  # FUNCTION_NOT_FOUND
    15: errors.Lost,
    16: errors.Lost,  # RESET_REQUIRED
    18: errors.Disconnected,  # LIB_RM_VERSION_MISMATCH
    26: errors.NotInDriver,  # DEPRECATED
}


def error_for(name: str, cause: pynvml.NVMLError) -> errors.DriverError:
    return _ERRORS.get(cause.value, errors.DriverError)(f"{name}: {cause}")


def call(name: str, *args: object) -> Any:
    function = getattr(pynvml, name, None)
    if function is None:
        raise errors.NotInDriver(f"{name}: not in this nvidia-ml-py")
    try:
        return function(*args)
    except pynvml.NVMLError as cause:
        raise error_for(name, cause) from None


def optional(read: Callable[[], T]) -> T | None:
    """None where this GPU or driver has no such value. A failing GPU still raises."""
    try:
        return read()
    except (errors.Rejected, errors.NotFound):
        return None


class Session:
    """From one nvmlInit to its nvmlShutdown, which voids all that NVML gave out meanwhile."""

    is_open = True


class Handle:
    """NVML's reference to a GPU or a MIG device."""

    def __init__(self, handle: object, session: Session) -> None:
        self.handle, self.session = handle, session

    def call(self, name: str, *args: object) -> Any:
        return call("nvmlDevice" + name, self.handle, *args)

    def get(self, name: str, *args: object) -> Any:
        return optional(lambda: self.call("Get" + name, *args))

    def mig_handles(self) -> list[Handle] | None:
        """None unless the GPU is in MIG mode."""
        if not (self.get("MigMode") or [0])[0]:
            return None
        slots = range(self.get("MaxMigDeviceCount") or 0)
        found = (self.get("MigDeviceHandleByIndex", slot) for slot in slots)
        return [Handle(handle, self.session) for handle in found if handle]


def thousandths(value: int | None) -> float | None:
    return None if value is None else value / 1000


def mib(size: int | None) -> int | None:
    """None also for a size that no GPU has."""
    return None if size is None or size // MIB > MAX_MEMORY_MIB else size // MIB


def counter(millijoules: int | None) -> int | None:
    """None also for NVML's "not available", which is the highest 64-bit number."""
    return None if millijoules is None or millijoules >= 2**63 else millijoules
