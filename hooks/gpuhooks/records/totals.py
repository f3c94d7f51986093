"""totals.json: the sampler's running totals, whose size does not grow with the job's length."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional

SERIES_LENGTH = 64


def gap_limit_s(interval_s: float) -> float:
    """Rows further apart than this have a gap between them."""
    return max(2.5 * interval_s, interval_s + 2)


@dataclass
class Stat:
    sum: float = 0.0
    weight: float = 0.0
    peak: Optional[float] = None

    def add(self, value: float, weight: float = 1) -> None:
        self.sum += value * weight
        self.weight += weight
        self.peak = value if self.peak is None else max(self.peak, value)

    @property
    def mean(self) -> float | None:
        return self.sum / self.weight if self.weight else None


@dataclass
class Series:
    """Means over equal stretches of the job. When it is full, neighbours merge."""

    width_s: float
    sums: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def add(self, elapsed_s: float, value: float) -> None:
        while elapsed_s >= self.width_s * SERIES_LENGTH:
            self.width_s *= 2
            self.sums = [sum(self.sums[at : at + 2]) for at in range(0, len(self.sums), 2)]
            self.counts = [sum(self.counts[at : at + 2]) for at in range(0, len(self.counts), 2)]
        at = int(elapsed_s / self.width_s)
        self.sums += [0.0] * (at + 1 - len(self.sums))
        self.counts += [0] * (at + 1 - len(self.counts))
        self.sums[at] += value
        self.counts[at] += 1

    def means(self) -> list[float | None]:
        return [total / count if count else None for total, count in zip(self.sums, self.counts)]


@dataclass
class GpuTotals:
    """Times are seconds since the Prolog."""

    samples: int = 0
    last_s: float = 0.0
    stats: dict[str, Stat] = field(default_factory=dict)  # by column of samples.csv
    series: dict[str, Series] = field(default_factory=dict)
    gap_s: float = 0.0
    measured_s: float = 0.0  # in which it is known whether the job worked on this GPU
    wasted_s: float = 0.0  # the part of that in which it did not
    part: Stat = field(default_factory=Stat)  # 1 / the number of jobs on it, over time

    last_power_w: Optional[float] = None
    integrated_j: float = 0.0
    integrated_s: float = 0.0
    share_j: float = 0.0  # this job's part of integrated_j
    shared_s: float = 0.0
    counter_mj: Optional[int] = None
    integrated_j_at_counter: float = 0.0
    counter_resets: int = 0

    throttled: dict[str, int] = field(default_factory=dict)  # samples, by cause
    drifted: dict[str, int] = field(default_factory=dict)  # samples, by setting
    foreign_samples: int = 0
    unseen_pids: bool = False  # the driver named a PID that /proc does not have
    errors: list[str] = field(default_factory=list)
    failing: bool = False  # the last attempt to read it gave nothing


@dataclass
class ProcessTotals:
    pid: int
    user: str
    name: str
    first_s: float
    last_s: float
    cpu_s: float = 0.0
    rss_peak_mib: int = 0
    gpus: list[str] = field(default_factory=list)
    gpu_memory_peak_mib: Optional[int] = None  # over all its GPUs at once
    gpu_util: Stat = field(default_factory=Stat)
    gpu_util_s: Optional[float] = None  # when that was last read
    command_line: Optional[str] = None
    # At last_s, for `gpuhooks ps`.
    cpu_pct: Optional[float] = None
    rss_mib: int = 0
    gpu_memory_mib: dict[str, Optional[int]] = field(default_factory=dict)
    gpu_util_pct: Optional[float] = None


@dataclass
class Totals:
    format: int
    elapsed_s: float = 0.0
    gpus: dict[str, GpuTotals] = field(default_factory=dict)
    processes: dict[str, ProcessTotals] = field(default_factory=dict)  # by "PID.start time"
    attribution: Optional[str] = None  # cgroup | descent
    process_limit_reached: bool = False
    thinned: bool = False
    rows_lost: int = 0
    sampler_restarts: int = 0
