"""What `top` shows. The fields are the keys of `top --json`, and None means unknown."""

from __future__ import annotations

from dataclasses import dataclass, field

from gpuhooks.analysis.json_form import JsonObject, fields_of
from gpuhooks.records.snapshot import GpuNow


@dataclass
class Gpu:
    node: str
    age_s: float
    now: GpuNow

    def to_dict(self) -> JsonObject:
        return {"node": self.node, "age_s": self.age_s, **vars(self.now)}


@dataclass
class Process:
    node: str
    pid: int
    user: str
    name: str
    command_line: str | None
    cpu_pct: float | None
    rss_mib: int
    gpus: list[int]
    gpu_memory_mib: int | None
    gpu_util_pct: float | None


@dataclass
class Job:
    job_id: str
    attempt: int
    array_job_id: str | None
    array_task_id: str | None
    name: str | None
    user: str
    account: str | None
    partition: str | None
    qos: str | None
    nodes: list[str]  # that the figures cover
    nodes_missing: list[str]
    age_s: float  # of its oldest figures
    elapsed_s: float
    time_limit_s: int | None
    simulated: bool
    stopped: bool
    gpu_count: float  # a slice or a shard is a part of one
    gpus_unread: int  # that lack a utilisation or a power, and are left out of that figure
    gpu_util_pct: float | None
    gpu_memory_pct: float | None
    power_w: float | None
    power_is_estimated: bool
    unused_gpus: float | None  # over the last few minutes
    quiet_for_s: float | None
    cpus: int | None
    cpu_pct: float | None
    memory_mib: int | None
    # Since the job began.
    mean_gpu_util_pct: float | None
    unused_gpu_hours: float | None
    # Only for the one job that was asked for.
    gpus: list[Gpu] | None = None
    processes: list[Process] | None = None

    @property
    def label(self) -> str:
        """As squeue writes it."""
        return f"{self.array_job_id}_{self.array_task_id}" if self.array_task_id else self.job_id


@dataclass
class SilentNode:
    """It had these jobs when it was last heard from."""

    node: str
    age_s: float
    job_ids: list[str]


@dataclass
class View:
    jobs: list[Job]
    silent_nodes: list[SilentNode]
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> JsonObject:
        return fields_of(self)
