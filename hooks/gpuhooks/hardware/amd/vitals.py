"""What the driver's RAS files say of a GPU's health."""

from __future__ import annotations

import re

from gpuhooks.hardware.amd.handle import Handle
from gpuhooks.hardware.amd.telemetry import AmdTelemetry
from gpuhooks.hardware.errors import DriverError, Lost
from gpuhooks.hardware.vitals import Vitals, lost_for

_MOST_ERRORS = 2**30


def read(device: Handle, thorough: bool) -> Vitals:
    """Each file asks the hardware. A socket's partitions all have the socket's counts."""
    vitals, pci = Vitals(), device.pci
    try:
        pci.text("power_dpm_force_performance_level")
        vitals.answers = True
        blocks = [pci.optional(f"ras/{n}") for n in pci.names("ras") if n.endswith("_err_count")]
        vitals.ecc_uncorrected = _total(blocks, "ue")
        if thorough:
            vitals.ecc_corrected, vitals.energy_mj = _total(blocks, "ce"), device.energy_mj()
            now = AmdTelemetry(device).glance()
            vitals.power_w = now.even_power_w or now.values["power_w"]  # to go with the counter
    except Lost as error:
        # It may be the other die, which has the meter, that is lost.
        return vitals if vitals.answers else lost_for(error)
    except DriverError:  # as during a reset, which may well succeed
        pass
    return vitals


def _total(blocks: list[str], kind: str) -> int | None:
    """A file may hold a sentence instead. A sum without it would seem to rise once it is back."""
    counts = [re.search(rf"(?m)^{kind}: ([0-9]{{1,20}})$", text) for text in blocks if text]
    if not counts or None in counts:
        return None
    total = sum(int(count[1]) for count in counts if count)
    return total if total <= _MOST_ERRORS else None
