"""The lines of NVIDIA's driver in the kernel log."""

from __future__ import annotations

import re

from gpuhooks.hardware.vitals import KernelEvent, pci_address

# Only the start of a message counts. Later parts quote a process's name, which its user chooses,
# and a message that starts with such a name has only 15 characters of it.
_XID = r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:.]{5,20})\): ([1-9][0-9]{0,2}),"
_RECOVERED = r" GPU recovery action changed from 0x[124] \([^)]*\) to 0x0 \("


def event_in(message: str) -> KernelEvent | None:
    if message.startswith("NVRM: loading NVIDIA UNIX "):
        return KernelEvent()
    if not message.startswith("NVRM: Xid") or not (match := re.match(_XID, message)):
        return None
    if (address := pci_address(match[1])) is None:
        return None
    is_reset = match[2] == "154" and re.match(_RECOVERED, message[match.end() :])
    return KernelEvent(address, None if is_reset else int(match[2]))
