"""The part of totals.json about one GPU."""

from __future__ import annotations

from gpuhooks.system.data import dataclass, field

SERIES_LENGTH = 64
POWER_CAP = "power cap"  # a key of GpuTotals.throttled
QUIET = "quiet_pct"  # a key of GpuTotals.series
HOLDING_MIB = 256  # with less in use, a quiet GPU is idle
START_UP_S, PAUSE_S = 300, 60  # a quiet stretch is long from these, at the start and later
UNDERFED_PCT = 50
FED_PAUSE_S = 10  # a GPU that waits for longer than this is no longer being fed at all
_BLIP_S = 10  # of work, as in making a context or loading a model, does not end the start-up


def gap_limit_s(interval_s: float) -> float:
    """Rows further apart than this have a gap between them."""
    return max(2.5 * interval_s, interval_s + 2)


# Causes of sickness that a job's own totals may show too, and that its report gives once.
NEW_ECC_ERRORS, UNRESTORED = "new uncorrectable ECC errors", "it could not be put back"
LOST, NEEDS_RESET = "the driver has lost it", "it answers only that it needs a reset"


@dataclass
class Stat:
    sum: float = 0.0
    weight: float = 0.0
    peak: float | None = None

    def add(self, value: float, weight: float = 1) -> None:
        self.sum += value * weight
        self.weight += weight
        if self.peak is None or value > self.peak:
            self.peak = value

    def add_all(self, values: list[float]) -> None:
        self.sum += sum(values)
        self.weight += len(values)
        self.peak = max(values) if self.peak is None else max(self.peak, *values)

    def plus(self, other: Stat) -> Stat:
        peak = max((p for p in (self.peak, other.peak) if p is not None), default=None)
        return Stat(self.sum + other.sum, self.weight + other.weight, peak)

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
        if at >= len(self.sums):
            self.sums += [0.0] * (at + 1 - len(self.sums))
            self.counts += [0] * (at + 1 - len(self.counts))
        self.sums[at] += value
        self.counts[at] += 1

    def add_all(self, points: list[tuple[float, float]]) -> None:
        self.add(*points[-1])  # the latest, which makes room for all
        sums, counts, width_s = self.sums, self.counts, self.width_s
        for elapsed_s, value in points[:-1]:
            at = int(elapsed_s / width_s)
            sums[at] += value
            counts[at] += 1

    def means(self) -> list[float | None]:
        return [total / count if count else None for total, count in zip(self.sums, self.counts)]


@dataclass
class Spent:
    seconds: float = 0.0
    joules: float = 0.0

    def add(self, seconds: float, joules: float) -> None:
        self.seconds += seconds
        self.joules += joules


@dataclass
class Quiet:
    """Time with no work, with and without memory held."""

    idle: Spent = field(default_factory=Spent)
    holding: Spent = field(default_factory=Spent)
    memory_peak_mib: int = 0
    cpus_busy: Stat = field(default_factory=Stat)  # the job's, meanwhile; not before 0.4

    @property
    def seconds(self) -> float:
        return self.idle.seconds + self.holding.seconds

    def plus(self, other: Quiet) -> Quiet:
        return Quiet(
            Spent(self.idle.seconds + other.idle.seconds, self.idle.joules + other.idle.joules),
            Spent(
                self.holding.seconds + other.holding.seconds,
                self.holding.joules + other.holding.joules,
            ),
            max(self.memory_peak_mib, other.memory_peak_mib),
            self.cpus_busy.plus(other.cpus_busy),
        )


@dataclass
class Share:
    """A job's joules on a GPU that it has shared, up to the last cut of the counter."""

    alone_j: float = 0.0  # while it had the GPU to itself
    by_use_j: float = 0.0
    by_grant_j: float = 0.0
    idle_j: float = 0.0  # its portion of what was nobody's work
    unattributed_j: float = 0.0  # and of the work of no job
    until_j: float = 0.0  # what the whole GPU had drawn at that cut, since this job began
    # Its fractions of whatever comes after the cut, should there be no other.
    next_own: float = 0.0
    next_idle: float = 0.0
    is_open: bool = False  # other jobs were there at the cut, so those are only by grant

    def catch_up(self, drawn_j: float) -> None:
        more_j, self.until_j = drawn_j - self.until_j, drawn_j
        if self.next_own == 1:
            self.alone_j += more_j
        else:
            self.by_grant_j += more_j * self.next_own
        self.idle_j += more_j * self.next_idle


@dataclass
class ForeignProcess:
    """A process on the GPU that belongs to no job on it."""

    pid: int
    start_ticks: int
    uid: int | None  # None if /proc has no such process
    name: str
    place: str | None = None  # its container, unit or job
    is_hold: bool = False
    memory_peak_mib: int | None = None
    samples: int = 0
    seconds: float = 0.0
    first_s: float = 0.0
    last_s: float = 0.0
    util_peak_pct: float | None = None
    is_zombie: bool = False
    is_older: bool = False  # than the job, so it can't be the job's own container


