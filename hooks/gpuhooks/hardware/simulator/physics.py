"""How a simulated GPU's clock and power follow its settings and its load."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuhooks.hardware.simulator.models import Model
from gpuhooks.system.data import dataclass

if TYPE_CHECKING:
    from gpuhooks.hardware.simulator.curves import Row

IDLE, POWER_CAP = 0x1, 0x4
MEAN_S = 1.0  # what a mean power reading covers
Trail = list[list[float]]  # the end and the milliwatts of each recent span


@dataclass(frozen=True)
class Work:
    util: float
    mem_util: float
    sm_active: float
    tensor_active: float
    dram_active: float
    power: float  # as a part of Model.matmul_w
    duty: float = 1  # the part of each second in which it draws that power
    follows_clock: bool = True  # else it waits for memory


# Each but the last is a phase of the H100 recording.
WORK = {
    "hold": Work(0, 0, 0, 0, 0, 0, follows_clock=False),
    "matmul": Work(100, 34, 95, 92, 25, 1.0),
    "membw": Work(100, 100, 98, 0, 89, 0.215, follows_clock=False),
    "one_thread": Work(100, 0, 0.8, 0, 0, 0),
    "burst": Work(20, 7, 22, 20, 6, 0.125),
    "periodic": Work(50, 17, 47, 46, 12, 1.0, duty=0.5),
}


@dataclass
class Load:
    """One process's use of one GPU. Times are on the monotonic clock."""

    pid: int
    work: str
    memory_mib: int
    start: float
    seen: float = 0.0
    end: float | None = None
    mps_server: int | None = None  # the PID of the MPS server that it is a client of
    mig: int | None = None  # the number of its MIG device, from 1
    outlives: bool = False  # the driver keeps its memory after it has died, as a zombie's
    curve: list[list[float]] | None = None  # the Rows of a program that stands in for `work`
    pace: float = 1.0  # the part of its time in which that is not waiting for other ranks
    wander: float = 1.0  # its speed at the moment, as a part of the usual


@dataclass
class State:
    """What the driver holds for one GPU."""

    power_limit_mw: int
    application_clocks: list[int]
    energy_at: float
    energy_mj: float = 0.0
    gpu_lock: list[int] | None = None
    memory_lock: list[int] | None = None
    compute_mode: int = 0
    persistence: int = 1
    pinned: dict[str, str] | None = None  # readings to answer with, for replaying a trace
    xids: list[list[int]] | None = None  # all so far, each with its MIG device's number or 0
    ecc_errors: int = 0
    ills: dict[str, int] | None = None  # by their names in ills.py
    # AMD's: the performance level unless it is `auto`, the range that waits for a commit, and how
    # long the cap has held the clock down.
    level: str | None = None
    staged: list[int] | None = None
    limited_s: float | None = None
    # Oddities, which outlast an unload.
    enforced_limit_mw: int | None = None  # a BMC's, or this GPU's part of a shared cap
    counter_rate: float | None = None  # the part of the energy that the counter notices
    clock_sag_mhz: int | None = None  # the SM clock is this much lower, and gives no reason
    os_pages_mib: int | None = None  # in place of the model's

    @property
    def limit_mw(self) -> int:
        return min(self.power_limit_mw, self.enforced_limit_mw or self.power_limit_mw)


OUTLAST_UNLOAD = (
    "persistence", "enforced_limit_mw", "counter_rate", "clock_sag_mhz", "os_pages_mib", "ills",
)  # fmt: skip


def default_state(model: Model, now: float) -> State:
    return State(model.power_limits_w[1] * 1000, [model.mem_clocks[0], model.sm_clocks[-1]], now)


