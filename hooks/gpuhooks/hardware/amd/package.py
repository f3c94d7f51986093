"""The GPUs behind one power meter and one cap: a card, a module's dies or a socket's partitions."""

from __future__ import annotations

from gpuhooks.hardware.amd import metrics
from gpuhooks.hardware.amd.controls import CAP, watts_in
from gpuhooks.hardware.amd.models import TWO_DIES
from gpuhooks.hardware.amd.sysfs import PciDevice
from gpuhooks.hardware.amd.topology import Topology
from gpuhooks.hardware.device import AMDGPU_DEVICES
from gpuhooks.hardware.errors import DriverError, Lost

Member = tuple[PciDevice, int]  # with its partition
_PARTITIONS = {"DPX": 2, "TPX": 3, "QPX": 4}
_MOST_CHIPLETS = 8


def members(pci: PciDevice, topology: Topology) -> list[Member]:
    """The one with the meter comes first. A job's cgroup does not hide any from this."""
    if pci.number("device", 16) in TWO_DIES:
        return [(die, 0) for die in _dies(pci)]
    numbers = [node.partition for node in topology.on(pci.address)]
    if topology.hidden:
        mode = pci.optional("current_compute_partition")
        count = _chiplets(pci) if mode == "CPX" else _PARTITIONS.get(mode, 1)
        numbers = sorted({*numbers, *range(count)})
    return [(pci, number) for number in numbers]


def table_of(pci: PciDevice) -> metrics.Table:
    """Empty if it can't be had, while the sensors may still answer."""
    try:
        return metrics.decode(pci.read("gpu_metrics"))
    except Lost:
        raise
    except DriverError:
        return {}


def _chiplets(pci: PciDevice) -> int:
    return len(metrics.of_partition(table_of(pci), "mhz", 0, _MOST_CHIPLETS)) or _MOST_CHIPLETS


def _dies(pci: PciDevice) -> list[PciDevice]:
    """No file names a die's partner. It is its neighbour, if just one of the two has a meter."""
    addresses = sorted(name for name in pci.sysfs.names(AMDGPU_DEVICES) if ":" in name)
    devices = (pci if a == pci.address else PciDevice(pci.sysfs, a) for a in addresses)
    dies = [die for die in devices if _may_be_a_die(die)]
    if pci not in dies:
        raise Lost(f"amdgpu no longer has {pci.address}")
    at, is_primary = dies.index(pci), _has_meter(pci)
    # With one missing the pairs have slipped, but a module's primary die still comes first.
    other = at ^ 1 if len(dies) % 2 == 0 else at + 1 if is_primary else at - 1
    if not 0 <= other < len(dies):
        return [pci]
    try:
        if _has_meter(dies[other]) == is_primary:
            return [pci]
    except DriverError:  # A partner in trouble is still the partner.
        pass
    return [pci, dies[other]] if is_primary else [dies[other], pci]


def _may_be_a_die(pci: PciDevice) -> bool:
    try:
        return pci.number("device", 16) in TWO_DIES
    except DriverError:
        return True


def _has_meter(pci: PciDevice) -> bool:
    return bool(watts_in(pci, f"{CAP}_max") or metrics.first(table_of(pci), "energy"))
