"""The sampler's CPU, memory and bytes, where there is no GPU.

python benchmarks/sampler.py [cpu] [govern] [memory] [bytes] [--interval SECONDS]

CPU figures are estimates: our own time, plus each driver call at its price on a real H100.
"""

import argparse
import contextlib
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import Row, interleaved, print_rows

from gpuhooks.hardware.meters.choice import Machine
from gpuhooks.node.control import governed
from gpuhooks.policy.plan import Governing
from gpuhooks.records import store
from gpuhooks.records.totals import HostTotals, Totals
from gpuhooks.slurm import cgroup, membership
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.spawn import python_command
from support.replay import H100, Replay, trace

DMON_CPU_S = 0.0127  # a second, for one GPU
MEMORY_LIMIT_MIB = 35
PR_SET_CHILD_SUBREAPER = 36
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


def govern(node, claim):
    uuids = [gpu.uuid for gpu in claim.gpus]
    claim.governing = Governing(uuids, list(range(990, 1981, 15)), 1980, 0.05, 5, False)
    node.claims.save(claim)
    return claim


@contextlib.contextmanager
def busy_node(
    gpus,
    jobs,
    processes,
    on_gpus,
    interval_s=1,
    cgroups=None,
    model="h100",
    is_governed=False,
    **site,
):
    """Jobs spread evenly over GPUs. `processes` and `on_gpus` are counts for each job."""
    with tempfile.TemporaryDirectory() as folder, Replay(folder, f"{gpus}x{model}", **site) as node:
        node.kill_sampler()
        node.now = boot_time() - 3600  # its jobs are an hour old
        for job in range(jobs):
            claim = node.start(job, [job % gpus], processes, interval_s=interval_s)
            if is_governed:
                govern(node, claim)
            if cgroups:
                totals = Totals(Totals.FORMAT, host=HostTotals(cgroups=cgroups))
                store.save_totals(claim.record, totals, claim.readers)
        for index in range(min(gpus, jobs)):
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
    argv = [*python, code, node.layout.root, node.sim.simulation.vendor, *map(str, arguments)]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)


def costs(nodes):
    """Each node's sampler's own CPU seconds a second, and its calls. They run side by side."""
    machines = [Machine(node.sim.simulation, "rapl") for node in nodes]
    children = []
    while not children or any(child.poll() is None for child in children):
        for machine in machines:
            machine.refresh()
        children = children or [
            start_child(n, "cpu", at / len(nodes)) for at, n in enumerate(nodes)
        ]
        time.sleep(0.5)
    results = [json.loads(child.communicate()[0]) for child in children]
    return [(result["cpu_s"], result["calls"]) for result in results]


def priced(what, own_s, calls):
    driver_s = sum(price_s(name) * rate for name, rate in calls.items())
    print(f"  {what}: {own_s * 1e3:.2f} ms our own, {driver_s * 1e3:.2f} ms priced")
    return own_s + driver_s


def cpu():
    """At 1 Hz, with the health checks, RAPL and, where this machine has them, cgroups."""
    cgroups = own_cgroups()
    with contextlib.ExitStack() as stack:

        def node(*counts, cgroups=cgroups, **more):
            return stack.enter_context(busy_node(*counts, cgroups=cgroups, **more))

        nodes = [node(1, 1, 3, 1) for _ in range(3)]
        nodes += [node(1, 1, 3, 1, is_governed=True), node(1, 1, 3, 1, model="mi300x")]
        for its in (cgroups, None):  # 64 GPU processes in all
            nodes += [node(8, 64, 1, 1, cgroups=its), node(8, 8, 8, 8, cgroups=its)]
        *one, auto, (amd_s, amd_calls), many, few, many_bare, few_bare = costs(nodes)
    what = "one GPU" if cgroups else "one GPU, with no cgroup to read"
    one_s = priced(what, statistics.median(own_s for own_s, _ in one), one[0][1])
    priced("under gpu-clock=auto, between its changes", *auto)
    print(f"  an MI300X: {amd_s * 1e3:.2f} ms our own, and {amd_calls['sysfs']:.1f} reads of sysfs")
    yield Row("Sampler CPU a second, one GPU (estimate), to dmon's", one_s, DMON_CPU_S, 0.15)
    pair = priced("64 jobs", *many), priced("8 jobs", *few)
    yield Row("Sampler CPU a second, 64 jobs (estimate), to 8 jobs", *pair, 2)
    pair = priced("64 jobs", *many_bare), priced("8 jobs", *few_bare)
    yield Row("The same, where no job has a cgroup", *pair, 2)


def govern_cpu_s(gpus):
    """Of the helper that carries out one change of clock. This process stands for the sampler."""
    with busy_node(gpus, 0, 0, 0) as node:
        claim = govern(node, node.start(7, range(gpus)))
        # Its worker is an orphan, and has to be ours for its time to be counted.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)

        def one_round(number):
            mhz = claim.governing.clocks_mhz[number % 2]
            governed.choose(node.layout, claim.id, mhz, boot_time() + 60)
            argv = [*python_command(), "govern", node.layout.root, "n1", claim.id]
            os.posix_spawn(argv[0], argv, {})
            used = [os.wait3(0)[2] for _ in ("the helper", "its worker")]
            assert node.claims.journals.load(node.sim.uuids[-1]).in_force.clock.max_mhz == mhz
            return {"cpu_s": sum(each.ru_utime + each.ru_stime for each in used)}

        cpu_s = interleaved(one_round, 5)["cpu_s"]
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0)
    return cpu_s


def memory(interval_s):
    """Resident MiB by the hour, with 8 GPUs and 1,000 processes: as they come, and at the worst.

    At the worst, the rows' files are so small that all jobs' are being thinned at once.
    """
    with (
        busy_node(8, 8, 125, 2, interval_s, max_bytes=2**33) as roomy,
        busy_node(8, 8, 125, 2, interval_s, max_bytes=2**21) as tight,
    ):
        children = [start_child(n, "memory", n.now, 48, interval_s) for n in (roomy, tight)]
        return [json.loads(child.communicate()[0]) for child in children]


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


def rows(which, interval_s):
    if "cpu" in which:
        yield from cpu()
    if "govern" in which:
        for gpus in (1, 8):
            print(f"  a change of clock, {gpus}xh100: {govern_cpu_s(gpus) * 1e3:.0f} ms of CPU")
    if "memory" in which:
        roomy, tight = memory(interval_s)
        what = f"Sampler after 48 simulated h at {interval_s:g} s, to its first hour"
        yield Row(what, roomy[-1], roomy[0], 1.05, "MiB")
        yield Row("Its most while it thins 8 jobs' rows", max(tight), MEMORY_LIMIT_MIB, 1, "MiB")
    if "bytes" in which:
        yield Row("A closed record's sample rows, to dmon's text", *sample_bytes(), 0.25, "bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="*", default=["cpu", "govern", "memory", "bytes"])
    parser.add_argument("--interval", type=float, default=300, help="for memory; 1 is slow")
    args = parser.parse_args()
    sys.exit(print_rows(rows(args.which, args.interval)))
