"""The findings that each kind of job gets, and `ps` beside the busy one."""

import time

import psutil

from .node import kinds
from .table import expected, near, same, skipped

WASTE = {"idle", "holding", "shallow", "cpu-bound", "foreign", "leftover"}


def check(node, gpu):
    yield _found("a sleep", node.run("sleep 3", fast=True), {"idle"})
    yield _found("memory and no work", _working(node, gpu, "rest", 5), {"holding"})
    if gpu.has_gpm:
        yield _found("one busy thread", _working(node, gpu, "one_thread", 6), {"shallow"})
    else:
        yield skipped("one busy thread", "this GPU has no GPM")
    job = _working(node, gpu, "arithmetic", 7)
    time.sleep(3.5)  # `ps` gives the utilisation of the last 3 s
    yield from _ps(node, gpu, job.loads[0].pid)
    yield _found("real work", job, set())


def _working(node, gpu, work, seconds):
    job = node.run(node.load(gpu.total_mib // 10), loads=1, fast=True)
    job.loads[0].begin(work, seconds)
    return job


def _found(what, job, wanted):
    for load in job.loads:
        load.rate()
    return expected(what, kinds(job.report()) & (WASTE | {"fault", "xid", "gap"}), wanted)


def _ps(node, gpu, pid):
    rows = {row["pid"]: row for row in node.json("ps") if gpu.uuid in (row["gpus"] or ())}
    ours = {each: row["gpu_memory_mib"] for each, row in rows.items()}
    yield same("`ps` PID:MiB", ours, gpu.processes(), "nvidia-smi")
    row, rss_mib = rows.get(pid, {}), psutil.Process(pid).memory_info().rss / 2**20
    yield near("`ps` RSS", row.get("rss_mib"), rss_mib, "/proc", "MiB", by=2)
    util = int(gpu.query("utilization.gpu"))
    yield near("`ps` utilisation", row.get("gpu_util_pct"), util, "nvidia-smi", "%", by=30)
    piped = node.command("ps", row["job_id"], "--pipe").stdout if row.get("job_id") else ""
    cells = [line.split("|") for line in piped.splitlines()]
    on_gpu = [int(each[0]) for each in cells if each[3] == gpu.index]
    yield same("`ps JOB --pipe` on the GPU", on_gpu, [pid], "the load")
