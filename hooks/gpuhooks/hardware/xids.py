"""What each Xid error means, and whose doing it is likely to be."""

from __future__ import annotations

# From NVIDIA's catalogue of Xid errors. These are usually caused by the application.
_OF_APPLICATIONS = {
    13: "an exception in a kernel",
    31: "an illegal memory access",
    43: "the application was stopped after a fault",
    45: "the application was ended with work in flight",
}
_OF_GPUS = {
    48: "a double-bit ECC error",
    63: "a memory row or page was retired",
    64: "a memory row or page could not be retired",
    74: "an NVLink error",
    79: "the GPU fell off the bus",
    92: "many single-bit ECC errors",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "the GPU's firmware did not answer",
    120: "an error in the GPU's firmware",
}


def is_the_applications(xid: int) -> bool:
    return xid in _OF_APPLICATIONS


def xid_text(xid: int) -> str:
    meaning = _OF_APPLICATIONS.get(xid) or _OF_GPUS.get(xid)
    return f"Xid {xid}" + (f": {meaning}" if meaning else "")
