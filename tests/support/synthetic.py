"""A job's records made without hooks, at any size, for reports, exports and benchmarks."""

import csv
import gzip
import math
import os

from gpuhooks.records import marks, rows
from gpuhooks.records.gpu_totals import GpuTotals, Limit, Series, Stat
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import RUNNING, Energy, GpuRecord
from gpuhooks.records.totals import HostTotals, ProcessTotals, Totals
from gpuhooks.system import files
from support.records import write_record

START = 1_772_366_400.0  # 2026-03-01 12:00 UTC
_TALLIED = 128  # readings, however long the job


def reading(part, slow=False):
    """What a GPU shows `part` of the way through the job: it loads, solves, and writes out."""
    busy, ripple = 0.1 <= part < 0.9, math.sin(part * 90)
    return {
        "power_w": round((420 if slow else 600) + 20 * ripple if busy else 110, 3),
        "gpu_temp_c": (86 if slow else 65) if busy else 40,
        "util_pct": (99 if slow else round(93 + 3 * ripple)) if busy else 0,
        "mem_util_pct": 30 * busy,
        "mem_clock_mhz": 2619,
        "sm_clock_mhz": 1200 if slow and busy else 1980,
        "memory_used_mib": round(60_000 * min(1, part * 10)),
    }


def write_node(root, job, node, seconds=20, gpus=2, start=START, **more):
    """Return the folder.

    `slow` is a GPU's index, and `unused` has several. With `rows=False` there are only totals.
    """
    slow, with_rows = more.pop("slow", None), more.pop("rows", True)
    unused, activity = more.pop("unused", ()), more.pop("activity", False)
    names = more.pop("processes", ["python3"] * gpus)
    uuids = [f"GPU-{node}-{index:032x}" for index in range(gpus)]
    host = more.pop("host", host_totals(seconds))
    totals, records = Totals(1, seconds, attribution="cgroup", host=host), []
    for index, uuid in enumerate(uuids):
        totals.gpus[uuid] = seen = _totals(seconds, index == slow)
        if activity:
            _add_activity(seen)
        if index in unused:
            _leave_unused(seen)
        joules = seen.stats["power_w"].mean * seconds
        gpu = GpuRecord(uuid, "NVIDIA H100 80GB HBM3", index, index, memory_total_mib=81559)
        gpu.energy, gpu.power_default_w = Energy(joules, "counter", "device"), 700
        gpu.sm_clock_max_mhz = 1980
        gpu.driver_version, gpu.vbios_version, gpu.mode, gpu.rule = "580.1", "96.00", "enforce", 1
        records.append(gpu)
    for pid, name in enumerate(names, 1000):
        process = ProcessTotals(pid, "someone", name, 0, seconds, seconds / 2, 900)
        if pid - 1000 < gpus:
            process.gpus, process.gpu_memory_peak_mib = [uuids[pid - 1000]], 60_000
        totals.processes[f"{pid}.1"] = process
    fields = {"exit_code": 0, "simulated": True, "totals": totals, "gpus": records, **more}
    folder = write_record(root, job, node=node, started_at=start, duration_s=seconds, **fields)
    if with_rows:
        _write_rows(folder, uuids, seconds, start, slow, more.get("state") == RUNNING)
    return folder


def asked(seconds, nodes=1, **changes):
    """Slurm's word on a job that had `host_totals` and four GPUs on each node, and ended well."""
    facts = {
        "state": "COMPLETED", "exit_code": 0, "steps_failed": False, "name": "train",
        "time_limit_s": 86400, "elapsed_s": seconds, "suspended_s": 0, "node_count": nodes,
        "cpus": 16 * nodes, "tasks": nodes, "cpus_per_task": 16, "memory_mib": 256_000 * nodes,
        "memory_per_node_mib": 256_000, "requested": {"tres-per-node": "gres:gpu:4"},
    }  # fmt: skip
    return SlurmFacts(**{**facts, **changes})


