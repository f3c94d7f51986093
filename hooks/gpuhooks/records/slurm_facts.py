"""slurm.json: what Slurm has said of one attempt of a job. None means that it did not say."""

from __future__ import annotations

from gpuhooks.system.data import dataclass, field

FILE = "slurm.json"
# The states in which the job's own exit status tells how it ended.
BY_ITSELF = ("COMPLETED", "FAILED")
OUT_OF_MEMORY_SIGNAL = 125  # no real signal: it is how the status 253 reads


@dataclass
class SlurmFacts:
    FORMAT = 1

    format: int = 1
    state: str | None = None  # in which the attempt ended; None until then
    exit_code: int | None = None
    exit_signal: int | None = None
    steps_failed: bool | None = None
    name: str | None = None
    array_job_id: str | None = None
    array_task_id: str | None = None
    array_size: int | None = None  # at least: Slurm lists only the elements that it remembers
    het_job_id: str | None = None
    het_job_offset: int | None = None
    qos: str | None = None
    submitted_at: int | None = None  # Unix times, on the controller's clock
    started_at: int | None = None
    time_limit_s: int | None = None
    elapsed_s: int | None = None  # without the time suspended
    suspended_s: int | None = None
    cpus: int | None = None
    memory_mib: int | None = None
    node_count: int | None = None
    # As the job asked. Only the controller knows these.
    tasks: int | None = None
    cpus_per_task: int | None = None
    memory_per_node_mib: int | None = None  # at most one of these two is set
    memory_per_cpu_mib: int | None = None
    requested: dict[str, str] = field(default_factory=dict)  # by squeue's field, as tres-per-node
    # These two are of the record's own node, and are asked only where GPUs are offered as shards.
    shards: int | None = None
    gpu_shares: dict[str, float] = field(default_factory=dict)  # by UUID; 1 for a whole GPU

    @property
    def is_final(self) -> bool:
        """Of a requeued attempt, the controller knows only that: the rest is in the accounting."""
        return self.state is not None and self.elapsed_s is not None
