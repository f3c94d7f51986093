"""The sampler over a driver that costs next to nothing, for benchmarks/sampler.py.

Each NVML function, or file of AMD's, is answered by the simulator once, and then from memory.
"""

import collections
import json
import os
import threading
import time

import gpuhooks.node.capture.helpers  # noqa: F401  # for all that a real sampler loads
from gpuhooks.hardware.meters.choice import Machine
from gpuhooks.hardware.nvidia.nvml import pynvml
from gpuhooks.node.capture import sampler as sampler_module
from gpuhooks.node.capture.sampler import Sampler
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.layout import Layout

WARM_UP_S = 120  # a job's first seconds are read more closely
CYCLE_S = 60  # the rarest calls come this often
calls = collections.defaultdict(int)


def remembered(name, function):
    answers = {}

    def answer(handle, *args):
        calls[name] += 1
        try:
            value, code = answers[id(handle)]
        except KeyError:
            try:
                value, code = answers[id(handle)] = function(handle, *args), None
            except pynvml.NVMLError as error:
                value, code = answers[id(handle)] = None, error.value
        if code:
            raise pynvml.NVMLError(code)
        return value

    def counter(handle):
        calls[name] += 1
        return calls[name] * 10**6

    return counter if name == "nvmlDeviceGetTotalEnergyConsumption" else answer


def remember_amds_files():
    from gpuhooks.hardware.simulator.amdgpu import SimulatedSysfs

    def from_memory(function):
        answers = {}

        def answer(sysfs, path):
            calls["sysfs"] += 1
            if path not in answers:
                answers[path] = function(sysfs, path)
            return answers[path]

        return answer

    SimulatedSysfs.read = from_memory(SimulatedSysfs.read)
    SimulatedSysfs.names = from_memory(SimulatedSysfs.names)


def resident_mib():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def cpu(sampler, phase_s):
    """In real time, since a sampler that has slept finds its caches cold.

    Its clock is `phase_s` behind, so that samplers that run side by side each wake up alone.
    """
    clock = sampler_module.boot_time = lambda: boot_time() - phase_s
    start = int(clock()) - WARM_UP_S + 1
    sampler.follow_claims(start)
    for second in range(WARM_UP_S):
        sampler.step(start + second)
    time.sleep(2.5 - clock() % 1)
    sampler.step(int(clock()))
    fifo, poke = os.pipe()
    threading.Timer(CYCLE_S, os.write, (poke, b".")).start()
    calls.clear()
    cpu_s, began = time.process_time(), time.monotonic()
    sampler._sample_until_poked(fifo)
    seconds = time.monotonic() - began
    cpu_s = (time.process_time() - cpu_s) / seconds
    for job in sampler._jobs.values():
        assert job.totals.meter.until_s > job.totals.elapsed_s - 15
        assert (job.totals.host.cpu_source == "cgroup") == bool(job.totals.host.cgroups)
    return {"cpu_s": cpu_s, "calls": {name: count / seconds for name, count in calls.items()}}


def memory(sampler, start, hours, interval_s):
    sampler.follow_claims(start)
    by_hour, ticks = [], round(3600 / interval_s)
    for tick in range(int(hours) * ticks):
        sampler.step(start + tick * interval_s)
        if (tick + 1) % ticks == 0:
            by_hour.append(resident_mib())
    return by_hour


def main(root, vendor, what, *numbers):
    Machine.refresh = lambda _: None  # The parent writes the meter's files, as a kernel would.
    if vendor == "amd":
        remember_amds_files()
    for name, function in list(vars(pynvml).items()):
        per_tick = ("nvmlDeviceGet", "nvmlGpmSampleGet", "nvmlGpmMetricsGet", "nvmlEventSetWait")
        if name.startswith(per_tick) and "Handle" not in name:
            setattr(pynvml, name, remembered(name, function))
    sampler = Sampler(Layout(root, "n1"), lambda *_: None)
    print(json.dumps({"cpu": cpu, "memory": memory}[what](sampler, *map(float, numbers))))
