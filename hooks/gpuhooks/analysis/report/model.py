"""The report of a job, from which the text, the JSON, the HTML and sweeps are all made.

A field has the name and the place of its key in `gpuhooks report --json`. None means unknown.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypedDict

from gpuhooks.analysis.json_form import JsonObject, fields_of
from gpuhooks.analysis.report.governor_model import GovernorReport
from gpuhooks.analysis.report.use_model import (
    Cost,
    Efficiency,
    HostReport,
    NextTime,
    ProcessGroup,
    Speed,
    TimeSplit,
)
from gpuhooks.records.summary import CEILING, GOVERNOR

FORMAT = 1
RECORDS, ACCOUNTING = "records", "accounting"  # What a report was made from.


@dataclass(frozen=True)
class AppliedValue:
    """A clock has the two frequencies, a power limit the watts, and a compute mode the mode.

    A clock with the mode `auto` is not locked: the governor may choose between the two.
    """

    min_mhz: int | None
    max_mhz: int | None
    watts: float | None
    mode: str | None
    enforced_watts: float | None  # If the GPU was held to less as the job began.

    def to_dict(self) -> JsonObject:
        return {name: value for name, value in fields_of(self).items() if value is not None}


@dataclass(frozen=True)
class SettingReport:
    requested: str
    source: str  # option | comment | profile | default
    applied: AppliedValue | None
    method: str | None
    error: str | None
    restore: str | None  # pending | done | failed; None if nothing was set


@dataclass(frozen=True)
class TimelineEntry:
    """What gpuhooks had set on a GPU, until the next entry. None means that it had not set that."""

    at_s: float  # Seconds since the node's Prolog.
    source: str  # ceiling | hand | governor | job | baseline | default: the highest of `sources`
    clock_mhz: int | None
    clock_min_mhz: int | None
    mem_clock_mhz: int | None
    mem_clock_min_mhz: int | None
    power_w: float | None
    compute_mode: str | None
    sources: dict[str, str]  # By setting.
    ceiling_w: float | None  # Also where a lower limit was in force.
    ceiling_by: str | None  # cap | config


@dataclass(frozen=True)
class LimitEntry:
    """The power limit that the driver enforced, whoever set it, until the next entry."""

    at_s: float
    power_w: float


@dataclass(frozen=True)
class GpuReport:
    node: str
    uuid: str
    name: str
    nvml_index: int
    minor: int | None
    mig_uuids: list[str]
    driver_version: str | None
    vbios_version: str | None
    mode: str | None
    rule: int | None
    baseline: str | None
    samples: int
    energy_j: float | None
    energy_method: str | None  # counter | integrated
    energy_scope: str | None  # device | share
    energy_split: str | None  # use | grant | mixed | activity
    energy_idle_j: float | None
    energy_unattributed_j: float | None
    energy_integrated_j: float | None
    energy_missing_s: float | None  # Of the job's time, which the energy leaves out.
    energy_covers: str | None  # board | module
    power_mean_w: float | None
    power_peak_w: float | None
    power_default_w: float | None
    power_capped_pct: float | None
    util_mean_pct: float | None
    sm_active_mean_pct: float | None
    tensor_active_mean_pct: float | None
    dram_active_mean_pct: float | None
    memory_peak_mib: float | None
    memory_total_mib: int | None
    sm_clock_mean_mhz: float | None
    mem_clock_mean_mhz: float | None
    temperature_peak_c: float | None
    settings: dict[str, SettingReport]
    series: dict[str, list[float | None]]  # Means over equal stretches of the job, by column.
    vendor: str
    timeline: list[TimelineEntry]  # It is empty for a record of version 0.1.
    share: float  # The job's part of the GPU.
    power_limits: list[LimitEntry]
    power_held_w: float | None  # The lowest of them, if that is below what gpuhooks expected.
    xids: list[int]  # All that came, also those that need no action.
    unidentified: str | None  # Why it is not known which GPU this was.
    series_step_s: dict[str, float]  # Point i of a series begins i steps after the node's Prolog.
    withheld: bool  # The site hid it from the job's tasks.
    use_pct: float | None  # Its mean utilisation, or the SM activity of its MIG devices.
    memory_pct: float | None  # Its peak against its capacity.
    quiet_pct: float | None
    time_split: TimeSplit | None
    sm_clock_loaded_mhz: float | None  # The mean while it was at least 80 % busy.
    sm_clock_peak_mhz: float | None
    sm_clock_max_mhz: int | None  # The highest that it supports.
    power_limit_w: float | None  # The lowest in force, whoever set it.
    slowed_by: list[str]  # heat | hardware slowdown, if in a tenth of the samples or more
    power_limit_gpus: int = 1  # How many GPUs have its power limit together.

    def to_dict(self) -> JsonObject:
        unknown = {"uuid": None, "nvml_index": None} if self.unidentified else {}
        return {**fields_of(self), "ceiling_w": self.ceiling_w, **unknown}

    @property
    def ceiling_w(self) -> float | None:
        """The lowest limit to which a ceiling held it, at any time."""
        held = (entry.power_w for entry in self.timeline if entry.source == CEILING)
        return min(filter(None, held), default=None)

    @property
    def is_governed(self) -> bool:
        setting = self.settings.get("clock")
        return bool(setting and setting.applied and setting.method == GOVERNOR)

    @property
    def sm_clock_working_mhz(self) -> float | None:
        """The mean over the whole job would have the clock of a GPU at rest in it."""
        return self.sm_clock_loaded_mhz or self.sm_clock_peak_mhz

    @property
    def limit_lowered(self) -> bool:
        return 0 < (self.power_limit_w or 0) < (self.power_default_w or 0) - 0.5

    @property
    def limit_varied(self) -> bool:
        return len(self.power_limits) > 1 or len({entry.power_w for entry in self.timeline}) > 1

    @property
    def place(self) -> str:
        """The GPU as findings name it, such as n1:0."""
        return f"{self.node}:{'?' if self.unidentified else self.nvml_index}"

    @property
    def energy_partial(self) -> bool:
        return self.energy_j is None or bool(self.energy_missing_s)

    @property
    def energy_estimated(self) -> bool:
        return self.energy_method == "integrated" or self.energy_scope == "share"


@dataclass(frozen=True)
class ProcessReport:
    node: str
    pid: int
    user: str
    name: str
    gpus: list[str]  # UUIDs
    gpu_memory_peak_mib: int | None
    gpu_util_mean_pct: float | None
    cpu_s: float
    rss_peak_mib: int
    first_seen_s: float
    last_seen_s: float
    command_line: str | None  # The JSON has this key only where the site records it.

    def to_dict(self) -> JsonObject:
        data = fields_of(self)
        if not self.command_line:
            del data["command_line"]
        return data


class Facts(TypedDict, total=False):
    """What only some kinds of finding have. In the JSON these keys follow the finding's own."""

    memory_mib: int | None  # holding, foreign
    cause: str  # throttled
    setting: str  # drift
    # These three describe a fault or an Xid.
    xid: int
    count: int
    ecc_errors: int
    # The rest describe a foreign process.
    pid: int
    user: str | None
    name: str
    place: str | None
    hold: bool
    first_seen_s: float
    last_seen_s: float
    util_peak_pct: float | None


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    advice: str
    severity: Literal["warning", "note"]
    nodes: list[str]
    gpus: list[str] = field(default_factory=list)  # Each is a GpuReport's `place`.
    duration_s: float | None = None
    gpu_hours: float | None = None
    energy_j: float | None = None
    facts: Facts = field(default_factory=lambda: Facts())

    def to_dict(self) -> JsonObject:
        data = fields_of(self)
        del data["facts"]
        return {**data, **self.facts}


