"""The sampler's CPU, memory and bytes, where there is no GPU.

python benchmarks/sampler.py [cpu] [jobs] [memory] [bytes] [--interval SECONDS]

CPU figures are estimates: our own time, plus each driver call at its price on a real H100.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import Row, print_rows

from gpuhooks.records import store
from gpuhooks.records.totals import HostTotals, Totals
from gpuhooks.slurm import cgroup, membership
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.spawn import python_command
from support.replay import H100, Replay, trace

DMON_CPU_S = 0.0127  # a second, for one GPU
MEMORY_LIMIT_MIB = 35
RECORDED_AS = {
    "ClockInfo": "ClockInfo(sm)",
    "MemoryInfo": "MemoryInfo_v2",
    "FieldValues": "FieldValues(MEMORY_TEMP)",
    "ProcessUtilization": "ProcessUtilization(last 1 s)",
    "TotalEccErrors": "TotalEccErrors(uncorrected,volatile)",
}
# Not in calls.json. GPM's two calls took 0.3 ms together; the last is a guess, as a dear getter.
OTHER_PRICES_US = {"nvmlGpmSampleGet": 300, "nvmlGpmMetricsGet": 0, "nvmlEventSetWait_v2": 80}


def price_s(function):
    if function in OTHER_PRICES_US:
        return OTHER_PRICES_US[function] / 1e6
    name = function.removeprefix("nvmlDeviceGet").removesuffix("_v3")
    recorded = json.loads((H100 / "calls.json").read_text())["matmul"]
    # The recording lacks most of the health calls. They are priced like one that it has.
    return recorded.get(RECORDED_AS.get(name, name), recorded["RemappedRows"])["cpu_us"] / 1e6


@contextlib.contextmanager
def busy_node(gpus, jobs, processes, on_gpus, interval_s=1, cgroups=None, **site):
    """Jobs spread evenly over GPUs. `processes` and `on_gpus` are counts for each job."""
    with tempfile.TemporaryDirectory() as folder, Replay(folder, f"{gpus}xh100", **site) as node:
        node.kill_sampler()
        node.now = boot_time() - 3600  # its jobs are an hour old
        for job in range(jobs):
            claim = node.start(job, [job % gpus], processes, interval_s=interval_s)
            if cgroups:
                totals = Totals(Totals.FORMAT, host=HostTotals(cgroups=cgroups))
                store.save_totals(claim.record, totals, claim.readers)
        for index in range(gpus):
            pids = [pid for job in range(index, jobs, gpus) for pid in node.pids[job][:on_gpus]]
            work = dict.fromkeys(pids, 100 // len(pids))
            node.show(index, 690, 100, 96.4, memory=dict.fromkeys(pids, 5190), work=work)
        yield node


def own_cgroups():
    """They stand in for each job's."""
    mounts = Path("/proc/self/mountinfo").read_text()
    return cgroup.files_in(membership.cgroups_of(os.getpid()), mounts)


def start_child(node, *arguments):
    *python, code = python_command()
    here = f"sys.path.append({str(Path(__file__).parent)!r})"
    code = (
        f"{code.partition('; from ')[0]}; {here}; import sampler_child as c; c.main(*sys.argv[1:])"
    )
    argv = [*python, code, node.layout.root, *map(str, arguments)]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)


def costs(*nodes):
    """For samplers that run side by side: our own CPU seconds a second, and the driver's."""
    children = [start_child(node, "cpu") for node in nodes]
    results = [json.loads(child.communicate()[0]) for child in children]
    return [
        (result["cpu_s"], sum(price_s(name) * rate for name, rate in result["calls"].items()))
        for result in results
    ]


def cpu():
    """CPU seconds a second for one GPU at 1 Hz, and dmon's as recorded."""
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(busy_node(1, 1, 3, 1)) for _ in range(3)]
        own, driver = map(statistics.median, zip(*costs(*nodes)))
    print(f"  one GPU: {own * 1e3:.2f} ms our own, {driver * 1e3:.2f} ms priced", file=sys.stderr)
    return own + driver, DMON_CPU_S


def jobs(cgroups=None):
    """CPU seconds a second with 64 jobs and with 8, on 8 GPUs, with 64 GPU processes in all."""
    with busy_node(8, 64, 1, 1, 1, cgroups) as many, busy_node(8, 8, 8, 8, 1, cgroups) as few:
        measured = costs(many, few)
    for count, (own, driver) in zip((64, 8), measured):
        print(
            f"  {count} jobs: {own * 1e3:.1f} ms our own, {driver * 1e3:.1f} ms priced",
            file=sys.stderr,
        )
    return tuple(map(sum, measured))


def memory(interval_s=300):
    """Resident MiB with 8 GPUs and 1,000 processes, after 48 simulated hours and after one."""
    with busy_node(8, 8, 125, 2, interval_s, max_bytes=2**23) as node:
        child = start_child(node, "memory", node.now, 48, interval_s)
        by_hour = json.loads(child.communicate()[0])
    return by_hour[-1], by_hour[0]


def sample_bytes():
    """A closed record's sample rows for the whole recording at 1 Hz, and dmon's text."""
    recorded = trace()
    with tempfile.TemporaryDirectory() as folder, Replay(folder) as node:
        node.pin(0, recorded[0])
        claim = node.start(7)
        node.play(recorded)
        node.end(claim)
        stored = Path(claim.record, "samples.csv.gz").stat().st_size
    return stored, (H100 / "dmon.txt").stat().st_size


def rows(which=("cpu", "jobs", "memory", "bytes"), interval_s=300):
    if "cpu" in which:
        yield Row("Sampler CPU a second, one GPU (estimate), to dmon's", *cpu(), 0.2)
    if "jobs" in which:
        yield Row("Sampler CPU a second, 64 jobs (estimate), to 8 jobs", *jobs(), 2)
        if cgroups := own_cgroups():
            yield Row("The same, where each job has a cgroup", *jobs(cgroups), 2)
    if "memory" in which:
        last, first = memory(interval_s)
        what = f"Sampler after 48 simulated h at {interval_s:g} s, to"
        yield Row(f"{what} the limit", last, MEMORY_LIMIT_MIB, 1, "MiB")
        yield Row(f"{what} its first hour", last, first, 1.05, "MiB")
    if "bytes" in which:
        yield Row("A closed record's sample rows, to dmon's text", *sample_bytes(), 0.25, "bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="*", default=["cpu", "jobs", "memory", "bytes"])
    parser.add_argument("--interval", type=float, default=300, help="for memory; 1 is slow")
    args = parser.parse_args()
    sys.exit(print_rows(rows(args.which, args.interval)))
