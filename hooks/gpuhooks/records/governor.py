"""The part of totals.json that is the receipt of `gpu-clock=auto`, for one node."""

from __future__ import annotations

from gpuhooks.system.data import dataclass, field

# What the governor is doing. In all states but the first two it leaves the clock alone.
HOLDING, PROBING, WATCHING = "holding", "probing", "watching"
NO_GAIN = "no_gain"  # no lower clock saves energy within the bound
REPAYING = "repaying"  # the job has lost all the time that the bound allows so far
IDLE, FAINT, DISAGREE, UNSTEADY = "idle", "faint", "disagree", "unsteady"
SHARED, UNREAD, UNSET, STOPPED = "shared", "unread", "unset", "stopped"

REASONS = {
    HOLDING: "it held a lower clock",
    PROBING: "it was probing lower clocks",
    WATCHING: "it was measuring the work at full speed",
    NO_GAIN: "no lower clock saved energy within the bound",
    REPAYING: "the job had lost all the time that the bound allowed",
    IDLE: "the GPUs had no work",
    FAINT: "the GPU's counters were too small to tell the speed",
    DISAGREE: "the GPU's counters disagreed about the speed",
    UNSTEADY: "the work was too unsteady to compare",
    SHARED: "the GPU was shared",
    UNREAD: "the GPU's counters could not be read",
    UNSET: "the clock could not be set, or something else was setting it",
    STOPPED: "the site stopped enforcing settings",
}


@dataclass
class CurvePoint:
    """One clock that was tried, against the reference."""

    clock_mhz: int
    slowdown_pct: float  # the worst that any counter of any GPU showed
    slowdown_error_pct: float  # from the readings' scatter alone, at 95 %
    power_w: float  # of all the job's GPUs on the node
    energy_change_pct: float  # for the same work, with the host's power where that is known
    seconds: float


@dataclass
class Receipt:
    """Every figure but the times and the clocks is an estimate. An error is at about 95 %."""

    bound_pct: float
    state: str = WATCHING  # at `until_s`
    clock_mhz: int | None = None  # likewise. None: the clock was left alone
    until_s: float = 0.0  # since the Prolog
    state_s: dict[str, float] = field(default_factory=dict)
    clock_s: dict[int, float] = field(default_factory=dict)  # at each clock that it locked
    lost_s: float = 0.0  # by which the job is longer
    lost_error_s: float = 0.0
    saved_j: float = 0.0  # by the GPUs, for the same work
    saved_error_j: float = 0.0
    host_cost_j: float | None = None  # the host's power during `lost_s`, where that is known
    credit_s: float = 0.0  # what the bound still allows, with each doubt taken at its worst
    # The next four are of the kind of work that has lasted longest.
    reference_mhz: float | None = None  # as it was seen
    reference_w: float | None = None
    curve: list[CurvePoint] = field(default_factory=list)  # from the highest clock down
    best_mhz: int | None = None
    # The one clock that keeps the bound for every kind of work that was seen, if that is known.
    fixed_mhz: int | None = None
