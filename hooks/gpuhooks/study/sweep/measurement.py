"""One run of a study, whether it comes from a record or from a row of a table."""

from __future__ import annotations

from dataclasses import dataclass, field

from gpuhooks.records.sweep import WARM_UP, Point


@dataclass
class Measurement:
    point: Point
    source: str  # such as "job 4242" or "line 7"
    job_id: str | None = None
    repeat: int | None = None  # From 1. A table does not tell, and a warm-up run has 0.
    started_at: float | None = None
    time_s: float | None = None
    energy_j: float | None = None  # Of its GPUs alone.
    energy_error_j: float | None = None  # Only a phase has one.
    host_energy_j: float | None = None  # Only if it is known for all its nodes and all its time.
    host_energy_error_j: float | None = None
    host_energy_source: str | None = None
    host_energy_covers: str | None = None
    observed_clock_mhz: float | None = None
    node_count: int = 1
    nodes: list[str] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)  # As findings name them, such as n1:0.
    gpu_uuids: list[str] = field(default_factory=list)
    gpu_models: list[str] = field(default_factory=list)  # Each name once.
    energy_covers: list[str] = field(default_factory=list)  # board | module, each once
    metrics: dict[str, float] = field(default_factory=dict)
    # The metrics that are rates, each with the GPUs' mean power over the time that it is of.
    rate_watts: dict[str, float | None] = field(default_factory=dict)
    windows: dict[str, tuple[float, float]] = field(default_factory=dict)  # When it had each node.
    unswept: dict[str, str] = field(default_factory=dict)  # Such as {"power limit": "400 W"}.
    applied: tuple[float | None, ...] = ()  # The clocks that its requests became.
    samples: int = 0
    saw_work: bool = False  # in any sample of any GPU
    busy_s: float = 0.0  # the mean of its GPUs' utilisation, times the whole run's seconds
    sample_s: float = 0.0  # between two samples
    replaced: int = 0  # How many earlier jobs were run in its place.
    steps_unknown: bool = False  # Its record is too old to say whether a step failed.
    estimate: bool = False
    simulated: bool = False
    waiting: bool = False  # not submitted, queued or running
    spoiled: list[str] = field(default_factory=list)  # why it can't be trusted
    group: dict[str, str] = field(default_factory=dict)  # which of a table's experiments it is of

    @property
    def is_warm_up(self) -> bool:
        return self.repeat == WARM_UP