@dataclass
class Limit:
    """The power limit that the driver enforced, whoever set it, until the next entry."""

    at_s: float
    power_w: float


@dataclass
class GpuTotals:
    """Times are seconds since the Prolog."""

    samples: int = 0
    last_s: float = 0.0
    stats: dict[str, Stat] = field(default_factory=dict)  # by column of samples.csv
    series: dict[str, Series] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)  # at last_s
    memory_total_mib: int | None = None  # of its MIG devices
    first_s: float | None = None
    gap_s: float = 0.0
    measured_s: float = 0.0  # in which it is known whether the job worked on this GPU
    wasted_s: float = 0.0  # the part of that in which it did not
    part: Stat = field(default_factory=Stat)  # 1 / the number of jobs on it, over time
    worked_s: float = 0.0  # in which it did, or may have
    use_pct: Stat = field(default_factory=Stat)  # over the seconds of work; not before 0.4
    quiet: Quiet = field(default_factory=Quiet)  # since it last worked
    held_mib: Stat = field(default_factory=Stat)  # by the job's own processes, when quiet
    quiet_from_s: float = 0.0  # how much of that lies before a gap
    long_quiet: Quiet = field(default_factory=Quiet)  # earlier stretches that were long
    short_quiet: Quiet = field(default_factory=Quiet)  # the other earlier ones; not before 0.4
    longest_quiet_s: float = 0.0
    start_up_s: float = 0.0  # before it first worked
    shallow: Spent = field(default_factory=Spent)
    cpu_bound: Spent = field(default_factory=Spent)  # underfed, while one process filled a core
    # While it was being fed, but under half busy. These three are not in a record before 0.4.
    underfed: Spent = field(default_factory=Spent)
    underfed_cpus_busy: Stat = field(default_factory=Stat)
    underfed_runnable: Stat = field(default_factory=Stat)  # processes that ran, or wanted to

    last_power_w: float | None = None
    least_power_w: float | None = None
    power_is_mean: bool = False  # over the last second, and not of one instant
    module_power_w: Stat = field(default_factory=Stat)
    # Where GPUs share a meter: its own power over an even part of theirs, weighted by that part.
    meter_part: Stat = field(default_factory=Stat)
    energy_covers: str | None = None
    limits: list[Limit] = field(default_factory=list)
    integrated_j: float = 0.0
    integrated_s: float = 0.0
    share: Share | None = None
    counter_start_mj: int | None = None  # at first_s, if the Prolog had no reading
    counter_mj: int | None = None
    counter_s: float = 0.0  # when that was read
    integrated_j_at_counter: float = 0.0
    counter_resets: int = 0
    counter_leaps: int = 0

    throttled: dict[str, int] = field(default_factory=dict)  # samples, by cause
    drifted: dict[str, int] = field(default_factory=dict)  # samples, by setting
    foreign_samples: int = 0
    strangers: list[ForeignProcess] = field(default_factory=list)
    xids: dict[int, int] = field(default_factory=dict)  # how many of each, in the order of coming
    shared_xids: list[int] = field(default_factory=list)  # that came with others on the GPU
    ecc_errors: int = 0  # uncorrected
    ailments: list[str] = field(default_factory=list)  # the causes for which it was sick
    unseen_pids: bool = False  # the driver named a PID that /proc does not have
    errors: list[str] = field(default_factory=list)
    lost: bool = False  # one of those says that it was off the bus, or needed a reset
    failing: bool = False  # the last attempt to read it gave nothing
    last_error: str | None = None  # if the last two attempts gave one

    @property
    def mean_power_w(self) -> float | None:
        return self.integrated_j / self.integrated_s if self.integrated_s else self.last_power_w

    def end_quiet(self) -> None:
        is_starting = self.worked_s < _BLIP_S
        if self.quiet.seconds >= (START_UP_S if is_starting else PAUSE_S):
            self.long_quiet = self.long_quiet.plus(self.quiet)
            self.longest_quiet_s = max(self.longest_quiet_s, self.quiet.seconds)
        else:
            self.short_quiet = self.short_quiet.plus(self.quiet)
        self.start_up_s += self.quiet.seconds if is_starting else 0
        self.quiet, self.quiet_from_s = Quiet(), 0

    @property
    def util_mean_pct(self) -> float | None:
        """A sharer's own may be known only at rest, as under MPS, and is then unknown."""
        pct = self.stats.get("util_pct", Stat()).mean
        return None if self.share and not pct and self.worked_s > 0.1 * self.last_s else pct
