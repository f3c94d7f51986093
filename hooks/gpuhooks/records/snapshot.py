"""A node's snapshot, ARCHIVE/snapshots/NODE@CLUSTER.json: its running jobs, for the admins."""

from __future__ import annotations

import json

from gpuhooks.records import energy, ledger, quiet, suspension
from gpuhooks.records.efficiency import host_use
from gpuhooks.records.gpu_totals import GpuTotals, gap_limit_s
from gpuhooks.records.summary import GpuRecord, Summary
from gpuhooks.records.totals import HostTotals, Recent
from gpuhooks.system.data import dataclass, field, replace

FOLDER, FORMAT, MAX_BYTES = "snapshots", 1, 2**23


@dataclass
class GpuNow:
    """None means unknown. A GPU that has stopped answering has only the figures so far."""

    index: int
    uuid: str
    model: str
    share: float  # the job's part of it
    util_pct: float | None = None
    power_w: float | None = None  # the job's part, by `share`
    memory_mib: float | None = None
    memory_total_mib: int | None = None
    clock_mhz: float | None = None
    temp_c: float | None = None
    unused: float | None = None  # the part of a GPU, over the last few minutes
    quiet_for_s: float | None = None  # since it last worked
    # Since the job began.
    mean_util_pct: float | None = None
    unused_s: float | None = None


@dataclass
class JobOnNode:
    job_id: str
    attempt: int
    node: str
    uid: int
    user: str
    record: str  # its folder's name
    elapsed_s: float
    interval_s: float
    age_s: float  # of these figures: in a snapshot, when that was written
    cluster: str | None = None
    nodelist: str | None = None
    node_count: int = 1
    account: str | None = None
    partition: str | None = None
    # Only the job's first node knows these five.
    name: str | None = None
    qos: str | None = None
    array_job_id: str | None = None
    array_task_id: str | None = None
    time_limit_s: int | None = None
    simulated: bool = False
    stopped: bool = False
    gpus: list[GpuNow] = field(default_factory=list)
    cpus: int | None = None
    cpus_busy: float | None = None
    memory_mib: int | None = None
    ledger_line: str | None = None  # as it would be if the job ended now, less its list of GPUs

    def older(self, by_s: float) -> JobOnNode:
        """A copy. `replace` takes five times as long, and `top` makes thousands."""
        vars(copy := object.__new__(JobOnNode)).update(vars(self))
        copy.age_s = round(self.age_s + by_s, 1)
        return copy


@dataclass
class Snapshot:
    FORMAT = FORMAT

    format: int
    node: str
    jobs: list[JobOnNode] = field(default_factory=list)


def job_on_node(summary: Summary, record: str, age_s: float) -> JobOnNode:
    """`summary` is a running job's, with its totals so far."""
    totals, facts = summary.totals, summary.slurm
    host = (totals and totals.host) or HostTotals()
    awake = suspension.without(summary, suspension.stopped_s(summary))  # as in its report
    return JobOnNode(
        job_id=summary.job_id,
        attempt=summary.attempt,
        node=summary.node,
        uid=summary.uid,
        user=summary.user or str(summary.uid),
        record=record,
        elapsed_s=summary.duration_s or 0,
        interval_s=summary.interval_s,
        age_s=round(age_s, 1),
        cluster=summary.cluster,
        nodelist=summary.nodelist,
        node_count=summary.node_count,
        account=summary.account,
        partition=summary.partition,
        name=summary.name,
        qos=facts.qos if facts else None,
        array_job_id=summary.array_job_id,
        array_task_id=summary.array_task_id,
        time_limit_s=facts.time_limit_s if facts else None,
        simulated=summary.simulated,
        stopped=bool(totals and any(recent.stopped for recent in totals.recent.values())),
        gpus=[_gpu_now(summary, awake, gpu) for gpu in summary.gpus if not gpu.withheld],
        cpus=host_use(summary).cpus,
        cpus_busy=host.cpus_busy,
        memory_mib=host.memory_mib,
        ledger_line=json.dumps(_entry(summary), separators=(",", ":"))
        if ledger.is_billed(summary)
        else None,
    )


def _entry(summary: Summary) -> ledger.Entry:
    """Slurm's count of a running job's time is from its start, and would cut the hours short."""
    if facts := summary.slurm:
        summary = replace(summary, slurm=replace(facts, elapsed_s=None, suspended_s=None))
    return {key: value for key, value in ledger.entry_for(summary).items() if key != "gpus"}


def _gpu_now(summary: Summary, awake: Summary, gpu: GpuRecord) -> GpuNow:
    totals, share = summary.totals, energy.weight(summary, gpu)
    seen = (totals and totals.gpus.get(gpu.uuid)) or GpuTotals()
    now = GpuNow(gpu.nvml_index, gpu.uuid, gpu.name, round(share, 4))
    now.memory_total_mib = seen.memory_total_mib or gpu.memory_total_mib
    so_far = (awake.totals and awake.totals.gpus.get(gpu.uuid)) or seen
    now.mean_util_pct = _rounded(quiet.mean_use_pct(gpu, so_far))
    now.unused_s = _rounded(quiet.unused_s(gpu, so_far, share)) if seen.measured_s else None
    if not totals or not seen.samples or seen.failing:
        return now
    if totals.elapsed_s - seen.last_s > gap_limit_s(summary.interval_s):
        return now
    util = "sm_active_pct" if gpu.mig_uuids else "util_pct"
    latest, recent = seen.latest, totals.recent.get(gpu.uuid) or Recent()
    now.util_pct = _rounded(latest.get(util) if recent.util_pct is None else recent.util_pct)
    power_w = latest.get("power_w") if recent.power_w is None else recent.power_w
    now.power_w = _rounded(power_w and power_w * share)
    now.memory_mib = latest.get("memory_used_mib")
    now.clock_mhz, now.temp_c = latest.get("sm_clock_mhz"), latest.get("gpu_temp_c")
    now.unused = _rounded(recent.unused.mean, 3)
    now.quiet_for_s = _rounded(totals.quiet_s([gpu.uuid])) if seen.measured_s else None
    return now


def _rounded(value: float | None, digits: int = 1) -> float | None:
    return None if value is None else round(value, digits)
