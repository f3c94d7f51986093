"""A job's energy, memory, PIDs and rows, against nvidia-smi, dmon and the driver's counter."""

import statistics
import time

from .gpu import dmon_rows, joules_during, polled, unix_time
from .table import failed, judged, near, same, skipped

PHASE_S = 9
# dmon's ticks are not ours, and power is a mean over a second, so a phase's edges are left out.
_SETTLE_S, _EDGE_S = 3.5, 0.5
# Our column, dmon's, the unit, and how far their means over the same seconds may differ.
_COLUMNS = (
    ("power_w", "pwr", "W", {"by": 2, "percent": 3}),
    ("gpu_temp_c", "gtemp", "C", {"by": 2}),
    ("mem_temp_c", "mtemp", "C", {"by": 2}),
    ("util_pct", "sm", "%", {"by": 3}),
    ("mem_util_pct", "mem", "%", {"by": 3}),
    ("sm_clock_mhz", "pclk", "MHz", {"percent": 2}),
    ("mem_clock_mhz", "mclk", "MHz", {"percent": 1}),
    ("memory_used_mib", "fb", "MiB", {"by": 1.5}),
)
_GPM_COLUMNS = (
    ("sm_active_pct", "smutil", "%", {"by": 3}),
    ("tensor_active_pct", "mmaact", "%", {"by": 3}),
    ("dram_active_pct", "dram", "%", {"by": 3}),
)


def check(node, gpu):
    power, apps, dmon = (node.folder / f"{name}.txt" for name in ("power", "apps", "dmon"))
    gpm = ["--gpm-metrics", "2,5,10"] * gpu.has_gpm
    sizes = [gpu.total_mib // 20, gpu.total_mib // 7][: 1 if gpu.is_exclusive else 2]
    with (
        gpu.counting() as counter,
        gpu.polling(power, f"--query-gpu=timestamp,{gpu.power_field()},memory.used", 20),
        gpu.polling(apps, "--query-compute-apps=pid,used_memory", 500),
        gpu.logging(dmon, "dmon", "-s", "pucm", *gpm, "-o", "DT"),
    ):
        time.sleep(1)
        job, phases = node.run(*map(node.load, sizes), loads=len(sizes)), {}
        for turn, work in enumerate(["rest", "arithmetic", "copy", *["tensor"] * gpu.has_gpm]):
            start = time.time()
            job.loads[turn % len(sizes)].do(work, PHASE_S)
            phases[work] = start + _SETTLE_S, time.time() - _EDGE_S
        job.loads[0].do("rest", 2)
        report = job.report()
        time.sleep(0.5)
    node.rest()
    yield from _totals(gpu, report, counter, polled(power))
    yield from _processes(job, report, polled(apps))
    ours, theirs = node.rows(report["job_id"]), dmon_rows(dmon)
    yield near("rows", len(ours), report["duration_s"], "seconds", "rows", by=2)
    for column in _COLUMNS + _GPM_COLUMNS * gpu.has_gpm:
        yield _compare_phases(column, phases, ours, theirs)
    if not gpu.has_gpm:
        yield skipped("GPM columns", "this GPU has no GPM")


def _totals(gpu, report, counter, polls):
    (seen,), start = report["gpus"], report["started_at"]
    polls = [(unix_time(stamp), float(watts), int(mib)) for stamp, watts, mib in polls]
    polls = [poll for poll in polls if start <= poll[0] <= start + report["duration_s"]]
    joules = sum((b[0] - a[0]) * (a[1] + b[1]) / 2 for a, b in zip(polls, polls[1:]))
    yield near("energy", seen["energy_j"], joules, "nvidia-smi", "J", percent=2)
    if gpu.has_counter:
        joules = joules_during(report, counter)
        yield near("energy", seen["energy_j"], joules, "counter", "J", percent=1)
        integrated = seen["energy_integrated_j"]
        yield near("integrated power", integrated, joules, "counter", "J", percent=5)
    else:
        yield skipped("energy by the counter", "this GPU has no energy counter")
    # nvidia-smi rounds memory up, and gpuhooks rounds it down.
    peak = max(mib for *_, mib in polls)
    yield near("peak memory", seen["memory_peak_mib"], peak, "nvidia-smi", "MiB", by=1)


def _processes(job, report, polls):
    peaks = {}
    for pid, mib in polls:
        peaks[int(pid)] = max(int(mib), peaks.get(int(pid), 0))
    ours = {p["pid"]: p["gpu_memory_peak_mib"] for p in report["processes"] if p["gpus"]}
    check = same("PID:MiB", ours, peaks, "nvidia-smi")
    yield judged(*check[:4], ours == peaks and set(ours) == {load.pid for load in job.loads})


def _compare_phases(column, phases, ours, theirs):
    """Every phase must agree. Show one that does not, or else the one with the highest figure."""
    name, dmon_name, unit, limit = column
    if not theirs:
        return failed(name, "dmon printed no rows")
    checks = []
    for work, seconds in phases.items():
        if (figure := _mean(theirs, dmon_name, *seconds)) is not None:
            what = f"{name}, {work}"
            check = near(what, _mean(ours, name, *seconds), figure, "dmon", unit, **limit)
            checks.append((check.has_failed, figure, check))
    return max(checks)[-1] if checks else skipped(name, f"dmon shows no {dmon_name}")


def _mean(rows, name, start, end):
    values = [row[name] for row in rows if start <= row["time"] <= end and name in row]
    return statistics.fmean(values) if values else None
