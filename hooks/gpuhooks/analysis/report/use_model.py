"""The parts of a JobReport that set what a job used against what it was given.

As in model.py, a field is its key in the JSON, and None means unknown.
"""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Efficiency:
    """Amounts are sums over the nodes that have a record. Percentages are of what was measured."""

    cpus: int | None = None
    cpu_s: float | None = None
    cpu_pct: float | None = None
    memory_limit_mib: int | None = None
    memory_peak_mib: int | None = None  # Sampled, and without the page cache.
    gpu_util_pct: float | None = None
    gpu_memory_pct: float | None = None  # The mean of each GPU's peak against its capacity.
    quiet_pct: float | None = None
    time_limit_s: int | None = None
    memory_pct: float | None = None
    elapsed_s: float | None = None  # What counts against the limit, so without time suspended.
    time_pct: float | None = None


@dataclass(frozen=True)
class HostReport:
    """The job's CPUs and memory on one node."""

    node: str
    cpus: int | None = None
    cpu_s: float | None = None
    cpu_pct: float | None = None
    cpu_source: str | None = None  # cgroup | processes
    memory_limit_mib: int | None = None
    memory_peak_mib: int | None = None  # Sampled, and without the page cache: a lower bound.
    memory_upper_mib: int | None = None  # The kernel's own peak, with the page cache.
    memory_pct: float | None = None
    memory_source: str | None = None  # cgroup | processes
    oom_kills: int | None = None
    # Means of cpus_busy and memory_mib. Point i begins i steps after the node's Prolog.
    series: dict[str, list[float | None]] = field(default_factory=dict)
    series_step_s: dict[str, float] = field(default_factory=dict)
    # The job's part of what the node drew outside its GPUs. All are None where it has no meter.
    energy_j: float | None = None
    energy_source: str | None = None  # cray | acpi | grace | rapl
    energy_covers: str | None = None  # node | cpus+memory | cpus
    energy_share: float | None = None  # The job's part of the node's CPUs.
    energy_missing_s: float | None = None  # Of the job's time, which the energy leaves out.
    energy_problem: str | None = None  # Why the energy is unknown.

    @property
    def has_a_higher_bound(self) -> bool:
        """Whether the kernel's peak is far enough above the sampled one to be worth showing."""
        if self.memory_peak_mib is None or self.memory_upper_mib is None:
            return False
        return self.memory_upper_mib > 1.1 * self.memory_peak_mib + 64


@dataclass(frozen=True)
class TimeSplit:
    """Where a GPU's measured time went. A job's is the mean over its GPUs."""

    start_up_s: float
    work_s: float
    pauses_s: float
    tail_s: float
    unused_s: float = 0.0  # Of GPUs that never worked.

    @property
    def total_s(self) -> float:
        return self.start_up_s + self.work_s + self.pauses_s + self.tail_s + self.unused_s


@dataclass(frozen=True)
class Speed:
    """How hard and how fast the GPUs ran. These are means over the time in which they worked."""

    sm_active_pct: float | None = None
    tensor_active_pct: float | None = None
    dram_active_pct: float | None = None
    clock_mhz: float | None = None  # The mean under load, or else the highest seen.
    clock_max_mhz: float | None = None
    power_limit_w: float | None = None  # The lowest in force on any of them, at any time.
    power_default_w: float | None = None
    power_capped_pct: float | None = None
    reasons: list[str] = field(default_factory=list)  # What held them back, in sentences.


@dataclass(frozen=True)
class Suggestion:
    resource: str  # gpus | cpus | memory | time, or clock in a governor's receipt
    line: str  # As it goes into the job script: #SBATCH --mem=40G
    reason: str


@dataclass(frozen=True)
class NextTime:
    lines: list[Suggestion] = field(default_factory=list)
    withheld: dict[str, str] = field(default_factory=dict)  # Why a resource has no line.


@dataclass(frozen=True)
class ProcessGroup:
    """The job's processes of one name, on all its nodes."""

    name: str
    count: int
    nodes: list[str]
    gpus: list[str]  # Each is a GpuReport's `place`.
    gpu_memory_peak_mib: int | None  # Of the largest.
    gpu_util_mean_pct: float | None  # Over those that were on a GPU.
    cpu_s: float  # Of all together.
    rss_peak_mib: int  # Of the largest, since forked processes share pages.


@dataclass(frozen=True)
class Cost:
    """At the site's factors for the time of the job."""

    amount: float | None  # This and `co2_kg` are of the GPUs' energy.
    currency: str | None
    co2_kg: float | None
    host_amount: float | None = None
    host_co2_kg: float | None = None
