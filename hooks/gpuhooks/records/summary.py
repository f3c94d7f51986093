"""summary.json: one job's attempt on one node. A key added later must have a default."""

from __future__ import annotations

from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.totals import Totals
from gpuhooks.system.data import dataclass, field

FORMAT = 1
RUNNING, COMPLETE, INCOMPLETE = "running", "complete", "incomplete"
# Whose word a setting is. Of those that have a value for it, the first in PRECEDENCE decides.
DEFAULT, BASELINE, JOB, HAND, CEILING = "default", "baseline", "job", "hand", "ceiling"
GOVERNOR = "governor"
PRECEDENCE = (CEILING, HAND, GOVERNOR, JOB, BASELINE)
ACTIVITY = "activity"  # how a meter is split between the GPUs that share it
CAP, CONFIG = "cap", "config"  # where a ceiling comes from


@dataclass
class Applied:
    min_mhz: int | None = None
    max_mhz: int | None = None
    watts: float | None = None
    mode: str | None = None  # the compute mode; or `auto`, for a clock in that range
    enforced_watts: float | None = None  # if the GPU was held to less, as by its BMC


@dataclass
class Setting:
    requested: str
    source: str  # option | comment | profile | default
    applied: Applied | None = None
    method: str | None = None  # the driver's control that was used
    error: str | None = None
    restore: str | None = None  # pending | done | failed; None if nothing was set


@dataclass
class InForce:
    """Our settings on a GPU, from one moment until the next entry. None: we had not set it."""

    at_s: float  # since the Prolog
    source: str  # the highest of `sources`, or `default` if there is none
    clock_mhz: int | None = None  # the top of its range
    clock_min_mhz: int | None = None
    mem_clock_mhz: int | None = None
    mem_clock_min_mhz: int | None = None
    power_w: float | None = None
    compute_mode: str | None = None
    sources: dict[str, str] = field(default_factory=dict)  # by setting
    ceiling_w: float | None = None  # also where a lower limit was in force
    ceiling_by: str | None = None  # cap | config


@dataclass
class Energy:
    joules: float
    method: str  # counter | integrated
    scope: str  # device | share
    integrated_j: float | None = None  # the cross-check, for the whole device
    counter_j: float | None = None
    # For a share. Summed over a GPU's jobs, these and their `joules` come to its meter.
    idle_j: float | None = None
    unattributed_j: float | None = None
    split: str | None = None  # use | grant | mixed; or activity, of a meter that GPUs share
    missing_s: float = 0.0  # of the job's time, which the joules leave out
    covers: str = "board"  # or `module`, which has the CPU too


@dataclass
class GpuRecord:
    uuid: str
    name: str
    nvml_index: int
    minor: int | None = None
    slurm_positions: list[int] = field(default_factory=list)
    mig_uuids: list[str] = field(default_factory=list)
    mig_share: float | None = None  # its slices' part of the GPU's memory
    memory_total_mib: int | None = None
    power_default_w: float | None = None
    energy_covers: str = "board"  # what its counter measures
    captured: bool = True
    withheld: bool = False  # the site hides it from the job's tasks
    jobs_at_start: int = 1  # on this GPU, with this one
    settings: dict[str, Setting] = field(default_factory=dict)
    energy_start_mj: int | None = None
    energy_end_mj: int | None = None
    energy: Energy | None = None
    driver_version: str | None = None
    vbios_version: str | None = None
    # The policy in force.
    mode: str | None = None
    rule: int | None = None  # position in the config's rules, from 1
    baseline: str | None = None
    timeline: list[InForce] = field(default_factory=list)  # empty in a record of version 0.1
    vendor: str = "nvidia"  # version 0.1 wrote no such key, and knew no other
    shareable: bool = False  # it may be offered as shards, and only Slurm knows the job's number
    # Why it is not known which GPU this is. `uuid` is then only a key, such as `slurm-3`, and
    # `nvml_index` is Slurm's position.
    unidentified: str | None = None
    late_start_s: float = 0  # since the record's start, if it or its counter answered only then
    late_end_s: float = 0  # since the record's end, if its counter answered only then
    ailments: list[str] = field(default_factory=list)  # what made it sick, as its Epilog found
    sm_clock_max_mhz: int | None = None  # not in a record before 0.4
    # The profile behind each value, by its source and setting, as in `job clock`. None before 0.4.
    profiles: dict[str, str] | None = None
    # All the GPUs behind its meter, if it shares one. Its counter is then an even part of theirs,
    # and its power limits are the whole group's.
    power_group: list[str] = field(default_factory=list)


@dataclass
class Note:
    time: float
    kind: str  # a finding's kind
    message: str


@dataclass
class Summary:
    FORMAT = FORMAT

    format: int
    job_id: str
    attempt: int
    node: str
    uid: int
    gid: int
    user: str
    started_at: float  # Unix time
    started_boot_s: float  # CLOCK_BOOTTIME: durations don't follow a stepping wall clock
    boot_id: str | None = None
    cluster: str | None = None
    partition: str | None = None
    account: str | None = None
    nodelist: str | None = None
    node_count: int = 1
    # These four are copied from `slurm`. In a record of 0.1 or 0.2 they are the job's own word.
    name: str | None = None
    array_job_id: str | None = None
    array_task_id: str | None = None
    shards: str | None = None
    array_task_count: str | None = None  # only in a record of 0.1 or 0.2, like `ended_by`
    mps_pct: int | None = None  # what gres/mps granted
    config_path: str | None = None
    config_sha256: str | None = None
    simulated: bool = False
    interval_s: float = 1.0
    state: str = RUNNING
    duration_s: float | None = None
    exit_code: int | None = None
    exit_signal: int | None = None
    ended_by: str | None = None
    notices: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    gpus: list[GpuRecord] = field(default_factory=list)
    totals: Totals | None = None
    prolog_s: float = 0  # from the record's start until the sampler could take the job up
    slurm: SlurmFacts | None = None  # it has a file of its own, which may be newer

    def has_whole_meter(self, gpu: GpuRecord) -> bool:
        """Whether the job has every GPU behind this one's meter."""
        return {its.uuid for its in self.gpus}.issuperset(gpu.power_group)

    def learn(self, facts: SlurmFacts) -> None:
        self.slurm, self.name = facts, facts.name
        self.array_job_id, self.array_task_id = facts.array_job_id, facts.array_task_id
        if facts.shards is not None:
            self.shards = str(facts.shards) if facts.shards else None
