"""One AMD GPU, in watts, MHz and MiB."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuhooks.hardware.amd import controls, models
from gpuhooks.hardware.amd.controls import CAP, limit_in
from gpuhooks.hardware.amd.handle import Handle
from gpuhooks.hardware.amd.sysfs import PciDevice
from gpuhooks.hardware.device import Gpu, amd_key
from gpuhooks.hardware.errors import Impossible

if TYPE_CHECKING:
    from gpuhooks.hardware.amd.telemetry import AmdHealth, AmdTelemetry
    from gpuhooks.hardware.backend import Control, ProcessUse, SettingValue, Writer
    from gpuhooks.hardware.vitals import Vitals

_STEP_MHZ = 5  # The driver takes any clock in its range. We offer these.
_MI200_FLOOR_MHZ = 500


class AmdDevice(Handle):
    def uuid(self) -> str:
        return _key(self.pci, self.node.partition)

    def power_group(self) -> list[str]:
        return [_key(*member) for member in self.members] if len(self.members) > 1 else []

    def describe(self, index: int, simulated: bool) -> Gpu:
        pci, properties, uuid = self.pci, self.node.properties, self.uuid()
        shared = self.power_group()
        unique_ids = [node.properties.get("unique_id") for node in self.topology.nodes]
        unique_id = properties.get("unique_id")
        # An ID that is repeated, perhaps on a partition that we can't see, selects nothing.
        is_unique = unique_ids.count(unique_id) == 1
        is_unique &= not (self.is_partition and self.topology.hidden)
        floor, top = self._floor_mhz(), self._top_mhz()
        high_w, minor = limit_in(self.metered, f"{CAP}_max"), properties.get("drm_render_minor")
        board, maker = (pci.number(f"subsystem_{part}", 16) for part in ("device", "vendor"))
        return Gpu(
            nvml_index=index,
            minor=minor,
            uuid=uuid,
            device_id=f"0x{self.device_id:04X}1002",
            name=self._name(),
            subsystem_id=f"0x{board:04X}{maker:04X}" if board and maker else None,
            pci_bus_id=f"0000{pci.address.upper()}"[-16:],
            memory_mib=self.memory_total_mib,
            sm_clocks_mhz=[*range(floor, top, _STEP_MHZ), top] if floor and top else [],
            mem_clocks_mhz=controls.listed_mhz(pci, "pp_dpm_mclk")[-1:],
            # The driver's least is 0, which it takes to mean no change.
            power_min_w=high_w and (limit_in(self.metered, f"{CAP}_min") or 1.0),
            power_max_w=high_w,
            power_default_w=self.default_w(),
            simulated=simulated,
            driver_version=self._driver_version(),
            vbios_version=_printable(pci.optional("vbios_version")),
            vendor="amd",
            gpm=False,
            **vars(self.traits),
            device_file=None if minor is None else f"/dev/dri/renderD{minor}",
            partition=self.node.partition if self.is_partition else None,
            runtime_index=self.node.runtime_index,
            runtime_uuid=f"GPU-{unique_id:016x}" if unique_id and is_unique else None,
            power_group=shared,
            clock_group=shared if self.is_partition else [],
            lacks=["mps", "hold", "clock_lock", "mem_clock", "compute_mode"],
        )

    def _name(self) -> str:
        if model := models.NAMES.get(self.device_id):
            return f"AMD Instinct {model}"
        return _printable(self.pci.optional("product_name")) or "unknown AMD GPU"

    def _driver_version(self) -> str | None:
        with contextlib.suppress(OSError):  # a distribution's own driver has none
            return _printable(self.sysfs.read("/sys/module/amdgpu/version").decode("latin-1"))
        return None

    def _floor_mhz(self) -> int | None:
        floor = min(controls.listed_mhz(self.pci, "pp_dpm_sclk"), default=None)
        # Some kernels show an MI200's limits in force there, in place of its own.
        if floor and self.device_id in models.MI200 and not controls.is_automatic(self.pci):
            return min(floor, _MI200_FLOOR_MHZ)
        return floor

    def _top_mhz(self) -> int | None:
        listed = controls.listed_mhz(self.pci, "pp_dpm_sclk")
        if listed and controls.is_automatic(self.pci):
            return listed[-1]
        return self.node.properties.get("max_engine_clk_fcompute")

    def power_w(self) -> float | None:
        return self.telemetry().glance().values["power_w"]

    def power_limit_w(self) -> float:
        return controls.cap_w(self.metered)

    def compute_mode(self) -> None:
        return None

    def clocks(self) -> tuple[int | None, int | None]:
        values = self.telemetry().glance().values
        memory, gpu = values["mem_clock_mhz"], values["sm_clock_mhz"]
        return None if memory is None else round(memory), None if gpu is None else round(gpu)

    def telemetry(self) -> AmdTelemetry:
        from gpuhooks.hardware.amd.telemetry import AmdTelemetry  # no hook needs it

        return AmdTelemetry(self)

    def health(self) -> AmdHealth:
        from gpuhooks.hardware.amd.telemetry import AmdHealth

        return AmdHealth()

    def vitals(self, *, thorough: bool = False) -> Vitals:
        from gpuhooks.hardware.amd import vitals

        return vitals.read(self, thorough)

    def process_use(self) -> ProcessUse:
        """The driver keeps no busy time for a process."""
        return {pid: (mib, None) for pid, mib in (self.processes() or {}).items()}

    def controls(self) -> Mapping[str, Control]:
        is_first = self.members[0] == (self.pci, self.node.partition)
        return controls.of(self.pci, self.metered, is_first, self.is_partition)

    def apply(self, setting: str, value: SettingValue, writer: Writer) -> tuple[SettingValue, str]:
        floor_mhz = self._floor_mhz() if setting == "clock" else None
        return controls.apply(setting, value, writer, floor_mhz)


def _key(pci: PciDevice, partition: int) -> str:
    """A failure is raised, since what is set under a wrong key could never be put back."""
    if not re.fullmatch(r"([0-9a-f]{16})?", unique_id := pci.optional("unique_id")):
        raise Impossible(f"unique_id of {pci.address}: the driver's answer is garbled")
    return amd_key(int(unique_id or "0", 16), pci.address, partition)


def _printable(text: str) -> str | None:
    return text.strip() if re.fullmatch(r"[ -~]{1,96}", text.strip()) else None
