"""Plays a job's shape through the real sampler: what its GPUs, its cgroup and /proc show."""

import copy
import time
from dataclasses import dataclass, field
from pathlib import Path

from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.node.capture.owners import CLOCK_TICKS
from gpuhooks.records import store
from gpuhooks.records.gpu_totals import Quiet, Spent, Stat
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.slurm import cgroup
from support.replay import Replay

_OLD_SERIES = ("power_w", "util_pct", "memory_used_mib", "sm_clock_mhz")


@dataclass
class Stage:
    seconds: float
    util: object = 0  # one for all the GPUs, or a tuple
    cpus: float = 0  # that are busy
    busiest: float = 0  # CPUs, in one process
    mib: object = 30720  # like `util`
    more: dict = field(default_factory=dict)  # columns of the simulator's recording


@dataclass
class Shape:
    stages: list
    step_s: float = 10
    gpus: int = 1
    cpus: int = 8
    state: object = "COMPLETED"  # None while it runs
    suspended_s: int = 0
    model: str = "h100"
    queued: int = 0  # more processes, which /proc shows as waiting for a CPU
    slice_work: str = ""  # the simulator's load on a MIG slice, in place of `util`
    job: dict = field(default_factory=dict)  # fields of its summary


def play(shape, folder):
    """Return the job's summary, with Slurm's facts."""
    with Replay(folder, f"{shape.gpus}x{shape.model}") as replay:
        replay.now += -replay.now % shape.step_s  # Samples are taken on a grid.
        job = {"migs": [1], **shape.job} if shape.slice_work else shape.job
        claim = replay.start(7, range(shape.gpus), 1 + shape.queued, interval_s=shape.step_s, **job)
        pid = replay.pids[7][0]
        cpus = _Cpus(replay, claim, shape.cpus, Path(folder))
        if shape.slice_work:
            replay.sim.save_load(0, Load(pid, shape.slice_work, 8000, time.monotonic(), mig=1))
        for stage in shape.stages:
            for index in range(0 if shape.slice_work else shape.gpus):
                util, mib = (v[index] if type(v) is tuple else v for v in (stage.util, stage.mib))
                held, work = ({pid: mib}, {pid: util}) if mib else ({}, {})
                shown = {"memory": held, "work": work, "memory_used_mib": mib, **stage.more}
                replay.show(index, 80 + 5 * util, util, **shown)
            for _ in range(round(stage.seconds / shape.step_s)):
                cpus.use(stage, shape.step_s)
                replay.run(shape.step_s, shape.step_s)
        if shape.state:
            summary = replay.end(claim)
        else:
            replay.kill_sampler()  # which saves its totals
            summary = store.load(claim.record)
    elapsed_s = round(summary.totals.elapsed_s) - shape.suspended_s
    facts = SlurmFacts(state=shape.state, elapsed_s=elapsed_s, suspended_s=shape.suspended_s)
    facts.cpus = shape.cpus
    summary.learn(facts)
    return summary


class _Cpus:
    """The replay's clock outruns the kernel's counters, so the sampler is given files of ours."""

    def __init__(self, replay, claim, cpus, folder):
        self._job, self._folder = replay.sampler._jobs[claim.id], folder
        self._stats = {pid: Path(f"/proc/{pid}/stat").read_text().split() for pid in replay.pids[7]}
        self._all_s = self._busiest_s = 0
        host = self._job.totals.host
        host.cpus, host.node_cpus, host.cgroups = cpus, 128, {cgroup.CPU: f"{folder}/cpu.stat"}

    def use(self, stage, seconds):
        self._all_s += stage.cpus * seconds
        (self._folder / "cpu.stat").write_text(f"usage_usec {round(self._all_s * 1e6)}\n")
        all_followed = self._job._processes._followed
        self._busiest_s += stage.busiest * seconds if all_followed else 0
        for at, (pid, fields) in enumerate(self._stats.items()):
            if followed := all_followed.get(pid):
                fields[2], fields[13] = "R" if at else "S", round(self._busiest_s * CLOCK_TICKS)
                followed.path = f"{self._folder}/{pid}.stat"
                Path(followed.path).write_text(" ".join(map(str, fields)))


def as_of_0_1(summary):
    """A copy without what later versions added. Its processes share the job's CPU time."""
    old = copy.deepcopy(summary)
    for process in old.totals.processes.values():
        process.cpu_s = old.totals.host.cpu_s / len(old.totals.processes)
    old.totals.host = None
    for seen in old.totals.gpus.values():
        seen.use_pct, seen.held_mib, seen.underfed_cpus_busy = Stat(), Stat(), Stat()
        seen.quiet.cpus_busy, seen.long_quiet.cpus_busy = Stat(), Stat()
        seen.short_quiet, seen.underfed, seen.underfed_runnable = Quiet(), Spent(), Stat()
        seen.series = {name: its for name, its in seen.series.items() if name in _OLD_SERIES}
    return old
