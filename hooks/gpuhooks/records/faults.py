"""What went wrong with a GPU while a job had it."""

from __future__ import annotations

from gpuhooks.hardware.xids import is_the_applications, xid_text
from gpuhooks.records.totals import GpuTotals


def of_gpu(seen: GpuTotals) -> list[str]:
    """The GPU's or the driver's own faults, without those that an application causes."""
    xids = [xid_text(xid) for xid in seen.xids if not is_the_applications(xid)]
    return [*xids, *["uncorrected ECC errors"] * bool(seen.ecc_errors), *seen.errors]
