"""One AMD GPU, in watts, MHz and MiB."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuhooks.hardware.amd import controls, metrics, models, package, topology
from gpuhooks.hardware.amd.controls import CAP, watts_in
from gpuhooks.hardware.amd.sysfs import MIB, PciDevice, Sysfs
from gpuhooks.hardware.amd.topology import KfdNode, Topology
from gpuhooks.hardware.device import MAX_MEMORY_MIB, Gpu, Traits, amd_key
from gpuhooks.hardware.errors import Rejected

if TYPE_CHECKING:
    from gpuhooks.hardware.amd.telemetry import AmdHealth, AmdTelemetry
    from gpuhooks.hardware.backend import Control, ProcessUse, SettingValue, Writer
    from gpuhooks.hardware.readings import Memory
    from gpuhooks.hardware.vitals import Vitals

_STEP_MHZ = 5  # The driver takes any clock in its range. We offer these.
_MI200_FLOOR_MHZ = 500
_MOST_ENERGY = 2**60  # in units of 2**-16 J: centuries at full power


class AmdDevice:
    def __init__(self, sysfs: Sysfs, node: KfdNode, everything: Topology) -> None:
        self.sysfs, self.node, self._topology = sysfs, node, everything
        self.pci = PciDevice(sysfs, node.address)
        self.members = package.members(self.pci, everything)
        self.metered = self.members[0][0]
        self.is_partition = sum(pci is self.pci for pci, _ in self.members) > 1
        self._device_id = node.properties.get("device_id", 0)
        has_cpu = self._device_id in models.WITH_CPU
        self.traits = Traits(
            energy_covers="module" if has_cpu else "board",
            memory_is_shared=has_cpu,
            mem_clock_is_fixed=True,
        )

    def uuid(self) -> str:
        return _key(self.pci, self.node.partition)

    def power_group(self) -> list[str]:
        return [_key(*member) for member in self.members] if len(self.members) > 1 else []

    def describe(self, index: int, simulated: bool) -> Gpu:
        pci, properties, uuid = self.pci, self.node.properties, self.uuid()
        shared = self.power_group()
        unique_ids = [node.properties.get("unique_id") for node in self._topology.nodes]
        unique_id = properties.get("unique_id")
        # An ID that is repeated, perhaps on a partition that we can't see, selects nothing.
        is_unique = unique_ids.count(unique_id) == 1
        is_unique &= not (self.is_partition and self._topology.hidden)
        floor, top = self._floor_mhz(), self._top_mhz()
        high_w, minor = watts_in(self.metered, f"{CAP}_max"), properties.get("drm_render_minor")
        subsystem = [pci.number(f"subsystem_{part}", 16) for part in ("device", "vendor")]
        return Gpu(
            nvml_index=index,
            minor=minor,
            uuid=uuid,
            device_id=f"0x{self._device_id:04X}1002",
            name=self._name(),
            subsystem_id=None if None in subsystem else "0x{:04X}{:04X}".format(*subsystem),
            pci_bus_id=f"0000{pci.address.upper()}"[-16:],
            memory_mib=self.memory_total_mib,
            sm_clocks_mhz=[*range(floor, top, _STEP_MHZ), top] if floor and top else [],
            mem_clocks_mhz=controls.listed_mhz(pci, "pp_dpm_mclk")[-1:],
            # The driver's least is 0, which it takes to mean no change.
            power_min_w=high_w and (watts_in(self.metered, f"{CAP}_min") or 1.0),
            power_max_w=high_w,
            power_default_w=self.default_w,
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
        if model := models.NAMES.get(self._device_id):
            return f"AMD Instinct {model}"
        return _printable(self.pci.optional("product_name")) or "unknown AMD GPU"

    def _driver_version(self) -> str | None:
        with contextlib.suppress(OSError):  # a distribution's own driver has none
            return _printable(self.sysfs.read("/sys/module/amdgpu/version").decode("latin-1"))
        return None

    def _floor_mhz(self) -> int | None:
        floor = min(controls.listed_mhz(self.pci, "pp_dpm_sclk"), default=None)
        # Some kernels show an MI200's limits in force there, in place of its own.
        if floor and self._device_id in models.MI200 and not controls.is_automatic(self.pci):
            return min(floor, _MI200_FLOOR_MHZ)
        return floor

    def _top_mhz(self) -> int | None:
        listed = controls.listed_mhz(self.pci, "pp_dpm_sclk")
        if listed and controls.is_automatic(self.pci):
            return listed[-1]
        return self.node.properties.get("max_engine_clk_fcompute")

    @functools.cached_property
    def default_w(self) -> float | None:
        return watts_in(self.metered, f"{CAP}_default")

    @functools.cached_property
    def memory_pool(self) -> str:
        """An APU's memory is the host's, and most of it may be in the other pool."""
        pools = ("vram", "gtt") if self.traits.memory_is_shared else ("vram",)
        return max(pools, key=lambda pool: self.pci.number(f"mem_info_{pool}_total") or 0)

    @functools.cached_property
    def memory_total_mib(self) -> int | None:
        size = self.pci.number(f"mem_info_{self.memory_pool}_total") or 0
        if self.is_partition:
            size //= len(self.members)
            with contextlib.suppress(OSError):  # that even part then stands
                bank = topology.properties(self.sysfs, f"{self.node.folder}/mem_banks/0")
                size = bank.get("size_in_bytes", size)
        return size // MIB if MIB <= size <= MAX_MEMORY_MIB * MIB else None

    @functools.cached_property
    def gpu_ids(self) -> dict[int, int]:
        """By partition, the numbers in the names of the processes' files."""
        found = {
            node.partition: topology.number_in(self.sysfs, f"{node.folder}/gpu_id")
            for node in self._topology.on(self.pci.address)
        }
        return {partition: gpu_id for partition, gpu_id in found.items() if gpu_id}

    def energy_mj(self) -> int | None:
        """Of a meter that serves several GPUs, an even part. So their sum counts it once."""
        try:
            count = metrics.first(metrics.decode(self.metered.read("gpu_metrics")), "energy")
        except Rejected:
            return None
        if not count or count > _MOST_ENERGY:
            return None
        return count * 1000 // 2**16 // len(self.members)

    def power_w(self) -> float | None:
        return self.telemetry().glance().values["power_w"]

    def power_limit_w(self) -> float:
        return controls.cap_w(self.metered)

    def enforced_limit_w(self) -> float | None:
        return watts_in(self.metered, CAP)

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

    def processes(self, *, computing: bool = False) -> Memory | None:
        if (gpu_id := self.gpu_ids.get(self.node.partition)) is None:
            return None
        return topology.processes(self.sysfs, [gpu_id])[gpu_id]

    def process_use(self) -> ProcessUse:
        """The driver keeps no busy time for a process."""
        return {pid: (mib, None) for pid, mib in (self.processes() or {}).items()}

    def controls(self) -> Mapping[str, Control]:
        return controls.of(self.pci, self.metered)

    def apply(self, setting: str, value: SettingValue, writer: Writer) -> tuple[SettingValue, str]:
        floor_mhz = self._floor_mhz() if setting == "clock" else None
        return controls.apply(setting, value, writer, floor_mhz)


def _key(pci: PciDevice, partition: int) -> str:
    """A failure is raised, since a GPU must not have another key while it is being reset."""
    return amd_key(pci.number("unique_id", 16) or 0, pci.address, partition)


def _printable(text: str) -> str | None:
    return text.strip() if re.fullmatch(r"[ -~]{1,96}", text.strip()) else None
