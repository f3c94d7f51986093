"""What each Xid error means, and who should do something about it."""

from __future__ import annotations

import enum
from collections.abc import Mapping

from gpuhooks.system.data import dataclass, field


class Blame(enum.Enum):
    NOBODY = enum.auto()  # there is nothing to do
    PROGRAM = enum.auto()
    CHANCE = enum.auto()  # the program may be run again; the GPU is suspect if it recurs
    GPU = enum.auto()


# By the action that NVIDIA's catalogue gives. Any other is taken to be the GPU's.
_BLAMED = {
    Blame.NOBODY: (
        37, 38, 44, 45, 63, 66, 67, 92, 93, 106, 107, 121, 141, 152, 153, 157, *range(160, 166),
    ),
    Blame.PROGRAM: (11, 13, 25, 31, 32, 43, 69, 80, 137),
    Blame.CHANCE: (
        8, 39, 40, 41, 60, 68, 70, 71, 72, 75, 76, 77, *range(82, 87), 88, 89, 94, *range(96, 106),
        *range(126, 136), 139,
    ),
}  # fmt: skip
_BLAME = {xid: blame for blame, xids in _BLAMED.items() for xid in xids}
# These tell what became of another error, and the driver may give them just before it.
_AFTERMATH, _GPUS_AFTERMATH = (43, 45), (154, 171, 172)
# Those for which the catalogue asks for a reset, a reboot or service. For 144 to 150 that depends
# on a code that an event lacks, so they are left to the driver's recovery action.
GRAVE = (
    46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 142, 143, 151, 155, 156, 158, 159,
)  # fmt: skip
CURES = {  # where a reset may not do
    54: "check its power cables",
    64: "reset the GPU, and replace it if that recurs",
    74: "reset the GPU, or have it serviced",
    79: "reboot the node",
    151: "reboot the node",
}
CONTAINED = 94  # a memory error that ended one program, and left the GPU usable
_MEANINGS = {
    8: "the GPU stopped processing",
    13: "an exception in a kernel",
    31: "an illegal memory access",
    32: "a damaged stream of commands",
    43: "the application was stopped after a fault",
    46: "the GPU stopped processing",
    48: "a double-bit ECC error",
    54: "a power cable is not connected",
    64: "a memory row or page could not be retired",
    69: "an illegal command for the graphics engine",
    74: "an NVLink error",
    79: "the GPU fell off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    109: "a context switch timed out",
    119: "the GPU's firmware did not answer",
    120: "an error in the GPU's firmware",
    140: "an ECC error that could not be recovered from",
    154: "the driver asks for the GPU to be recovered",
}


@dataclass
class Cause:
    xid: int
    count: int
    blame: Blame
    led_to: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        text = f"Xid {self.xid}"
        if self.xid in _MEANINGS:
            text += f": {_MEANINGS[self.xid]}"
        if self.count > 1:
            text += f", {self.count} times"
        if self.led_to:
            text += f", which led to Xid {' and '.join(map(str, self.led_to))}"
        return text


def blame_for(xid: int) -> Blame:
    """By itself. One that only follows another adds nothing to that one."""
    return Blame.NOBODY if xid in _GPUS_AFTERMATH else _BLAME.get(xid, Blame.GPU)


def causes(counts: Mapping[int, int]) -> list[Cause]:
    """Those that someone should act on. `counts` is in the order in which each first came."""
    found: list[Cause] = []
    for xid in sorted(counts, key=lambda xid: (xid in _GPUS_AFTERMATH) + 2 * (xid in _AFTERMATH)):
        blame = _BLAME.get(xid, Blame.GPU)
        of_gpu = next((cause for cause in found if cause.blame is Blame.GPU), None)
        if of_gpu and (blame is Blame.PROGRAM or xid in (*_AFTERMATH, *_GPUS_AFTERMATH)):
            of_gpu.led_to.append(xid)  # a program can't be blamed for failing on a broken GPU
        elif found and xid in _AFTERMATH:
            found[0].led_to.append(xid)
        elif blame is not Blame.NOBODY:
            recurs = blame is Blame.CHANCE and counts[xid] > 1
            found.append(Cause(xid, counts[xid], Blame.GPU if recurs else blame))
    return found
