"""summary.json: one job's attempt on one node. A key added later must have a default."""

from __future__ import annotations

from typing import Optional

from gpuhooks.records.totals import Totals
from gpuhooks.system.data import dataclass, field

FORMAT = 1
RUNNING, COMPLETE, INCOMPLETE = "running", "complete", "incomplete"


@dataclass
class Applied:
    min_mhz: Optional[int] = None
    max_mhz: Optional[int] = None
    watts: Optional[float] = None
    mode: Optional[str] = None


@dataclass
class Setting:
    requested: str
    source: str  # option | comment | profile | default
    applied: Optional[Applied] = None
    method: Optional[str] = None  # the driver's control that was used
    error: Optional[str] = None
    restore: Optional[str] = None  # pending | done | failed; None if nothing was set


@dataclass
class InForce:
    """Our settings on a GPU, from one moment until the next entry. None: we had not set it."""

    at_s: float  # since the Prolog
    source: str  # the highest of `sources`, or `default` if there is none
    clock_mhz: Optional[int] = None  # the top of its range
    clock_min_mhz: Optional[int] = None
    mem_clock_mhz: Optional[int] = None
    mem_clock_min_mhz: Optional[int] = None
    power_w: Optional[float] = None
    compute_mode: Optional[str] = None
    sources: dict[str, str] = field(default_factory=dict)  # by setting: job | baseline


@dataclass
class Energy:
    joules: float
    method: str  # counter | integrated
    scope: str  # device | share
    integrated_j: Optional[float] = None  # the cross-check, for the whole device
    counter_j: Optional[float] = None
    # For a share. Summed over a GPU's jobs, these and their `joules` come to its meter.
    idle_j: Optional[float] = None
    unattributed_j: Optional[float] = None
    split: Optional[str] = None  # use | grant | mixed


@dataclass
class GpuRecord:
    uuid: str
    name: str
    nvml_index: int
    minor: Optional[int] = None
    slurm_positions: list[int] = field(default_factory=list)
    mig_uuids: list[str] = field(default_factory=list)
    mig_share: Optional[float] = None  # its slices' part of the GPU's memory
    memory_total_mib: Optional[int] = None
    power_default_w: Optional[float] = None
    captured: bool = True
    withheld: bool = False  # the site hides it from the job's tasks
    jobs_at_start: int = 1  # on this GPU, with this one
    settings: dict[str, Setting] = field(default_factory=dict)
    energy_start_mj: Optional[int] = None
    energy_end_mj: Optional[int] = None
    energy: Optional[Energy] = None
    driver_version: Optional[str] = None
    vbios_version: Optional[str] = None
    # The policy in force.
    mode: Optional[str] = None
    rule: Optional[int] = None  # position in the config's rules, from 1
    baseline: Optional[str] = None
    timeline: list[InForce] = field(default_factory=list)  # empty in a record of version 0.1
    vendor: str = "nvidia"  # version 0.1 wrote no such key, and knew no other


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
    boot_id: Optional[str] = None
    cluster: Optional[str] = None
    partition: Optional[str] = None
    account: Optional[str] = None
    nodelist: Optional[str] = None
    node_count: int = 1
    name: Optional[str] = None
    array_job_id: Optional[str] = None
    array_task_id: Optional[str] = None
    array_task_count: Optional[str] = None
    shards: Optional[str] = None  # SLURM_SHARDS_ON_NODE, as its tasks tell it
    mps_pct: Optional[int] = None  # what gres/mps granted
    config_path: Optional[str] = None
    config_sha256: Optional[str] = None
    simulated: bool = False
    interval_s: float = 1.0
    state: str = RUNNING
    duration_s: Optional[float] = None
    exit_code: Optional[int] = None
    exit_signal: Optional[int] = None
    ended_by: Optional[str] = None  # CANCELLED, TIMEOUT and so on; known only for a batch job
    notices: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    gpus: list[GpuRecord] = field(default_factory=list)
    totals: Optional[Totals] = None
