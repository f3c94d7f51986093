"""What the config says, with the default of each key."""

from __future__ import annotations

from gpuhooks.hardware.device import Gpu, Simulation, Timing
from gpuhooks.policy import values
from gpuhooks.policy.filters import ALL, Filter
from gpuhooks.policy.health import Health
from gpuhooks.policy.request import SETTINGS
from gpuhooks.policy.rules import (
    Allow,
    Baseline,
    Match,
    Rule,
    Wishes,
)
from gpuhooks.slurm.job import Job
from gpuhooks.system.data import dataclass, field


@dataclass(frozen=True)
class Paths:
    archive: str | None = None
    spool: str | None = None
    log: str | None = None
    ledger: str | None = None
    textfile: str | None = None
    dcgm_mapping: str | None = None


@dataclass(frozen=True)
class Capture:
    interval_s: float = 1.0
    min_interval_s: float = values.MIN_SAMPLE_S
    devices: Filter = ALL
    command_lines: bool = False
    max_processes: int = 1000
    max_bytes: int = 256 << 20
    orphan_check_s: float = 300.0
    gpm: bool = True


@dataclass(frozen=True)
class HostEnergy:
    enabled: bool = True
    # The nodes whose ACPI meter the site vouches for. Only it knows whether that has the GPUs.
    acpi_with_gpus: Match | None = None
    acpi_without_gpus: Match | None = None

    def acpi_meter_of(self, node: str) -> str | None:
        """None also for a node that is in both lists."""
        named = {"with_gpus": self.acpi_with_gpus, "without_gpus": self.acpi_without_gpus}
        found = [word for word, match in named.items() if match and match.fits_node(node)]
        return found[0] if len(found) == 1 else None


@dataclass(frozen=True)
class Mps:
    gres: bool = True  # whether jobs with gres/mps get a daemon
    compute_mode: str = "exclusive"  # or "leave"


@dataclass(frozen=True)
class Idle:
    warn_after_s: float | None = None
    cancel_after_s: float | None = None
    exempt: tuple[Match, ...] = ()
    warn_unused_after_s: float | None = None  # for which most of a job's GPUs were quiet


# Each value after the day from which it holds, in order. An undated one has "" for its day.
Factor = tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Usage:
    price_per_kwh: Factor = ()
    currency: str = ""
    co2_g_per_kwh: Factor = ()


@dataclass(frozen=True)
class Retention:
    max_age_s: float = 90 * 86400.0
    max_bytes: int = 10 << 30


@dataclass(frozen=True)
class Simulate:
    gpus: str
    minors: list[int] | None = None
    timing: Timing | None = None
    persistence: bool = True
    meter: str | None = None  # of its host
    nodes: dict[str, Simulate] = field(default_factory=dict)  # those that have other GPUs

    def at(self, folder: str, node: str) -> Simulation:
        if node in self.nodes:
            return self.nodes[node].at(folder, node)
        return Simulation(folder, node, self.gpus, self.minors, self.timing, self.persistence)


@dataclass(frozen=True)
class Config:
    """With no arguments, the config of a node that has no file."""

    path: str | None = None
    sha256: str | None = field(default=None, compare=False)  # of the file
    crc32: int | None = field(default=None, compare=False)  # for the sampler, which lacks hashlib
    mode: str = "observe"
    deadline_s: float = 60.0
    drain_unrestored: bool | None = None  # None: as for any sick GPU
    kill_leftovers: bool = False
    summary: str = "always"
    admin_group: str | None = None
    governor_window_s: float = 5.0
    sacct: bool = False  # accounting.sacct
    paths: Paths = Paths()
    capture: Capture = Capture()
    host_energy: HostEnergy = HostEnergy()
    retention: Retention = Retention()
    mps: Mps = Mps()
    idle: Idle = Idle()
    usage: Usage = Usage()
    simulate: Simulate | None = None
    filters: dict[str, Filter] = field(default_factory=dict)  # names are in lower case
    profiles: dict[str, Wishes] = field(default_factory=dict)
    baseline: tuple[Baseline, ...] = ()
    rules: tuple[Rule, ...] = ()
    ceiling: tuple[Baseline, ...] = ()  # each sets only the power
    health: Health = field(default_factory=Health)

    @property
    def matches_groups(self) -> bool:
        matches = (*(rule.match for rule in self.rules), *self.idle.exempt)
        return any("group" in match.job for match in matches)

    def needs_qos_of(self, job: Job) -> bool:
        """Whether a rule may turn on a QOS that Slurm has not passed, as before 26.05."""
        if job.qos is not None or job.runner_pid or self.all_off:
            return False
        for rule in self.rules:
            missed = rule.match.misses(job, groups=())
            if set(missed) - {"group"} == {"qos"}:
                return True
            if not missed and rule.match.devices is None:
                break
        return False

    def mode_under(self, rule: Rule | None) -> str:
        return rule.mode if rule and rule.mode and not self.all_off else self.mode

    @property
    def may_enforce(self) -> bool:
        return "enforce" in (self.mode, *map(self.mode_under, self.rules))

    def may_enforce_on(self, node: str) -> bool:
        """For some job, on some GPU."""
        for rule in self.rules:
            if rule.match.fits_node(node):
                if self.mode_under(rule) == "enforce":
                    return True
                if not rule.match.job and rule.match.devices is None:
                    return False
        return self.mode == "enforce"

    def may_enforce_for(self, job: Job) -> bool:
        """Whatever its GPUs, its user's groups and an unknown QOS turn out to be."""
        unknown = {"group"} if job.qos is not None else {"group", "qos"}
        for rule in self.rules:
            missed = rule.match.misses(job, groups=())
            if unknown.issuperset(missed) and self.mode_under(rule) == "enforce":
                return True
            if not missed and rule.match.devices is None:
                return False
        return self.mode == "enforce"

    def ceiling_of(self, gpu: Gpu, node: str) -> values.Power | None:
        entries = (e for e in self.ceiling if e.match.fits_node(node) and e.match.fits_gpu(gpu))
        power = next((entry.settings["power"].value for entry in entries), None)
        return power if isinstance(power, values.Power) else None

    @property
    def is_given(self) -> bool:
        """Whether this is the admin's word. A file that is missing may be on its way back."""
        return self.path is not None or self.all_off

    @property
    def all_off(self) -> bool:
        """The top-level `off` outranks every rule."""
        return self.mode == "off"


def permissive() -> Config:
    """For `gpuhooks run` with no file, where there is no site to protect."""
    everything = Allow(settings=dict.fromkeys(SETTINGS), mps=True)
    return Config(mode="enforce", rules=(Rule(1, allow=everything),))
