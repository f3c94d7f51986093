"""The node's ledger: a line for each closed record, in a file for each day on which some ended.

Lines are only ever added. A record that changes, as when a restore succeeds late, gets another
line, and readers take the one that was written last.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterable
from typing import Any

from gpuhooks.records import energy, faults, ledger_use, receipts, suspension
from gpuhooks.records.gpu_totals import GpuTotals, Stat
from gpuhooks.records.host_energy import host_energy
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import COMPLETE, RUNNING, Energy, GpuRecord, Summary
from gpuhooks.system.data import replace
from gpuhooks.system.text import printable

Entry = dict[str, Any]
FORMAT = 1
KEY = ("job_id", "attempt", "node", "started_at")
MAX_FILE_BYTES = 2**30


def file_name(ended_at: float) -> str:
    return time.strftime("%Y-%m-%d.jsonl", time.gmtime(ended_at))


def is_billed(summary: Summary) -> bool:
    """`gpuhooks run` may watch GPUs that a job is billed for."""
    return not summary.job_id.startswith("run-")


def entry_for(summary: Summary) -> Entry:
    facts = summary.slurm or SlurmFacts()
    if summary.state == RUNNING and not facts.state:  # Slurm's times are those of its start
        summary = replace(summary, slurm=(facts := replace(facts, elapsed_s=None)))
    suspended_s = suspension.suspended_s(summary, facts)
    billed_s = suspension.billed_s(summary, facts)
    summary = suspension.as_billed(summary, facts)
    totals = summary.totals.gpus if summary.totals else {}
    gpus = [(gpu, totals.get(gpu.uuid) or GpuTotals()) for gpu in summary.gpus]
    weights = [(energy.weight(summary, gpu), seen) for gpu, seen in gpus if not gpu.withheld]
    metered = [gpu.energy for gpu in summary.gpus if gpu.energy]
    unmetered_s = sum(_unmetered_s(summary, gpu, billed_s or 0) for gpu in summary.gpus)
    identified = [(gpu, seen) for gpu, seen in gpus if not gpu.unidentified]
    receipt = receipts.receipt_of(summary)

    def gpu_seconds(of: Iterable[GpuRecord]) -> float | None:
        return billed_s and billed_s * sum(energy.weight(summary, gpu) for gpu in of)

    return _tidy({
        "format": FORMAT,
        **{name: getattr(summary, name) for name in KEY},
        "duration_s": summary.duration_s,
        "cluster": summary.cluster,
        "user": summary.user or str(summary.uid),
        "account": summary.account,
        "partition": summary.partition,
        "name": summary.name,
        "node_count": summary.node_count if summary.node_count > 1 else None,
        "state": facts.state,
        "qos": facts.qos,
        "sacct_id": _sacct_id(facts),
        "submitted_at": facts.submitted_at,
        "slurm_start": facts.started_at,
        "slurm_end": _slurm_end(facts),
        "elapsed_s": facts.elapsed_s if facts.state else None,
        "suspended_s": suspended_s or None,
        "unconfirmed": facts.state is None or None,
        "incomplete": summary.state not in (COMPLETE, RUNNING) or None,
        "running": summary.state == RUNNING or None,
        "simulated": summary.simulated or None,
        "gpu_s": gpu_seconds(summary.gpus),
        "measured_s": sum(weight * seen.measured_s for weight, seen in weights),
        "wasted_s": sum(weight * seen.wasted_s for weight, seen in weights),
        "energy_j": sum(map(_joules, metered)) if metered else None,
        "unmetered_s": unmetered_s or None,
        "estimated_j": sum(_joules(used) for used in metered if used.method != "counter") or None,
        "estimated_s": gpu_seconds(g for g in summary.gpus if share_is_unknown(summary, g)) or None,
        "saved_j": receipt.saved_j if receipt else None,
        "saved_error_j": receipt.saved_error_j if receipt else None,
        "saved_partial": receipts.is_partial(summary) or None,
        **_of_host(summary),
        **ledger_use.figures(summary),
        **ledger_use.labels(summary),
        "written_at": 0,
        # Last, so that readers can cut it off.
        "gpus": [_gpu_entry(summary, gpu, seen) for gpu, seen in identified],
    })  # fmt: skip


def _of_host(summary: Summary) -> Entry:
    if not (host := host_energy(summary)) or host.joules is None:
        return {}
    return {
        "host_energy_j": host.joules,
        "host_source": host.source,
        "host_covers": host.covers,
        "host_missing_s": host.missing_s or None,
    }


def _sacct_id(facts: SlurmFacts) -> str | None:
    if facts.array_job_id and facts.array_task_id:
        return f"{facts.array_job_id}_{facts.array_task_id}"
    if facts.het_job_id and facts.het_job_offset is not None:
        return f"{facts.het_job_id}+{facts.het_job_offset}"
    return None


def _slurm_end(facts: SlurmFacts) -> int | None:
    if not facts.state or facts.started_at is None or facts.elapsed_s is None:
        return None
    return facts.started_at + facts.elapsed_s + (facts.suspended_s or 0)


def share_is_unknown(summary: Summary, gpu: GpuRecord) -> bool:
    """It may be offered as shards, and Slurm has not said how many the job had."""
    told = summary.slurm.gpu_shares if summary.slurm else {}
    return gpu.shareable and gpu.uuid not in told and gpu.mig_share is None


def _unmetered_s(summary: Summary, gpu: GpuRecord, billed_s: float) -> float:
    seconds = min(billed_s, gpu.energy.missing_s) if gpu.energy else billed_s
    return seconds * energy.weight(summary, gpu)


def _joules(used: Energy) -> float:
    """With the job's portion of what no sharer used, so that the jobs add up to the meter."""
    return used.joules + (used.idle_j or 0) + (used.unattributed_j or 0)


