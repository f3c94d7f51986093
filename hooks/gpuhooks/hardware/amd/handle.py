"""One AMD GPU's place among the driver's files, and what both the hooks and the sampler read."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from gpuhooks.hardware.amd import metrics, models, package, topology
from gpuhooks.hardware.amd.controls import CAP, limit_in
from gpuhooks.hardware.amd.sysfs import MIB, PciDevice, Sysfs
from gpuhooks.hardware.amd.topology import KfdNode, Topology
from gpuhooks.hardware.device import MAX_MEMORY_MIB, Traits
from gpuhooks.hardware.errors import Rejected

if TYPE_CHECKING:
    from gpuhooks.hardware.readings import Memory

_MOST_ENERGY = 2**60  # in units of 2**-16 J: centuries at full power


class Handle:
    def __init__(self, sysfs: Sysfs, node: KfdNode, everything: Topology) -> None:
        self.sysfs, self.node, self.topology = sysfs, node, everything
        self.pci = PciDevice(sysfs, node.address)
        self.members = package.members(self.pci, everything)
        self.metered = self.members[0][0]
        self.is_partition = sum(pci is self.pci for pci, _ in self.members) > 1
        self.device_id = node.properties.get("device_id", 0)
        has_cpu = self.device_id in models.WITH_CPU
        self.traits = Traits(
            energy_covers="module" if has_cpu else "board",
            memory_is_shared=has_cpu,
            mem_clock_is_fixed=True,
        )
        self._default_w: float | None = None
        self.memory_pool = self._memory_pool()
        self.memory_total_mib, self.gpu_ids = self._memory_total_mib(), self._gpu_ids()

    def default_w(self) -> float | None:
        self._default_w = self._default_w or limit_in(self.metered, f"{CAP}_default")
        return self._default_w

    def _memory_pool(self) -> str:
        """An APU's memory is the host's, and most of it may be in the other pool."""
        pools = ("vram", "gtt") if self.traits.memory_is_shared else ("vram",)
        return max(pools, key=lambda pool: self.pci.number(f"mem_info_{pool}_total") or 0)

    def _memory_total_mib(self) -> int | None:
        size = self.pci.number(f"mem_info_{self.memory_pool}_total") or 0
        if self.is_partition:
            size //= len(self.members)
            with contextlib.suppress(OSError):  # that even part then stands
                bank = topology.properties(self.sysfs, f"{self.node.folder}/mem_banks/0")
                size = bank.get("size_in_bytes", size)
        return size // MIB if MIB <= size <= MAX_MEMORY_MIB * MIB else None

    def _gpu_ids(self) -> dict[int, int]:
        """By partition, the numbers in the names of the processes' files."""
        found = {
            node.partition: topology.number_in(self.sysfs, f"{node.folder}/gpu_id")
            for node in self.topology.on(self.pci.address)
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

    def enforced_limit_w(self) -> float | None:
        watts = limit_in(self.metered, CAP)
        if watts and watts > (self.default_w() or 0):  # only then is the maximum worth a read
            return watts if watts <= (limit_in(self.metered, f"{CAP}_max") or watts) else None
        return watts

    def processes(self, *, computing: bool = False) -> Memory | None:
        if (gpu_id := self.gpu_ids.get(self.node.partition)) is None:
            return None
        return topology.processes(self.sysfs, [gpu_id])[gpu_id]