def readings(model: Model, state: State, loads: Sequence[Load], at: float) -> dict[str, float]:
    """What the GPU shows at one instant under `loads`, named as in the recording."""
    work = max((WORK[load.work] for load in loads), key=lambda w: (w.power, w.util), default=None)
    drawing = (WORK[x.work].power for x in loads if (at - x.start) % 1 < WORK[x.work].duty)
    power = max(drawing, default=0)
    floor, top = model.sm_clocks[0], model.sm_clocks[-1]

    played = next((load for load in loads if load.curve), None)

    def row(load: Load, mhz: int) -> Row:
        from gpuhooks.hardware.simulator import curves

        rows = [curves.Row(*numbers) for numbers in load.curve or []]
        return curves.paced(curves.at(rows, mhz / top), load.pace, model.idle_w)

    def watts(mhz: int) -> float:
        if played:
            return row(played, mhz).power_w
        awake = model.context_w * (mhz - floor) / (top - floor)
        return model.idle_w + awake + power * model.matmul_w * (mhz / top) ** 2

    low, high = state.gpu_lock or (floor, state.application_clocks[1])
    wanted = mhz = high if work else low
    capped_cpu_w = model.cpu_w if model.metrics else 0  # An MI300A's cap is for its CPU too.
    while mhz > floor and (watts(mhz) + capped_cpu_w) * 1000 > state.limit_mw:
        mhz = max(floor, mhz - model.sm_clocks.step)
    reasons = POWER_CAP if mhz < wanted else 0 if work else IDLE
    mhz = max(floor, mhz - (state.clock_sag_mhz or 0))
    mem_mhz = (state.memory_lock or state.application_clocks[:1])[-1]
    os_mib = model.os_pages_mib if state.os_pages_mib is None else state.os_pages_mib
    shown = work or WORK["hold"]
    activities = {"sm_active": shown.sm_active, "tensor_active": shown.tensor_active}
    activities |= {"dram_bw": shown.dram_active, "fp64": 0, "fp32": 0}
    if played:
        its = row(played, mhz)
        parts = (its.sm, its.tensor, its.dram, its.fp64, its.fp32)
        activities = {n: min(100, 100 * part * played.wander) for n, part in zip(activities, parts)}
    elif shown.follows_clock and (
        state.gpu_lock or state.limit_mw < model.power_limits_w[1] * 1000
    ):
        activities["dram_bw"] *= (
            mhz / readings(model, default_state(model, at), loads, at)["sm_mhz"]
        )
    return {
        "power_mw": watts(mhz) * 1000,
        "gpu_util": shown.util,
        "mem_util": shown.mem_util,
        "mem_used_mib": sum(load.memory_mib for load in loads) + (8 if loads else 0) + os_mib,
        "sm_mhz": mhz,
        "mem_mhz": model.mem_clocks[0] if model.mem_clock_is_fixed else mem_mhz,
        "temp_c": 40 + 24 * (watts(mhz) - model.idle_w) / (model.power_limits_w[1] - model.idle_w),
        "event_reasons": reasons,
        **activities,
    }


def advance(model: Model, state: State, loads: Sequence[Load], now: float) -> Trail:
    """Bring the energy counter up to `now`, through every change of a load since."""
    changes = {t for load in loads for t in _changes(load, state.energy_at, now)}
    rate, trail = 1 if state.counter_rate is None else state.counter_rate, []
    for until in sorted({t for t in changes if state.energy_at < t < now} | {now}):
        at = state.energy_at
        running = [x for x in loads if x.start <= at and (x.end is None or at < x.end)]
        shown = readings(model, state, running, (at + until) / 2)
        board_mw = shown["power_mw"]
        if model.metrics and shown["event_reasons"] == POWER_CAP:
            state.limited_s = (state.limited_s or 0) + until - at
        state.energy_mj += (board_mw + model.cpu_w * 1000) * (until - at) * rate
        state.energy_at = until
        trail.append([until, board_mw])
    return trail


def _changes(load: Load, since: float, now: float) -> list[float]:
    changes, duty = [load.start, now if load.end is None else load.end], WORK[load.work].duty
    if duty < 1:
        seconds = range(math.floor(since - load.start), math.ceil(changes[1] - load.start))
        changes += [load.start + second + part for second in seconds for part in (0, duty)]
    return changes


def mean_mw(trail: Trail) -> float:
    """Over its last second. Before the trail began, the GPU drew what it did then."""
    begins = trail[-1][0] - MEAN_S
    ends = [max(begins, end) for end, _ in trail]
    spans = zip([begins, *ends], ends, trail)
    return sum((end - start) * mw for start, end, (_, mw) in spans) / MEAN_S
