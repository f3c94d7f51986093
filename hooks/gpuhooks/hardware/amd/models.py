"""What the PCI device id says of a GPU."""

from __future__ import annotations

from gpuhooks.hardware.amd.sysfs import PciDevice, Sysfs
from gpuhooks.hardware.errors import DriverError

NAMES = {
    0x7408: "MI250X", 0x740C: "MI250X/MI250", 0x740F: "MI210", 0x74A0: "MI300A", 0x74A1: "MI300X",
    0x74A2: "MI308X", 0x74A5: "MI325X", 0x75A0: "MI350X", 0x75A3: "MI355X",
    0x74B5: "MI300X VF", 0x75B0: "MI350X VF", 0x75B3: "MI355X VF",
}  # fmt: skip
TWO_DIES, MI200, WITH_CPU = (0x7408, 0x740C), (0x7408, 0x740C, 0x740F), (0x74A0,)
_ACCELERATOR = "0x12"  # a PCI class


def is_instinct(sysfs: Sysfs, address: str) -> bool:
    """And so no display card, which the same driver serves."""
    pci = PciDevice(sysfs, address)
    try:
        return (
            pci.number("device", 16) in NAMES
            or pci.optional("class").startswith(_ACCELERATOR)
            or "Instinct" in pci.optional("product_name")
        )
    except DriverError:
        return False
