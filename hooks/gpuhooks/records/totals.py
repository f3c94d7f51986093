"""totals.json: the sampler's running totals, whose size does not grow with the job's length."""

from __future__ import annotations

from gpuhooks.records.governor import Receipt
from gpuhooks.records.gpu_totals import GpuTotals, Series, Stat
from gpuhooks.system.data import dataclass, field

SAVE_EVERY_S = 10.0  # at most, or one interval, where metrics or the idle helper read it
ROUND_S = 20.0  # at most, between any job's saves, and between its node's writes to the archive
COARSE_S = 10.0  # RAPL is shown only as whole watts over at least this long.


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
    gpu_memory_peak_mib: int | None = None  # over all its GPUs at once
    gpu_util: Stat = field(default_factory=Stat)
    gpu_util_s: float | None = None  # when that was last read
    gpu_util_missed: bool = False  # its GPU has since done work that may have been its own
    command_line: str | None = None
    # At last_s.
    cpu_pct: float | None = None
    rss_mib: int = 0
    gpu_memory_mib: dict[str, int | None] = field(default_factory=dict)
    gpu_util_pct: float | None = None


@dataclass
class FoldedProcesses:
    """Ended processes of one name, which had no GPU and for which the record has no more room."""

    count: int = 0
    cpu_s: float = 0.0
    rss_peak_mib: int = 0  # of any one


@dataclass
class ProcessSums:
    """A node's processes of one name: either those that were on a GPU, or those that were not."""

    name: str
    count: int
    cpu_s: float
    rss_peak_mib: int  # of any one, like the GPU memory
    first_cpu_s: float = 0.0  # of the one that a report lists first
    gpus: list[str] = field(default_factory=list)
    gpu_memory_peak_mib: int | None = None
    util_sum_pct: float = 0.0  # of the means that are known
    util_count: int = 0


@dataclass
class Pace:
    seconds: float  # for which a process was seen
    cpus: float  # that it kept busy


@dataclass
class ProcessDigest:
    groups: list[ProcessSums]
    busiest: list[Pace]  # each process of a second or more that was busier than all longer ones


@dataclass
class HostTotals:
    """The job's CPUs and host memory on this node. None means unknown."""

    cpus: int | None = None  # that it was given here, counted as Slurm does
    node_cpus: int | None = None
    cpu_s: float | None = None  # with that of its ended processes
    cpu_source: str | None = None  # cgroup | processes
    memory_limit_mib: int | None = None
    memory_peak_mib: int | None = None  # sampled, and without page cache, so a lower bound
    memory_upper_mib: int | None = None  # the kernel's own peak, which has the page cache
    memory_with_cache_peak_mib: int | None = None  # sampled. If the kernel's is higher, that spiked
    memory_source: str | None = None  # cgroup | processes
    oom_kills: int = 0
    series: dict[str, Series] = field(default_factory=dict)  # cpus_busy, memory_mib
    busy_s: dict[int, float] = field(default_factory=dict)  # by the CPUs in use, rounded up
    memory_readings: int = 0
    unmeasured_s: float = 0.0  # in gaps between readings, as when no sampler ran
    cpu_lost_s: float = 0.0  # those gaps in which a step ended, and took its CPU time with it
    last_s: float = 0.0
    # At last_s.
    cpus_busy: float | None = None
    memory_mib: int | None = None
    runnable: int = 0  # processes that ran or waited for a CPU, at the last tick
    # What the counters showed then. The next reading goes on from these, also in another sampler.
    cgroups: dict[str, str] = field(default_factory=dict)  # a file of each, by what it counts
    cpu_inode: int | None = None
    cpu_counter_s: float = 0.0
    stepd_counters_s: dict[int, float] = field(default_factory=dict)  # by inode, like the next
    oom_counters: dict[int, int] = field(default_factory=dict)


@dataclass
class MeterTotals:
    """What the whole node drew besides its GPUs. Users read this, so it has no raw reading."""

    source: str  # cray | acpi | grace | rapl
    covers: str  # node | cpus+memory | cpus
    has_cpus: bool = True  # which a GPU's counter has too, if that covers a module
    node_cpus: int | None = None  # counted in the same way as the job's
    joules: float = 0.0  # from `from_s` to `until_s`, which are equal until there are any
    from_s: float = 0.0  # since the job's Prolog
    until_s: float = 0.0
    # These are means over the sampler's windows.
    first_w: int = 0
    last_w: int = 0
    least_w: int = 0
    most_w: int = 0
    series: Series | None = None
    problem: str | None = None  # why a stretch is unknown, and with it the total
    last_error: str | None = None  # why the latest reading failed


@dataclass
class Recent:
    """How the job has been using one GPU of late."""

    # These are of the last 10 to 30 s. A single reading may fall between two bursts.
    util_pct: float | None = None  # under MIG, which has none, the slices' SM activity
    power_w: float | None = None  # of the whole GPU
    stopped: bool = False  # the job's processes were, for most of that time
    # The part of a GPU that it left unused. A second's weight fades within some minutes.
    unused: Stat = field(default_factory=Stat)


@dataclass
class Totals:
    FORMAT = 1

    format: int
    elapsed_s: float = 0.0
    gpus: dict[str, GpuTotals] = field(default_factory=dict)
    processes: dict[str, ProcessTotals] = field(default_factory=dict)  # by "PID.start time"
    folded: dict[str, FoldedProcesses] = field(default_factory=dict)  # by name; "" has the rest
    attribution: str | None = None  # cgroup | descent
    process_limit_reached: bool = False  # some are neither in `processes` nor in `folded`
    thinned: bool = False
    row_spacing_s: dict[str, float] = field(default_factory=dict)  # by file, if thinned evenly
    rows_lost: int = 0
    sampler_restarts: int = 0
    stopped_s: float = 0.0  # in which all its processes here were stopped or frozen
    host: HostTotals | None = None  # not in a record before 0.4
    recent: dict[str, Recent] = field(default_factory=dict)  # by UUID; not before 0.4
    pids: list[int] | None = None  # of the processes alive at elapsed_s; the same
    governor: Receipt | None = None  # only under gpu-clock=auto
    meter: MeterTotals | None = None  # only where the node has one
    # Only in the file, and in place of `processes` for a reader that did not ask for each of them.
    process_digest: ProcessDigest | None = None

    def quiet_s(self, uuids: list[str]) -> float:
        """For how long all these GPUs are known to have done nothing, up to the last tick."""
        gpus = [self.gpus.get(uuid) or GpuTotals() for uuid in uuids]
        if any(gpu.failing for gpu in gpus):
            return 0
        return min((gpu.quiet.seconds - gpu.quiet_from_s for gpu in gpus), default=0)
