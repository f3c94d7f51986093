"""What a GPU showed at one tick, in every vendor's terms."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Protocol

from gpuhooks.hardware.device import MAX_MEM_MHZ, MAX_MEMORY_MIB, MAX_POWER_W, MAX_SM_MHZ, Traits
from gpuhooks.hardware.vitals import Vitals

Values = dict[str, "float | None"]  # by column of samples.csv
Memory = dict[int, "int | None"]  # MiB, by PID

# A failing driver can answer 2**32 - 1, and call that a success. Nothing is below zero either.
_HIGHEST = {
    "power_w": MAX_POWER_W,
    "memory_used_mib": MAX_MEMORY_MIB,
    **dict.fromkeys(("gpu_temp_c", "mem_temp_c"), 150),
    "sm_clock_mhz": MAX_SM_MHZ,
    "mem_clock_mhz": MAX_MEM_MHZ,
    "event_reasons": 0xFFF,
    **dict.fromkeys(("util_pct", "mem_util_pct", "enc_pct", "dec_pct", "jpg_pct", "ofa_pct"), 100),
    **dict.fromkeys(("sm_active_pct", "tensor_active_pct", "dram_active_pct"), 100),
}


class Reason(enum.Enum):
    """Why the clock is lower than it could be. Records store the values."""

    IDLE = "idle"
    POWER_CAP = "power cap"
    HEAT = "heat"
    HARDWARE_SLOWDOWN = "hardware slowdown"


# The bits of the column `event_reasons`. Heat is noticed in software or in hardware.
_REASON_BITS = {
    Reason.IDLE: 0x1,
    Reason.POWER_CAP: 0x4,
    Reason.HEAT: 0x20 | 0x40,
    Reason.HARDWARE_SLOWDOWN: 0x8 | 0x80,
}


class Slice(Protocol):
    """A part of a GPU with memory and processes of its own: a MIG device."""

    uuid: str
    gpu_instance_id: int
    memory_total_mib: int | None


class Reading:
    """Of a GPU, or of one slice. With no `values` it is no sample, and only brings news."""

    traits = Traits()
    module_power_w: float | None = None  # of the board and its CPU, where they are one module
    # Where GPUs share a meter: an even part of its power, as `energy_mj` is of its counter.
    # The column `power_w` is then an estimate, by activity.
    even_power_w: float | None = None
    # The same object until the list is read again. None: there is no list to be had.
    process_memory_mib: Memory | None = None
    # The dear calls (milliseconds, where the rest take microseconds) are not made every tick.
    energy_mj: int | None = None
    power_limit_w: float | None = None  # as it is set
    enforced_limit_w: float | None = None  # lower, if a BMC or the like holds the GPU down
    process_util_asked = False
    # Since it was last asked for. A process that is not in it was idle. None: unknown.
    process_util_pct: dict[int, float] | None = None
    is_cut = False  # the counter and the processes' utilisation were asked for together
    slices: Sequence[tuple[Slice, Reading]] = ()
    xids: Sequence[tuple[int, int | None]] = ()
    ecc_errors = 0
    vitals: Vitals | None = None  # confirmed, and only if they may be news
    lost = False  # a call said that the GPU is off the bus, or needs a reset
    errors: tuple[str, ...] = ()  # only what an admin should act on

    def __init__(self, values: Values) -> None:
        self.values = values

    @property
    def reasons(self) -> Sequence[Reason]:
        mask = int(self.values.get("event_reasons") or 0)
        return [reason for reason, bits in _REASON_BITS.items() if mask & bits] if mask else ()


def mask_of(reasons: Sequence[Reason]) -> int:
    """For a driver with other bits. Each reason gets the lowest of its own."""
    return sum({_REASON_BITS[reason] & -_REASON_BITS[reason] for reason in reasons})


def forget_impossible(values: Values) -> None:
    """Make each value that no GPU can show unknown."""
    for column, value in values.items():
        if value is not None and not 0 <= value <= _HIGHEST.get(column, value):
            values[column] = None