def host_totals(seconds, busy=lambda part: 1.5, memory=lambda part: 30_000, **fields):
    """Of 16 CPUs and 250 GiB. Each function gives the use `part` of the way through the job."""
    host, count = (
        HostTotals(cpus=16, node_cpus=192, cpu_s=0, last_s=seconds),
        min(seconds, _TALLIED),
    )
    host.cpu_source = host.memory_source = "cgroup"
    host.memory_limit_mib, host.memory_readings = 256_000, seconds
    for at in range(count):
        cpus, step_s = busy(at / count), seconds / count
        host.cpu_s += cpus * step_s
        host.busy_s[math.ceil(cpus)] = host.busy_s.get(math.ceil(cpus), 0) + step_s
        host.memory_peak_mib = max(host.memory_peak_mib or 0, round(memory(at / count)))
        for name, value in (("cpus_busy", cpus), ("memory_mib", memory(at / count))):
            host.series.setdefault(name, Series(1.0)).add(at * step_s, value)
    host.memory_upper_mib = host.memory_with_cache_peak_mib = host.memory_peak_mib
    vars(host).update(fields)
    return host


def write_phases(folder, seconds, names=("load", "solve", "write")):
    """Marks that follow `reading`."""
    ends = [part * seconds for part in (0, 0.1, 0.9, 1)]
    found = [
        marks.Mark(marks.FORMAT, kind, at_s, name=name)
        for name, *span in zip(names, ends, ends[1:])
        for kind, at_s in zip((marks.START, marks.STOP), span)
    ]
    found[3].metrics = {"gflops": 9120.0}
    marks.append(str(folder), found, files.Readers(os.getuid()))


def _totals(seconds, slow):
    seen, count = GpuTotals(samples=seconds, last_s=seconds), min(seconds, _TALLIED)
    for at in range(count):
        for column, value in reading(at / count, slow).items():
            seen.stats.setdefault(column, Stat()).add(value, seconds / count)
            if column in ("power_w", "util_pct", "sm_clock_mhz", "memory_used_mib"):
                seen.series.setdefault(column, Series(1.0)).add(at * seconds / count, value)
    seen.measured_s = seen.worked_s = seconds
    seen.limits = [Limit(0, 700)]
    seen.part = Stat(seconds, seconds, 1)
    loaded_mhz = reading(0.5, slow)["sm_clock_mhz"]
    seen.stats["loaded_sm_clock_mhz"] = Stat(loaded_mhz * 0.8 * seconds, 0.8 * seconds, loaded_mhz)
    return seen


def _add_activity(seen):
    """The series that a GPU with GPM has beside the others."""
    util, series = seen.stats["util_pct"], seen.series["util_pct"]
    for name, part in (("sm_active", 0.9), ("tensor_active", 0.5), ("dram_active", 0.4)):
        seen.stats[f"{name}_pct"] = Stat(util.sum * part, util.weight, util.peak * part)
        sums = [total * part for total in series.sums]
        seen.series[f"{name}_pct"] = Series(series.width_s, sums, series.counts)
    for name, pct in (("mem_util_pct", 30.0), ("quiet_pct", 0.0)):
        seen.series[name] = Series(series.width_s, [pct * n for n in series.counts], series.counts)


def _leave_unused(seen):
    seen.worked_s, seen.wasted_s = 0, seen.measured_s
    seen.quiet.idle.add(seen.measured_s, 0)
    for column in ("util_pct", "mem_util_pct", "memory_used_mib"):
        seen.stats[column] = Stat(0, seen.measured_s, 0)
        seen.series.pop(column, None)


def _write_rows(folder, uuids, seconds, start, slow, plain):
    path = folder / rows.SAMPLES
    with open(path, "w") if plain else gzip.open(f"{path}.gz", "wt", 1) as file:
        file.write(rows.FORMAT_LINE)
        writer = csv.DictWriter(file, rows.COLUMNS[rows.SAMPLES], lineterminator="\n")
        writer.writeheader()
        for second in range(seconds):
            stamp = {"time": start + second, "elapsed_s": float(second)}
            for index, uuid in enumerate(uuids):
                writer.writerow({**stamp, "gpu": uuid, **reading(second / seconds, index == slow)})
