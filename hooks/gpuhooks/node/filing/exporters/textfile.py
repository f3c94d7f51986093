"""The metrics, in the text format that node_exporter's textfile collector reads."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping

from gpuhooks import __version__
from gpuhooks.node.control.claims import Claim, Claims
from gpuhooks.node.filing.exporters.counters import BUCKETS_S, Counters, Times
from gpuhooks.node.filing.sink import ARCHIVE, queued
from gpuhooks.node.health import register
from gpuhooks.node.logs import crashes
from gpuhooks.policy.health import DEGRADED, SICK
from gpuhooks.records import energy, store
from gpuhooks.records.gpu_totals import GpuTotals, gap_limit_s
from gpuhooks.records.summary import Summary
from gpuhooks.records.totals import SAVE_EVERY_S, Totals
from gpuhooks.system import files, schema
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.text import printable

Sample = tuple[str, Mapping[str, object], float]  # a name, labels and a value

_METRICS = {
    "job_gpu_info": "1 for each GPU of a running job.",
    "job_gpu_share_ratio": "The part of the GPU that the job has.",
    "job_gpu_utilization_ratio": "The part of the time in which a kernel ran.",
    "job_gpu_sm_active_ratio": "The part of the SMs that had work.",
    "job_gpu_memory_used_bytes": "GPU memory in use.",
    "job_gpu_power_watts": "The power that the whole GPU draws.",
    "job_gpu_energy_joules_total": "The job's energy so far; an estimate on a shared GPU.",
    "hook_duration_seconds": "How long Slurm waited for a hook.",
    "refusals_total": "Jobs that were refused on this node.",
    "crashes_total": "Bugs in gpuhooks that this node has met. Their tracebacks are in its log.",
    "dirty_gpus": "GPUs whose settings are being changed, or could not be put right.",
    "sick_gpus": "GPUs that no job should be given.",
    "degraded_gpus": "GPUs that work, and need an admin's attention.",
    "gpu_ailment_info": "1 for each check that a GPU fails.",
    "sampled_jobs": "Running jobs that need the sampler.",
    "sampler_last_tick_timestamp_seconds": "When the sampler last read the GPUs.",
    "unarchived_records": "Closed records that wait for the archive.",
    "ledger_unsent": "1 while the shared ledger lacks some of this node's lines.",
    "build_info": "1, labelled with the version.",
}
_READINGS = {
    "util_pct": ("job_gpu_utilization_ratio", 0.01),
    "sm_active_pct": ("job_gpu_sm_active_ratio", 0.01),
    "memory_used_mib": ("job_gpu_memory_used_bytes", 2**20),
    "power_w": ("job_gpu_power_watts", 1),
}


def job_samples(claims: Claims, jobs: list[Claim], counters: Counters) -> list[Sample]:
    """This also brings the counters up to date."""
    samples: list[Sample] = []
    before, counters.energy_j = counters.energy_j, {}
    for claim in jobs:
        if (summary := claims.drafts.load(claim.id)) is None:
            continue
        totals = _totals(claim)
        store.add_slurm_facts(claim.record, summary)
        now_s = boot_time() - summary.started_boot_s
        if totals:
            tick = round(time.time() - now_s + totals.elapsed_s, 1)
            counters.last_tick = max(tick, min(counters.last_tick or 0, time.time()))
        energy.add_totals(summary, totals)
        for gpu in (gpu for gpu in summary.gpus if not gpu.unidentified):
            labels = {"job_id": summary.job_id, "gpu": gpu.nvml_index, "uuid": gpu.uuid}
            samples.append(("job_gpu_info", {**labels, **_about(summary), "model": gpu.name}, 1))
            samples.append(("job_gpu_share_ratio", labels, energy.weight(summary, gpu)))
            seen = (totals and totals.gpus.get(gpu.uuid)) or GpuTotals()
            fresh = now_s - seen.last_s <= gap_limit_s(summary.interval_s) + SAVE_EVERY_S
            for column, (name, factor) in _READINGS.items():
                if fresh and not seen.failing and column in seen.latest:
                    samples.append((name, labels, seen.latest[column] * factor))
            if gpu.energy:
                key = f"{claim.id} {gpu.uuid}"
                counters.energy_j[key] = max(before.get(key, 0), gpu.energy.joules)
                samples.append(("job_gpu_energy_joules_total", labels, counters.energy_j[key]))
    return samples


def _about(summary: Summary) -> dict[str, object]:
    about = {name: getattr(summary, name) or "" for name in ("user", "account", "partition")}
    return {**about, "simulated": str(summary.simulated).lower()}


def _totals(claim: Claim) -> Totals | None:
    """Without the processes, which can be a thousand."""
    try:
        data = json.loads(files.read(f"{claim.record}/{store.TOTALS}", 2**26))
        return schema.decode(Totals, data | {"processes": {}} if type(data) is dict else data)
    except (OSError, ValueError):  # not saved yet, or torn: the job's readings are then unknown
        return None


def health_samples(claims: Claims, counters: Counters, jobs: int, unsent: bool) -> Iterator[Sample]:
    for hook in ("prolog", "epilog"):
        times = counters.hooks.get(hook, Times())
        buckets = {f"{bound:g}": times.within.get(f"{bound:g}", 0) for bound in BUCKETS_S}
        for bound, count in {**buckets, "+Inf": times.count}.items():
            yield "hook_duration_seconds_bucket", {"hook": hook, "le": bound}, count
        yield "hook_duration_seconds_sum", {"hook": hook}, times.sum_s
        yield "hook_duration_seconds_count", {"hook": hook}, times.count
    yield "refusals_total", {}, counters.refusals
    yield "crashes_total", {}, crashes.load(claims.layout).count
    yield "dirty_gpus", {}, len(claims.journals.dirty())
    charts = register.load(claims.layout).gpus
    for level in (SICK, DEGRADED):
        yield f"{level}_gpus", {}, sum(chart.state == level for chart in charts)
    for chart in charts:
        gpu = {"gpu": "" if chart.index is None else chart.index, "uuid": chart.uuid or ""}
        for ailment in chart.ailments:
            labels = {"check": ailment.check, "level": ailment.level, "cure": ailment.cure}
            yield "gpu_ailment_info", {**gpu, **labels}, 1
    yield "sampled_jobs", {}, jobs
    if counters.last_tick is not None:
        yield "sampler_last_tick_timestamp_seconds", {}, counters.last_tick
    yield "unarchived_records", {}, len(queued(claims.layout, ARCHIVE))
    yield "ledger_unsent", {}, int(unsent)
    yield "build_info", {"version": __version__}, 1


def render(node: str, samples: list[Sample]) -> str:
    lines = []
    for family, text in _METRICS.items():
        kind = "counter" if family.endswith("_total") else "gauge"
        kind = "histogram" if family == "hook_duration_seconds" else kind
        # One series twice would fail the scrape: a requeued job's two claims can overlap.
        series = {
            f"gpuhooks_{name}{{{_labels({'node': node, **labels})}}}": value
            for name, labels, value in samples
            if name.startswith(family)
        }
        if series:
            lines += [f"# HELP gpuhooks_{family} {text}", f"# TYPE gpuhooks_{family} {kind}"]
            lines += [f"{name} {round(value, 4)}" for name, value in series.items()]
    return "\n".join(lines) + "\n"


def _labels(labels: Mapping[str, object]) -> str:
    texts = {name: printable(str(value), 200) for name, value in labels.items()}
    return ",".join(f"{name}={json.dumps(v, ensure_ascii=False)}" for name, v in texts.items())