def _gpu_entry(summary: Summary, gpu: GpuRecord, seen: GpuTotals) -> Entry:
    interval_s = summary.interval_s
    # A governor's clock depends on the program, so it says nothing of the GPU beside its peers.
    stats = {} if receipts.was_locked(gpu) else seen.stats
    clock, temperature = (
        stats.get(f"loaded_{column}", Stat()) for column in ("sm_clock_mhz", "gpu_temp_c")
    )
    slowed = [samples for cause, samples in seen.throttled.items() if cause != "power cap"]
    applied = [
        f"{name} {'-'.join(f'{v:g}' for v in vars(setting.applied).values() if v is not None)}"
        for name, setting in sorted(gpu.settings.items())
        if setting.applied and setting.applied.mode is None
    ]
    own_faults = faults.of_gpu(summary, gpu, seen)
    return _tidy({
        "uuid": gpu.uuid,
        "index": gpu.nvml_index,
        "model": gpu.name,
        "covers": gpu.energy.covers if gpu.energy and gpu.energy.covers != "board" else None,
        "limits": ", ".join(filter(None, [gpu.baseline, *applied])) or None,
        "sampled_s": round(seen.samples * interval_s, 1),
        "loaded_s": round(clock.weight * interval_s, 1) or None,
        "clock_mhz": clock.mean and round(clock.mean),
        "temp_c": temperature.mean and round(temperature.mean, 1),
        "slowed_s": max(slowed, default=0) * interval_s or None,  # heat often sets both
        "capped_s": seen.throttled.get("power cap", 0) * interval_s or None,
        "faults": [printable(fault, 200) for fault in own_faults] or None,
        "restore_failed": any(s.restore == "failed" for s in gpu.settings.values()) or None,
    })  # fmt: skip


def _tidy(entry: Entry) -> Entry:
    """DuckDB rejects a line with half a surrogate pair, which a job's name could have."""
    for name, value in entry.items():
        if isinstance(value, str):
            entry[name] = printable(value, 100)
        elif isinstance(value, float):
            entry[name] = round(value, 3)
    return {name: value for name, value in entry.items() if value is not None}


def parse(line: bytes) -> Entry | None:
    with contextlib.suppress(ValueError):
        if isinstance(entry := json.loads(line), dict):
            return entry
    return None
