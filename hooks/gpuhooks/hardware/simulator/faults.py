"""How a simulated driver can be told to fail, dawdle or lie."""

from __future__ import annotations

from gpuhooks.hardware.device import Timing
from gpuhooks.system.data import dataclass, field


class Refused(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


@dataclass
class Fault:
    call: str  # a pattern for the C function's name, such as "*Set*"; or "attach". AMD: amdgpu.py
    # error | hang (until the fault is lifted) | delay | ignore | missing
    # | wild (numbers become `value`) | garbled (text is not UTF-8, and metrics are NaN)
    effect: str
    gpu: int | None = None  # NVML index; None for all
    code: int = 999
    seconds: float = 0
    value: int = 2**32 - 1
    member: str | None = None  # of a structure; None for all
    # Each process counts the calls that fit.
    every: int = 1
    times: int | None = None


@dataclass
class Faults:
    faults: list[Fault] = field(default_factory=list)
    reloads: int = 0
    timing: Timing | None = None  # in place of the Simulation's
    lost: dict[int, int] = field(default_factory=dict)  # what each call on such a GPU returns
    missing: list[int] = field(default_factory=list)  # the driver numbers the rest without them
