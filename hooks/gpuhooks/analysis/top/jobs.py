"""Puts the nodes' figures together into jobs, the most wasteful first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import add, attrgetter

from gpuhooks.analysis.report.formatting import percent, weighted_mean
from gpuhooks.analysis.report.nodes import listed, natural
from gpuhooks.analysis.top.model import Gpu, Job, Process, SilentNode, View
from gpuhooks.records.gpu_totals import gap_limit_s
from gpuhooks.records.running import is_live
from gpuhooks.records.snapshot import JobOnNode
from gpuhooks.records.summary import Summary

_Key = tuple["str | None", int, str]
_key = attrgetter("cluster", "uid", "job_id")
# A job's figures are taken out as columns, since there are thousands of jobs to do it for.
_OF_PART = attrgetter(
    "node", "age_s", "elapsed_s", "simulated", "stopped", "cpus", "cpus_busy", "memory_mib"
)
_OF_GPU = attrgetter(
    "share", "util_pct", "mean_util_pct", "power_w", "memory_mib", "memory_total_mib", "unused",
    "unused_s", "quiet_for_s",
)  # fmt: skip


def named(parts: Sequence[JobOnNode], job: str) -> list[JobOnNode]:
    """An array's id names all its elements. Only a job's first node knows that it is one."""
    keys = {
        _key(part)
        for part in parts
        if job in (part.job_id, part.array_job_id, f"{part.array_job_id}_{part.array_task_id}")
    }
    return [part for part in parts if _key(part) in keys]


def view_of(parts: Sequence[JobOnNode], in_detail: bool = False) -> View:
    by_job: dict[_Key, dict[str, JobOnNode]] = {}
    silent: dict[str, SilentNode] = {}
    attempts = {_key(part): part.attempt for part in sorted(parts, key=lambda part: part.attempt)}
    # Where a node has two records of one id, the fresher comes last and stays.
    for part in sorted(parts, key=lambda part: -part.age_s):
        if part.attempt < attempts[_key(part)]:
            continue  # it has been requeued
        if is_live(part):
            by_job.setdefault(_key(part), {})[part.node] = part
        else:
            node = silent.setdefault(part.node, SilentNode(part.node, 0, []))
            node.age_s, node.job_ids = part.age_s, sorted({*node.job_ids, part.job_id}, key=natural)
    jobs = [
        _job([nodes[name] for name in sorted(nodes, key=natural)], in_detail and len(by_job) == 1)
        for nodes in by_job.values()
    ]
    jobs.sort(key=lambda j: (j.unused_gpus is None, -(j.unused_gpus or 0), natural(j.job_id)))
    return View(jobs, [silent[name] for name in sorted(silent, key=natural)])


def _job(parts: list[JobOnNode], in_detail: bool) -> Job:
    first = next(filter(attrgetter("name"), parts), parts[0])
    gpus = [gpu for part in parts for gpu in part.gpus]
    nodes, ages, elapsed, simulated, stopped, *host = zip(*map(_OF_PART, parts))
    shares, utils, mean_utils, watts, used_mib, total_mib, unused, unused_s, quiet = (
        zip(*map(_OF_GPU, gpus)) if gpus else [()] * 9
    )
    cpus, busy, memory_mib = map(_all, host)
    missing, all_unused_s = listed(parts).difference(nodes), _sum(unused_s)
    job = Job(
        job_id=first.job_id,
        attempt=first.attempt,
        array_job_id=first.array_job_id,
        array_task_id=first.array_task_id,
        name=first.name,
        user=first.user,
        account=first.account,
        partition=first.partition,
        qos=first.qos,
        nodes=list(nodes),
        nodes_missing=sorted(missing, key=natural),
        age_s=max(ages),
        elapsed_s=round(max(map(add, elapsed, ages)), 1),
        time_limit_s=first.time_limit_s,
        simulated=any(simulated),
        stopped=all(stopped),
        gpu_count=round(sum(shares), 3),
        gpus_unread=sum(None in its for its in zip(utils, watts)),
        gpu_util_pct=_rounded(weighted_mean(zip(utils, shares))),
        gpu_memory_pct=_rounded(weighted_mean(zip(map(percent, used_mib, total_mib), shares))),
        power_w=_rounded(_sum(watts)),
        power_is_estimated=min(shares, default=1) < 1,
        unused_gpus=_rounded(_sum(unused), 2),
        quiet_for_s=None if missing or None in quiet else min(quiet, default=None),
        cpus=None if cpus is None else int(cpus),
        cpu_pct=_rounded(100 * busy / cpus) if cpus and busy is not None else None,
        memory_mib=None if memory_mib is None else int(memory_mib),
        mean_gpu_util_pct=_rounded(weighted_mean(zip(mean_utils, shares))),
        unused_gpu_hours=None if all_unused_s is None else round(all_unused_s / 3600, 4),
    )
    if in_detail:
        job.gpus = [
            Gpu(part.node, part.age_s, gpu)
            for part in parts
            for gpu in sorted(part.gpus, key=lambda gpu: gpu.index)
        ]
    return job


def processes_of(record: Summary) -> list[Process]:
    """Those that were alive at its last sample."""
    if not (totals := record.totals):
        return []
    indices = {gpu.uuid: gpu.nvml_index for gpu in record.gpus}
    latest = {its.pid: its for its in sorted(totals.processes.values(), key=lambda p: p.last_s)}
    if totals.pids is None:  # a sampler of 0.3 does not say, and reads sleepers every 15 s
        since_s = totals.elapsed_s - 15 - gap_limit_s(record.interval_s)
        alive = [its for its in latest.values() if its.last_s >= since_s]
    else:
        alive = [latest[pid] for pid in totals.pids if pid in latest]
    found = []
    for its in alive:
        gpus = sorted(indices[uuid] for uuid in its.gpu_memory_mib if uuid in indices)
        memory_mib = _all([*its.gpu_memory_mib.values()]) if gpus else None
        found.append(
            Process(
                node=record.node,
                pid=its.pid,
                user=its.user,
                name=its.name,
                command_line=its.command_line,
                cpu_pct=its.cpu_pct,
                rss_mib=its.rss_mib,
                gpus=gpus,
                gpu_memory_mib=None if memory_mib is None else int(memory_mib),
                gpu_util_pct=_rounded(its.gpu_util_pct) if gpus else None,
            )
        )
    return found


def in_order(processes: Iterable[Process]) -> list[Process]:
    """Those on GPUs first, by node and GPU. Then the busiest."""
    return sorted(
        processes,
        key=lambda p: (not p.gpus, -(0 if p.gpus else p.cpu_pct or 0), natural(p.node), p.gpus),
    )


def _sum(values: Sequence[float | None]) -> float | None:
    return None if values.count(None) == len(values) else sum(filter(None, values), 0.0)


def _all(values: Sequence[float | None]) -> float | None:
    """The sum, if each is known."""
    return None if None in values else _sum(values)


def _rounded(value: float | None, digits: int = 1) -> float | None:
    """A user can put any figure into their own record."""
    return round(value, digits) if value is not None and math.isfinite(value) else None
