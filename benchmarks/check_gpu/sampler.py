"""What the sampler costs: CPU against dmon's, memory, and a workload's throughput."""

import math
import statistics
import subprocess
import time

import psutil

from .launchers import IMPORT_PYNVML, PYTHON
from .table import at_most, judged, shown, skipped

SETTLE_S, CPU_S = 32, 30  # a job's first half minute is read more closely
STRETCH_S, PAIRS = 1, 24  # a stretch holds one tick
_OWN_MIB = 35
_LOSS_PCT, _NOISE_PCT = 0.5, 2
_NVML_MIB = f"""{IMPORT_PYNVML}; import os
def pages(): return int(open("/proc/self/statm").read().split()[1])
before = pages(); pynvml.nvmlInit()
print((pages() - before) * os.sysconf("SC_PAGE_SIZE") / 2**20)"""


def check(node, gpu):
    job = node.run(node.load(512), loads=1)
    (load,), sampler = job.loads, node.sampler()
    with gpu.logging(node.folder / "dmon.txt", "dmon", "-o", "DT") as dmon:
        load.do("arithmetic", SETTLE_S)
        pids, began = (sampler.pid, dmon.pid), time.monotonic()
        before = [*map(_cpu_ms, pids)]
        load.do("arithmetic", CPU_S)
        seconds = time.monotonic() - began
        ours, theirs = ((_cpu_ms(pid) - start) / seconds for pid, start in zip(pids, before))
        mib, dmon_mib = (psutil.Process(pid).memory_info().rss / 2**20 for pid in pids)
    yield at_most("CPU a second", ours, theirs, "dmon", "ms", times=0.2)
    nvml_mib = float(subprocess.check_output([*PYTHON, _NVML_MIB], timeout=60))
    yield judged(
        "resident memory",
        f"{shown(mib)} MiB",
        f"{shown(nvml_mib)} (NVML), {shown(dmon_mib)} (dmon)",
        f"NVML + {_OWN_MIB} MiB",
        mib <= nvml_mib + _OWN_MIB,
    )
    yield _throughput(load, sampler, "arithmetic", "TFLOP/s")
    yield _throughput(load, sampler, "launches", "a ms")
    job.report()


def _cpu_ms(pid):
    """Of all its threads, to the nanosecond: /proc/PID/stat counts in hundredths of a second."""
    return time.clock_gettime(~pid << 3 | 2) * 1000


def _throughput(load, sampler, work, unit):
    """Stretches with the sampler running and stopped take turns, so that drift cancels."""
    rates = {True: [], False: []}
    load.do(work, STRETCH_S)
    try:
        for pair in range(PAIRS):
            for sampled in (True, False) if pair % 2 else (False, True):
                (sampler.resume if sampled else sampler.suspend)()
                rates[sampled].append(load.do(work, STRETCH_S))
    finally:
        sampler.resume()
    return judge_loss(work, unit, rates[True], rates[False])


def judge_loss(work, unit, sampled, alone):
    """The noise is twice the standard error. Only a loss that stands out of it fails."""
    losses = [100 * (1 - ours / theirs) for ours, theirs in zip(sampled, alone)]
    loss, noise = statistics.fmean(losses), 2 * statistics.stdev(losses) / math.sqrt(len(losses))
    passed = loss - noise <= _LOSS_PCT
    if passed and noise > _NOISE_PCT:
        return skipped(work, f"a noise of ±{noise:.1f} % would hide a loss")
    ours = f"{shown(statistics.fmean(sampled))} {unit} ({-loss:+.2f} ±{noise:.2f} %)"
    theirs = f"{shown(statistics.fmean(alone))} (sampler stopped)"
    return judged(work, ours, theirs, f"-{_LOSS_PCT} %", passed)