class MissingNodes(Finding):
    """The records of some nodes are not here. In the JSON, this finding's advice comes last."""

    def to_dict(self) -> JsonObject:
        data = super().to_dict()
        data["advice"] = data.pop("advice")
        return data


@dataclass(frozen=True)
class Metric:
    """An amount, such as steps, or a rate, such as images/s. Each has one of the two ratios."""

    value: float  # The sum of an amount's marks, or a rate's mean over time.
    marks: int
    per_joule: float | None  # of an amount
    per_watt: float | None  # of a rate
    kind: Literal["amount", "rate"] = "amount"

    @property
    def is_rate(self) -> bool:
        return self.kind == "rate"

    @property
    def efficiency(self) -> float | None:
        return self.per_watt if self.is_rate else self.per_joule


@dataclass(frozen=True)
class Phase:
    name: str
    started_at: float
    duration_s: float
    spans: list[tuple[float, float]]  # Each is a start and an end, in Unix time.
    stopped: bool
    energy_j: float | None
    energy_estimate: bool  # Its error is over 2 %.
    energy_partial: bool
    power_mean_w: float | None
    sm_clock_mean_mhz: float | None
    metrics: dict[str, Metric]
    energy_error_j: float | None = None  # The truth is within this of `energy_j`, 19 times in 20.
    times: int = 1  # More than its spans, if early ones were folded into windows to make room.
    host_energy_j: float | None = None  # Always an estimate, from means over 10 s or more.
    host_energy_error_j: float | None = None


