"""One GPU through NVML, in watts, MHz and MiB, with one error type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from gpuhooks.hardware.device import ClockRange, Gpu, MigDevice
from gpuhooks.system.errors import Failure
from gpuhooks.system.imports import postponed

# It never calls this function, whose module brings in subprocess, shutil and tempfile.
with postponed("ctypes.util", "find_library"):
    import pynvml as pynvml

T = TypeVar("T")
MIB = 2**20

INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 2, 3, 4, 6
FUNCTION_NOT_FOUND, DEPRECATED = 13, 26
_GRAPHICS, _SM, _MEMORY = 0, 1, 2


class DriverError(Failure):
    def __init__(self, message: str, code: int = 999) -> None:
        super().__init__(message)
        self.code = code

    @property
    def unsupported(self) -> bool:
        return self.code in (NOT_SUPPORTED, FUNCTION_NOT_FOUND, DEPRECATED)

    @property
    def rejected(self) -> bool:
        """The driver turned the call down, so it is known to have changed nothing."""
        return self.unsupported or self.code in (INVALID_ARGUMENT, NO_PERMISSION)


def call(name: str, *args: object) -> Any:
    function = getattr(pynvml, name, None)
    if function is None:
        raise DriverError(f"{name}: not in this nvidia-ml-py", FUNCTION_NOT_FOUND)
    try:
        return function(*args)
    except pynvml.NVMLError as error:
        raise DriverError(f"{name}: {error}", error.value) from None


def optional(read: Callable[[], T]) -> T | None:
    """None where this GPU or driver has no such value. A failing GPU still raises."""
    try:
        return read()
    except DriverError as error:
        if error.rejected or error.code == NOT_FOUND:
            return None
        raise


class Device:
    def __init__(self, handle: object) -> None:
        self.handle = handle

    def call(self, name: str, *args: object) -> Any:
        return call("nvmlDevice" + name, self.handle, *args)

    def get(self, name: str, *args: object) -> Any:
        return optional(lambda: self.call("Get" + name, *args))

    def describe(self, nvml_index: int, simulated: bool) -> Gpu:
        pci = self.call("GetPciInfo")
        memory = self.get("MemoryInfo")
        mem_clocks = sorted(self.get("SupportedMemoryClocks") or [])
        low, high = self.get("PowerManagementLimitConstraints") or (None, None)
        mig_mode = self.get("MigMode")
        mig_enabled = bool(mig_mode[0]) if mig_mode else None
        return Gpu(
            nvml_index=nvml_index,
            minor=self.get("MinorNumber"),
            uuid=self.call("GetUUID"),
            device_id=f"0x{pci.pciDeviceId:08X}",
            name=self.call("GetName"),
            subsystem_id=f"0x{pci.pciSubSystemId:08X}",
            pci_bus_id=pci.busId,
            memory_mib=memory.total // MIB if memory else None,
            sm_clocks_mhz=self.sm_clocks(mem_clocks[-1]) if mem_clocks else [],
            mem_clocks_mhz=mem_clocks,
            power_min_w=thousandths(low),
            power_max_w=thousandths(high),
            power_default_w=self.default_power_limit_w(),
            mig_enabled=mig_enabled,
            mig_devices=self._mig_devices() if mig_enabled else [],
            simulated=simulated,
            driver_version=optional(lambda: call("nvmlSystemGetDriverVersion")),
            vbios_version=self.get("VbiosVersion"),
        )

    def _mig_devices(self) -> list[MigDevice]:
        found = []
        for index in range(self.get("MaxMigDeviceCount") or 0):
            if (handle := self.get("MigDeviceHandleByIndex", index)) is None:
                continue  # an empty slot
            mig = Device(handle)
            memory = mig.get("MemoryInfo")
            found.append(
                MigDevice(
                    uuid=mig.call("GetUUID"),
                    profile=mig.call("GetName").rpartition("MIG ")[2],
                    gpu_instance_id=mig.call("GetGpuInstanceId"),
                    compute_instance_id=mig.call("GetComputeInstanceId"),
                    memory_mib=memory.total // MIB if memory else None,
                )
            )
        return found

    def sm_clocks(self, mem_mhz: int) -> list[int]:
        return sorted(set(self.get("SupportedGraphicsClocks", mem_mhz) or []))

    def clocks(self) -> tuple[int | None, int | None]:
        """The memory and SM clocks now."""
        return self.get("ClockInfo", _MEMORY), self.get("ClockInfo", _SM)

    def energy_mj(self) -> int | None:
        counter: int | None = self.get("TotalEnergyConsumption")
        return counter

    def power_w(self) -> float | None:
        return thousandths(self.get("PowerUsage"))

    def default_power_limit_w(self) -> float | None:
        return thousandths(self.get("PowerManagementDefaultLimit"))

    def power_limit_w(self) -> float:
        return float(self.call("GetPowerManagementLimit") / 1000)

    def set_power_limit(self, watts: float) -> None:
        self.call("SetPowerManagementLimit", round(watts * 1000))

    def lock_clocks(self, *, memory: bool, clocks: ClockRange | None) -> None:
        """Lock, or with None unlock. NVML has no call that reads a lock back."""
        what = "MemoryLockedClocks" if memory else "GpuLockedClocks"
        if clocks:
            self.call("Set" + what, clocks.min_mhz, clocks.max_mhz)
        else:
            self.call("Reset" + what)

    def application_clocks(self, *, default: bool = False) -> tuple[int, int]:
        """Memory first, as the setter takes them."""
        name = "GetDefaultApplicationsClock" if default else "GetApplicationsClock"
        return self.call(name, _MEMORY), self.call(name, _GRAPHICS)

    def set_application_clocks(self, mem_mhz: int, sm_mhz: int) -> None:
        # Setting the default pair would leave auto boost off, where a reset turns it back on.
        if (mem_mhz, sm_mhz) == optional(lambda: self.application_clocks(default=True)):
            self.call("ResetApplicationsClocks")
        else:
            self.call("SetApplicationsClocks", mem_mhz, sm_mhz)


def thousandths(value: int | None) -> float | None:
    return None if value is None else value / 1000
