"""One NVIDIA GPU, in watts, MHz and MiB."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuhooks.hardware.device import Gpu, MigDevice
from gpuhooks.hardware.nvidia import controls, nvml, processes
from gpuhooks.hardware.nvidia.nvml import Handle, thousandths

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


class NvidiaDevice(Handle):
    def describe(self, nvml_index: int, simulated: bool) -> Gpu:
        pci = self.call("GetPciInfo")
        mem_clocks = sorted(self.get("SupportedMemoryClocks") or [])
        low, high = self.get("PowerManagementLimitConstraints") or (None, None)
        mig_mode = self.get("MigMode")
        mig_enabled = bool(mig_mode[0]) if mig_mode else None
        slices = self.mig_handles() if mig_enabled else None
        return Gpu(
            nvml_index=nvml_index,
            minor=self.get("MinorNumber"),
            uuid=self.call("GetUUID"),
            device_id=f"0x{pci.pciDeviceId:08X}",
            name=self.call("GetName"),
            subsystem_id=f"0x{pci.pciSubSystemId:08X}",
            pci_bus_id=pci.busId,
            memory_mib=_total_mib(self),
            sm_clocks_mhz=controls.sm_clocks(self, mem_clocks[-1]) if mem_clocks else [],
            mem_clocks_mhz=mem_clocks,
            power_min_w=thousandths(low),
            power_max_w=thousandths(high),
            power_default_w=thousandths(self.get("PowerManagementDefaultLimit")),
            mig_enabled=mig_enabled,
            mig_devices=[_describe_slice(handle) for handle in slices or ()],
            simulated=simulated,
            driver_version=nvml.optional(lambda: nvml.call("nvmlSystemGetDriverVersion")),
            vbios_version=self.get("VbiosVersion"),
            vendor="nvidia",
        )

    def energy_mj(self) -> int | None:
        return nvml.counter(self.get("TotalEnergyConsumption"))

    def power_w(self) -> float | None:
        return thousandths(self.get("PowerUsage"))

    def power_limit_w(self) -> float:
        return float(self.call("GetPowerManagementLimit") / 1000)

    def compute_mode(self) -> str | None:
        names = {number: name for name, number in controls.COMPUTE_MODES.items()}
        return names.get(self.get("ComputeMode"))

    def clocks(self) -> tuple[int | None, int | None]:
        return self.get("ClockInfo", nvml.MEMORY_CLOCK), self.get("ClockInfo", nvml.SM_CLOCK)

    def telemetry(self) -> Telemetry:
        from gpuhooks.hardware.nvidia.telemetry import NvidiaTelemetry  # no hook needs it

        return NvidiaTelemetry(self)

    def health(self) -> Health:
        from gpuhooks.hardware.nvidia.health import NvidiaHealth

        return NvidiaHealth(self)

    def processes(self, *, computing: bool = False) -> Memory | None:
        return processes.memory_mib(self.get, ("Compute",) if computing else processes.KINDS)

    def process_use(self) -> ProcessUse:
        return processes.use(self)

    def controls(self) -> Mapping[str, Control]:
        return controls.of(self)

    def apply(self, setting: str, value: SettingValue, writer: Writer) -> tuple[SettingValue, str]:
        return controls.apply(self, setting, value, writer)


def _total_mib(handle: Handle) -> int | None:
    memory = handle.get("MemoryInfo")
    return nvml.mib(memory.total) if memory else None


def _describe_slice(mig: Handle) -> MigDevice:
    return MigDevice(
        uuid=mig.call("GetUUID"),
        profile=mig.call("GetName").rpartition("MIG ")[2],
        gpu_instance_id=mig.call("GetGpuInstanceId"),
        compute_instance_id=mig.call("GetComputeInstanceId"),
        memory_mib=_total_mib(mig),
    )
