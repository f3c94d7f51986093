"""One run of a study, whether it comes from a record or from a row of a table."""

from __future__ import annotations

from dataclasses import dataclass, field

from gpuhooks.records.sweep import Point


@dataclass
class Measurement:
    point: Point
    source: str  # such as "job 4242" or "line 7"
    job_id: str | None = None
    time_s: float | None = None
    energy_j: float | None = None
    observed_clock_mhz: float | None = None
    node_count: int = 1
    nodes: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    added_up: set[str] = field(default_factory=set)  # metrics of several marks, which are no rates
    estimate: bool = False
    simulated: bool = False
    waiting: bool = False  # not submitted, queued or running
    spoiled: list[str] = field(default_factory=list)  # why it can't be trusted
    group: dict[str, str] = field(default_factory=dict)  # which of a table's experiments it is of