@dataclass(frozen=True)
class NodeWindow:
    """When a node was part of the job. The nodes of a resized job differ in this."""

    node: str
    started_at: float
    duration_s: float | None
    running: bool
    joined_late: bool
    left_early: bool


@dataclass(frozen=True)
class Attempt:
    """One of the runs of a job that may have been requeued."""

    report: JobReport

    def to_dict(self) -> JsonObject:
        report = self.report
        return {
            "attempt": report.attempt,
            "started_at": report.started_at,
            "duration_s": report.duration_s,
            "energy_j": report.energy_j,
            "exit_code": report.exit_code,
            "exit_signal": report.exit_signal,
            "ended_by": report.ended_by,
            "running": report.running,
            "nodes": list(report.nodes),
            "host_energy_j": report.host_energy_j,
        }


@dataclass(frozen=True)
class JobReport:
    """One run of a job, over all its nodes."""

    cluster: str | None
    job_id: str
    attempt: int
    name: str | None
    array_job_id: str | None
    array_task_id: str | None
    user: str
    partition: str | None
    account: str | None
    simulated: bool
    exit_code: int | None
    exit_signal: int | None
    ended_by: str | None
    interval_s: float | None  # None if the report was made from the accounting.
    config_path: str | None
    config_sha256: str | None
    phases: list[Phase]
    metrics: dict[str, Metric]
    provenance: list[str]
    mark_problems: list[str]
    complete: bool
    running: bool
    started_at: float
    duration_s: float
    nodes: list[str]
    missing_nodes: list[str]
    node_windows: list[NodeWindow]
    energy_j: float | None
    energy_partial: bool
    notices: list[str]
    refusals: list[str]
    gpus: list[GpuReport]
    processes: list[ProcessReport]
    findings: list[Finding]
    # Slurm's own word.
    state: str | None
    steps_failed: bool | None
    qos: str | None
    het_job_id: str | None
    het_job_offset: int | None
    submitted_at: int | None
    time_limit_s: int | None
    elapsed_s: int | None
    suspended_s: float | None
    cpus: int | None
    memory_mib: int | None
    gpu_hours: float  # As the ledger has them.
    source: str  # records | accounting: the summary in Slurm's AdminComment
    age_s: float | None  # Of the oldest node's figures, while the job runs.
    efficiency: Efficiency
    hosts: list[HostReport]
    next_time: NextTime
    time_split: TimeSplit | None
    speed: Speed
    process_groups: list[ProcessGroup]
    cost: Cost | None  # None if the site has set no factor.
    all_clear: bool  # Its GPUs were well used. To have no finding is not enough for that.
    governor: GovernorReport | None  # None without gpu-clock=auto.
    # A list of jobs leaves out the marks and the attempts, and its JSON has no keys for them.
    marks_read: bool
    # The job's part of what its nodes drew outside `energy_j`.
    host_energy_j: float | None = None
    host_energy_source: str | None = None  # cray | acpi | grace | rapl | mixed
    host_energy_covers: str | None = None  # node | cpus+memory | cpus | mixed
    host_energy_partial: bool = False  # It lacks some node, or some of the time.
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def label(self) -> str:
        """The id as squeue shows it."""
        if self.array_job_id and self.array_task_id:
            return f"{self.array_job_id}_{self.array_task_id}"
        return self.job_id

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    def to_dict(self) -> JsonObject:
        """What `gpuhooks report --json` prints."""
        data = {"format": FORMAT, **fields_of(self)}
        if not data.pop("marks_read"):
            del data["phases"], data["metrics"], data["provenance"], data["mark_problems"]
        if not self.attempts:
            del data["attempts"]
        return data


@dataclass(frozen=True)
class ArrayReport:
    array_job_id: str
    cluster: str | None
    name: str | None
    user: str
    simulated: bool
    running: bool
    complete: bool  # This speaks only of the elements that have a record.
    energy_j: float | None
    energy_partial: bool
    unrecorded_elements: int
    elements: list[JobReport]  # A requeued element has one for each attempt.
    next_time: NextTime = field(default_factory=NextTime)  # These lines fit every element.
    cost: Cost | None = None
    host_energy_j: float | None = None
    host_energy_source: str | None = None
    host_energy_covers: str | None = None
    host_energy_partial: bool = False

    def to_dict(self) -> JsonObject:
        """What `gpuhooks report --json` prints for a whole array."""
        return {"format": FORMAT, **fields_of(self)}
