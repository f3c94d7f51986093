"""What a GPU says of its own health, in every vendor's terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpuhooks.hardware.errors import Lost, NeedsReset
from gpuhooks.system.data import dataclass, field, replace
from gpuhooks.system.deadline import boot_time

# What the driver asks for. PEERS: that traffic with other GPUs stops for a while.
NOTHING, RESET, REBOOT, PEERS = "nothing", "reset", "reboot", "peers"
# The fabric, which joins GPUs through switches. A GPU that has none is READY.
READY, STARTING, NOT_STARTED, FAILED, LIMITED = (
    "ready", "starting", "not started", "failed", "limited",
)  # fmt: skip
_COUNTERS = (
    "ecc_uncorrected", "ecc_corrected", "link_errors", "link_crc_errors", "pcie_replays",
    "energy_mj",
)  # fmt: skip


@dataclass
class Vitals:
    """None is unknown: the GPU has no such value, or its answer was an error or impossible."""

    at_s: float = field(default_factory=boot_time, compare=False)
    lost: str | None = None  # RESET or REBOOT, whichever may bring it back
    answers: bool | None = None  # to something, so it is not lost
    recovery: str | None = None
    remapped_rows: int | None = None  # for uncorrectable errors
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retired_single_bit: int | None = None  # pages, on GPUs that can't remap rows
    retired_double_bit: int | None = None
    retirement_pending: bool | None = None
    ecc_uncorrected: int | None = None  # since the last reset, like all the counters
    links: int | None = None  # to other GPUs
    links_up: int | None = None
    links_are_optional: bool | None = None  # it is a card, with as many bridges as were fitted
    fabric: str | None = None
    pcie_lanes: int | None = None
    pcie_max_lanes: int | None = None
    slowdown: str | None = None  # its cause, if the hardware forces one; else empty
    # The rest is dear or can wait, and is read only when asked to be thorough.
    sram_worn: bool | None = None
    unrepairable_memory: bool | None = None
    repair_pending: bool | None = None
    ecc_corrected: int | None = None
    link_errors: int | None = None  # replays and recoveries
    link_crc_errors: int | None = None
    pcie_replays: int | None = None
    energy_mj: int | None = None  # a reset restarts it
    power_w: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class KernelEvent:
    """A driver's line in the kernel log: an Xid, or else a reset, which cures the earlier ones."""

    address: str | None = None  # as `pci_address` gives it. None: all the GPUs
    xid: int | None = None


def lost_for(error: Lost) -> Vitals:
    return Vitals(lost=RESET if isinstance(error, NeedsReset) else REBOOT)


def confirmed(first: Vitals, read: Callable[[], Vitals]) -> Vitals:
    """Only what a second reading agrees with. A counter that moves has to do so in order."""
    second = read()
    if bool(first.lost) != bool(second.lost):
        first, second = second, read()
    differing: dict[str, Any] = {
        name: None
        for name, value in vars(first).items()
        if name not in ("at_s", "power_w") and value != getattr(second, name)
    }
    agreed = replace(first, **differing)
    if moving := [name for name in _COUNTERS if name in differing]:
        third = read()
        for name in moving:
            counts = [getattr(each, name) for each in (first, second, third)]
            if None not in counts and counts == sorted(counts):
                setattr(agreed, name, counts[1])
    return agreed


def pci_address(bus_id: str) -> str | None:
    """Domain, bus and device, as in 0000:3b:00. Drivers pad the domain, and add the function."""
    try:
        *domain, bus, device = (int(part, 16) for part in bus_id.partition(".")[0].split(":"))
    except ValueError:
        return None
    return f"{domain[-1] if domain else 0:04x}:{bus:02x}:{device:02x}"
