"""The part of a report that is the receipt of `gpu-clock=auto`. None means unknown."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TriedClock:
    """Against the reference, which is the clock that the GPUs have when they are left alone."""

    clock_mhz: int
    slowdown_pct: float
    slowdown_error_pct: float
    power_w: float  # Of all the job's GPUs on the node.
    energy_change_pct: float  # For the same work, with the host's power where that is known.
    seconds: float


@dataclass(frozen=True)
class ClockTime:
    clock_mhz: int
    seconds: float


@dataclass(frozen=True)
class NodeGovernor:
    node: str
    state: str  # At `until_s`, like the clock.
    clock_mhz: int | None  # None: it was left alone.
    until_s: float  # Since the node's Prolog.
    state_s: dict[str, float]
    clocks: list[ClockTime]  # Those that it locked, the longest first.
    saved_j: float
    saved_error_j: float
    slowdown_pct: float | None
    slowdown_error_pct: float | None
    host_cost_j: float | None
    reference_mhz: float | None
    reference_w: float | None
    curve: list[TriedClock]  # Of the kind of work that lasted longest, from the highest clock down.
    best_mhz: int | None
    fixed_mhz: int | None


@dataclass(frozen=True)
class GovernorReport:
    """The savings, slowdowns and costs are estimates. An error is at about 95 %."""

    partial: bool  # The figures lack a node, or the end of a node's time.
    partial_nodes: list[str]  # Those of them whose names are known.
    bound_pct: float | None = None
    saved_j: float | None = None  # By the GPUs, for the same work. It can be negative.
    saved_error_j: float | None = None
    saved_pct: float | None = None  # Of what the GPUs would have drawn.
    saved_error_pct: float | None = None
    slowdown_pct: float | None = None  # That of the worst node.
    slowdown_error_pct: float | None = None
    host_cost_j: float | None = None  # What the hosts drew in the added time.
    main_state: str | None = None  # The one in which most time went.
    fixed_mhz: int | None = None
    fixed_line: str | None = None
    fixed_withheld: str | None = None  # Why there is no fixed clock.
    nodes: list[NodeGovernor] = field(default_factory=list)  # With a receipt; the worst is first.
