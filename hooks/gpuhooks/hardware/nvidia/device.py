"""One NVIDIA GPU, in watts, MHz and MiB."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpuhooks.hardware.device import MAX_MEM_MHZ, MAX_SM_MHZ, Gpu, MigDevice
from gpuhooks.hardware.nvidia import controls, nvml, processes
from gpuhooks.hardware.nvidia.nvml import MAX_INSTANCE, Handle, number, text, watts

if TYPE_CHECKING:
    from gpuhooks.hardware.backend import (
        Control,
        Health,
        ProcessUse,
        SettingValue,
        Telemetry,
        Writer,
    )
    from gpuhooks.hardware.readings import Memory
    from gpuhooks.hardware.vitals import Vitals

_NO_NAME = "unknown NVIDIA GPU"
_LAST_MINOR = 253


class NvidiaDevice(Handle):
    def describe(self, nvml_index: int, simulated: bool) -> Gpu:
        """Only the UUIDs and the MIG devices' numbers are needed. The rest may be unknown."""
        uuid, name, pci = self.uuid(), text(self.get("Name")), self.get("PciInfo")
        device_id = nvml.device_id(pci)
        subsystem_id = number(pci.pciSubSystemId, 0, 2**32 - 2) if device_id else None
        mem_clocks = controls.mem_clocks(self)
        power_range, default_w = (
            self.power_range_w(),
            watts(self.get("PowerManagementDefaultLimit")),
        )
        if power_range and default_w and not power_range[0] <= default_w <= power_range[1]:
            default_w = None
        mig_enabled, slices = self.mig()
        return Gpu(
            nvml_index=nvml_index,
            minor=number(self.get("MinorNumber"), 0, _LAST_MINOR),
            uuid=uuid,
            device_id=f"0x{device_id:08X}" if device_id else None,
            name=name or _NO_NAME,
            subsystem_id=None if subsystem_id is None else f"0x{subsystem_id:08X}",
            pci_bus_id=_bus_id(pci),
            memory_mib=self.memory_total_mib(),
            sm_clocks_mhz=controls.sm_clocks(self, mem_clocks[-1]) if mem_clocks else [],
            mem_clocks_mhz=mem_clocks,
            power_min_w=power_range[0] if power_range else None,
            power_max_w=power_range[1] if power_range else None,
            power_default_w=default_w,
            mig_enabled=mig_enabled,
            mig_devices=[_describe_slice(handle) for handle in slices],
            simulated=simulated,
            driver_version=text(nvml.optional(lambda: nvml.call("nvmlSystemGetDriverVersion"))),
            vbios_version=text(self.get("VbiosVersion")),
            vendor="nvidia",
            gpm=self.has_gpm(),
            **vars(nvml.traits_of(name, device_id)),
        )

    def power_group(self) -> list[str]:
        return []

    def energy_mj(self) -> int | None:
        return nvml.counter(self.get("TotalEnergyConsumption"))

    def power_w(self) -> float | None:
        return watts(self.get("PowerUsage"))

    def power_limit_w(self) -> float:
        return controls.power_limit_w(self)

    def enforced_limit_w(self) -> float | None:
        return watts(self.get("EnforcedPowerLimit"))

    def compute_mode(self) -> str | None:
        names = {number: name for name, number in controls.COMPUTE_MODES.items()}
        return names.get(self.get("ComputeMode"))

    def clocks(self) -> tuple[int | None, int | None]:
        return (
            number(self.get("ClockInfo", nvml.MEMORY_CLOCK), 0, MAX_MEM_MHZ),
            number(self.get("ClockInfo", nvml.SM_CLOCK), 0, MAX_SM_MHZ),
        )

    def telemetry(self) -> Telemetry:
        from gpuhooks.hardware.nvidia.telemetry import NvidiaTelemetry  # no hook needs it

        return NvidiaTelemetry(self)

    def health(self) -> Health:
        from gpuhooks.hardware.nvidia.health import NvidiaHealth

        return NvidiaHealth(self)

    def vitals(self, *, thorough: bool = False) -> Vitals:
        from gpuhooks.hardware.nvidia import vitals

        return vitals.read(self, thorough)

    def processes(self, *, computing: bool = False) -> Memory | None:
        return processes.on(self, ("Compute",) if computing else processes.KINDS)

    def process_use(self) -> ProcessUse:
        return processes.use(self)

    def controls(self) -> Mapping[str, Control]:
        return controls.of(self)

    def apply(self, setting: str, value: SettingValue, writer: Writer) -> tuple[SettingValue, str]:
        return controls.apply(self, setting, value, writer)


def _bus_id(pci: Any) -> str | None:
    try:
        return text(pci.busId) if pci else None
    except UnicodeDecodeError:  # the binding decodes it only now
        return None


def _describe_slice(mig: Handle) -> MigDevice:
    return MigDevice(
        uuid=mig.uuid(),
        profile=(text(mig.get("Name")) or "unknown").rpartition("MIG ")[2],
        gpu_instance_id=mig.need("GpuInstanceId", 0, MAX_INSTANCE),
        compute_instance_id=mig.need("ComputeInstanceId", 0, MAX_INSTANCE),
        memory_mib=mig.memory_total_mib(),
    )
