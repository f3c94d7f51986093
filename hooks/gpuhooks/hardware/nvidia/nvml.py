"""Calls into NVML. Its error codes become our types here, and its impossible answers None."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml as pynvml

from gpuhooks.hardware import errors
from gpuhooks.hardware.device import MAX_MEMORY_MIB, MAX_POWER_W, Traits

T = TypeVar("T")
MIB = 2**20
GRAPHICS_CLOCK, SM_CLOCK, MEMORY_CLOCK = 0, 1, 2
MAX_INSTANCE = 63  # of MIG
_MIG_SLOTS = 8
_ALL_ONES = 2**32 - 1  # a failing driver's favourite, also where the number has 64 bits

# By number, since an older binding lacks some of the names.
_ERRORS: dict[int, type[errors.DriverError]] = {
    0: errors.NotFound,  # the binding raises SUCCESS for a list with no samples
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
    16: errors.NeedsReset,
    18: errors.Disconnected,  # LIB_RM_VERSION_MISMATCH
    21: errors.NotFound,  # NO_DATA
    26: errors.NotInDriver,  # DEPRECATED
}


# The last three are the binding's, on text that is not UTF-8 or a list of an absurd length.
FAILURES = (pynvml.NVMLError, UnicodeDecodeError, IndexError, MemoryError)


def error_for(name: str, cause: Exception) -> errors.DriverError:
    if isinstance(cause, pynvml.NVMLError):
        return _ERRORS.get(cause.value, errors.DriverError)(f"{name}: {cause}")
    return errors.Impossible(f"{name}: the driver's answer is garbled")


def call(name: str, *args: object) -> Any:
    function = getattr(pynvml, name, None)
    if function is None:
        raise errors.NotInDriver(f"{name}: not in this nvidia-ml-py")
    try:
        return function(*args)
    except FAILURES as cause:
        raise error_for(name, cause) from None


def optional(read: Callable[[], T]) -> T | None:
    """None however it fails, unless the whole GPU or the driver is gone."""
    try:
        return read()
    except (errors.Lost, errors.Disconnected):
        raise
    except errors.DriverError:
        return None


class Session:
    """From one nvmlInit to its nvmlShutdown, which voids all that NVML gave out meanwhile."""

    is_open = True


class Handle:
    """NVML's reference to a GPU or a MIG device."""

    def __init__(self, handle: object, session: Session) -> None:
        self.handle, self.session = handle, session
        self._power_range_w: tuple[float, float] | None = None

    def call(self, name: str, *args: object) -> Any:
        return call("nvmlDevice" + name, self.handle, *args)

    def get(self, name: str, *args: object) -> Any:
        return optional(lambda: self.call("Get" + name, *args))

    def need(self, name: str, lowest: int, highest: int, *args: object) -> int:
        """A number that we can't do without, so an impossible one is asked for once more."""
        for _ in range(2):
            if lowest <= (found := int(self.call("Get" + name, *args))) <= highest:
                return found
        raise errors.Impossible(f"nvmlDeviceGet{name}: the driver answers {found}")

    def uuid(self) -> str:
        """It names files. Before release 470, a MIG device's ended with /GI/CI."""
        uuid: str = self.call("GetUUID")
        plain = uuid.replace("/", "") if uuid.startswith("MIG-") else uuid
        if not (plain.isascii() and plain.replace("-", "").isalnum()):
            raise errors.Impossible("nvmlDeviceGetUUID: the driver's answer is garbled")
        return uuid

    def memory_total_mib(self) -> int | None:
        memory = self.get("MemoryInfo")
        return (mib(memory.total) or None) if adds_up(memory) else None

    def has_gpm(self) -> bool:
        support = optional(lambda: call("nvmlGpmQueryDeviceSupport", self.handle))
        return bool(support and support.isSupportedDevice)

    def power_range_w(self) -> tuple[float, float] | None:
        if self._power_range_w is None:
            low, high = self.get("PowerManagementLimitConstraints") or (None, None)
            least, most = 0.0 if low == 0 else watts(low), watts(high)
            if least is None or most is None or least > most:
                return None
            self._power_range_w = least, most
        return self._power_range_w

    def mig(self) -> tuple[bool | None, list[Handle]]:
        """Whether MIG mode is on, or None if this GPU has none; and the MIG devices."""
        try:
            mode = self.call("GetMigMode")[0]
        except errors.Rejected:
            return None, []
        except errors.DriverError:
            mode = None
        if mode == 0:
            return False, []
        if mode == 1:
            return True, self._mig_handles()
        found = optional(self._mig_handles)  # they show the mode too
        return (True, found) if found else (None, [])

    def _mig_handles(self) -> list[Handle]:
        """One that fails can't be left out: Slurm would number the others differently."""
        found = []
        for slot in range(number(self.get("MaxMigDeviceCount"), 1, MAX_INSTANCE) or _MIG_SLOTS):
            with contextlib.suppress(errors.Rejected, errors.NotFound):  # an empty slot
                found.append(Handle(self.call("GetMigDeviceHandleByIndex", slot), self.session))
        return found


def number(value: int | None, lowest: int, highest: int) -> int | None:
    return value if value is not None and lowest <= value <= highest else None


def text(value: str | None) -> str | None:
    return value if value and value.isprintable() and not value.isspace() else None


def watts(milliwatts: int | None, highest_w: float = MAX_POWER_W) -> float | None:
    """A GPU that answers draws something."""
    return milliwatts / 1000 if milliwatts and 100 <= milliwatts <= highest_w * 1000 else None


def mib(size: int | None, total_mib: int | None = None) -> int | None:
    return (
        None
        if size is None or size == _ALL_ONES
        else number(size // MIB, 0, total_mib or MAX_MEMORY_MIB)
    )


def adds_up(memory: Any) -> bool:
    """Whether its parts fit into its total. If `free` alone is wrong, the rest may be right."""
    return bool(memory) and not (total := memory.total) * 1.05 - memory.used < memory.free <= total


def counter(millijoules: int | None) -> int | None:
    """The bound is more than ten years at 20 kW."""
    return None if millijoules == _ALL_ONES else number(millijoules, 0, 2**53)


def device_id(pci: Any) -> int | None:
    """The device, then the vendor. A GPU that is off the bus reads all ones."""
    return pci.pciDeviceId if pci and pci.pciDeviceId & 0xFFFF == 0x10DE else None


def traits_of(name: str | None, packed_id: int | None) -> Traits:
    """No call tells these. The name or the PCI ID will do, as either can be lost."""
    words, chip = set((name or "").replace("-", " ").split()), (packed_id or 0) >> 16
    is_gh200 = "GH200" in words or chip in (0x2342, 0x2348)
    is_hopper = 0x2300 <= chip < 0x2380 or bool(words & {"H100", "H200", "H800", "H20"})
    return Traits(
        energy_covers="module" if is_gh200 else "board",
        # Newer chips have higher IDs, and the first with a mean was GA102.
        power_is_mean=(is_gh200 or is_hopper or chip >= 0x2200) and not words & {"V100", "A100"},
        memory_is_shared=is_gh200 or bool(words & {"GB200", "GB300", "GB10"}),
        mem_clock_is_fixed=is_gh200 or is_hopper,
    )
