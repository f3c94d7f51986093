"""How a simulated GPU's clock and power follow its settings and its load."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.hardware.simulator.models import Model
from gpuhooks.system.data import dataclass

IDLE, POWER_CAP = 0x1, 0x4


@dataclass(frozen=True)
class Work:
    util: float
    mem_util: float
    sm_active: float
    tensor_active: float
    dram_active: float
    power: float  # as a part of Model.matmul_w


# Each is a phase of the H100 recording.
WORK = {
    "hold": Work(0, 0, 0, 0, 0, 0),
    "matmul": Work(100, 34, 95, 92, 25, 1.0),
    "membw": Work(100, 100, 98, 0, 89, 0.215),
    "one_thread": Work(100, 0, 0.8, 0, 0, 0),
    "burst": Work(20, 7, 22, 20, 6, 0.125),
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


def default_state(model: Model, now: float) -> State:
    return State(model.power_limits_w[1] * 1000, [model.mem_clocks[0], model.sm_clocks[-1]], now)


def readings(model: Model, state: State, loads: Sequence[Load]) -> dict[str, float]:
    """What the GPU shows under `loads`, named as in the recording."""
    work = max((WORK[load.work] for load in loads), key=lambda w: (w.power, w.util), default=None)
    floor, top = model.sm_clocks[0], model.sm_clocks[-1]

    def watts(mhz: int) -> float:
        awake = model.context_w * (mhz - floor) / (top - floor)
        return (
            model.idle_w + awake + (work.power if work else 0) * model.matmul_w * (mhz / top) ** 2
        )

    low, high = state.gpu_lock or (floor, state.application_clocks[1])
    wanted = mhz = high if work else low
    while mhz > floor and watts(mhz) * 1000 > state.power_limit_mw:
        mhz -= model.sm_clocks.step
    reasons = POWER_CAP if mhz < wanted else 0 if work else IDLE
    shown = work or WORK["hold"]
    return {
        "power_mw": watts(mhz) * 1000,
        "gpu_util": shown.util,
        "mem_util": shown.mem_util,
        "mem_used_mib": sum(load.memory_mib for load in loads) + (8 if loads else 0),
        "sm_mhz": mhz,
        "mem_mhz": (state.memory_lock or state.application_clocks[:1])[-1],
        "temp_c": 40 + 24 * (watts(mhz) - model.idle_w) / (model.power_limits_w[1] - model.idle_w),
        "event_reasons": reasons,
        "sm_active": shown.sm_active,
        "tensor_active": shown.tensor_active,
        "dram_bw": shown.dram_active,
    }


def advance(model: Model, state: State, loads: Sequence[Load], now: float) -> None:
    """Bring the energy counter up to `now`, through every start and end of a load since."""
    changes = {t for load in loads for t in (load.start, load.end) if t is not None}
    for until in sorted({t for t in changes if state.energy_at < t < now} | {now}):
        at = state.energy_at
        running = [x for x in loads if x.start <= at and (x.end is None or at < x.end)]
        state.energy_mj += readings(model, state, running)["power_mw"] * (until - at)
        state.energy_at = until
