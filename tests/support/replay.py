"""The real sampler on a clock of our own, so that hours and recordings take no time to play."""

import csv
import itertools
import os
import signal
import time
from pathlib import Path

from gpuhooks.hardware.device import TIMINGS, Simulation
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.node.capture.sampler import Sampler
from gpuhooks.node.control import drop
from gpuhooks.node.control.claims import Claim, ClaimedGpu, Claims
from gpuhooks.node.site import Site
from gpuhooks.records import energy, rows, store
from gpuhooks.records.summary import COMPLETE, FORMAT, GpuRecord, Summary
from gpuhooks.slurm.job import Job
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import read_stat

H100 = Path(__file__).parents[1] / "data/h100"


def trace():
    return list(csv.DictReader((H100 / "trace.csv").read_text().splitlines()))


def phases():
    return {name: list(its) for name, its in itertools.groupby(trace(), lambda row: row["phase"])}


class Replay:
    """Stands in for the Prolog and the Epilog. A job is a shell, as under `gpuhooks run`."""

    def __init__(self, folder, gpus="h100", **site):
        self.layout = Layout(str(folder), "n1")
        self.sim = Node(Simulation(self.layout.simulator, "n1", gpus, timing=TIMINGS["instant"]))
        self.site = Site(f"{folder}/spool", f"{folder}/log", simulation=self.sim.simulation, **site)
        self.claims, self.helpers, self.pids = Claims(self.layout), [], {}
        self.now, self._shells, self._shown = 1000.0, [], {}
        self.summaries = {}
        self.layout.create()
        self.restart_sampler()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for shell in self._shells:
            os.killpg(shell, signal.SIGKILL)
            os.waitpid(shell, 0)
        with self.claims.lock():
            for name in self.claims.live_ids():
                self.claims.end(name)
        self._poke()

    def restart_sampler(self):
        self.sampler = Sampler(self.layout, lambda *argv: self.helpers.append(argv))
        self._poke()

    def _poke(self):
        if self.sampler:
            self.sampler.follow_claims(self.now)

    def kill_sampler(self):
        for job in self.sampler._jobs.values():
            job.close()
        self.sampler = None

    def _spawn(self, count, command):
        out, into = os.pipe()
        script = f"for n in $(seq {count}); do {command} >/dev/null & echo $!; done; exec >&-; wait"
        actions = [(os.POSIX_SPAWN_DUP2, into, 1)]
        argv = ["sh", "-c", script]
        shell = os.posix_spawn("/bin/sh", argv, os.environ, file_actions=actions, setpgroup=0)
        self._shells.append(shell)
        os.close(into)
        with open(out) as lines:
            return shell, [int(line) for line in lines]

    def outsider(self, name="sleep"):
        """The PID of a process of no job's."""
        os.symlink("/bin/sleep", program := f"{self.layout.root}/{name}")
        (pid,) = self._spawn(1, f"'{program}' 3600")[1]
        while read_stat(pid).name != name[:15]:
            time.sleep(0.001)
        return pid

    def start(self, job_id, gpus=(0,), processes=1, command="sleep 3600", migs=(), **fields):
        """Return the claim. The PIDs of the job's processes are in `pids`, by its id."""
        shell, self.pids[job_id] = self._spawn(processes, command)
        job = Job(str(job_id), "n1", os.getuid(), os.getgid(), "someone", runner_pid=shell)
        claim = Claim(
            Claim.FORMAT, f"{job_id}.{read_stat(shell).start_ticks}", job, self.site, started=True
        )
        policing = fields.pop("policing", None)
        claim.policing = policing or claim.policing
        self.summaries[claim.id] = summary = Summary(
            FORMAT, job.id, 0, "n1", job.uid, job.gid, job.user, time.time(), self.now, **fields
        )
        for index in gpus:
            uuid, card = self.sim.uuids[index], self.sim.cards[index]
            gpu = GpuRecord(uuid, card.model.name, index, memory_total_mib=card.model.memory_mib)
            gpu.jobs_at_start = 1 + len(self.claims.on(uuid))
            if index not in self._shown:
                self.pin(index, {"power_mw": "80000", "energy_mj": "0"})
            gpu.energy_start_mj = self.counter_mj(index)
            gpu.mig_uuids = [self.sim.uuid("MIG", index, number) for number in migs]
            sevenths = sum(int(card.mig_profiles[number - 1][0]) for number in migs)
            gpu.mig_share = sevenths / 8 or None
            summary.gpus.append(gpu)
            claim.gpus.append(ClaimedGpu(uuid, shareable=True, recorded=True))
        claim.record = store.folder_for(self.site.spool, summary)
        self.claims.begin(claim.id)
        self.claims.drafts.save(claim.id, summary)
        self.claims.save(claim)
        drop.create(f"{self.layout.drop}/{claim.id}", job.uid)
        store.save(claim.record, summary, claim.readers)
        self._poke()
        return claim

    def end(self, claim):
        """Return its closed summary."""
        with self.claims.lock():
            self.claims.end(claim.id)
        self._poke()
        summary = self.summaries[claim.id]
        summary.state, summary.duration_s = COMPLETE, self.now - summary.started_boot_s
        for gpu in summary.gpus:
            gpu.energy_end_mj = self.counter_mj(gpu.nvml_index)
        energy.add_totals(summary, store.load_totals(claim.record))
        rows.compress(claim.record, claim.readers)
        return summary

    def counter_mj(self, index):
        if "TotalEnergy" in self.sim.cards[index].model.unsupported:
            return None
        return int(self._shown.get(index, {}).get("energy_mj", 0))

    def pin(self, index, row):
        self._shown[index] = row
        with self.sim.changing(index) as state:
            state.pinned = row

    def show(self, index=0, watts=80, util=0, sm=None, memory=None, work=None, **more):
        """What a GPU reads from now on. `memory` and `work` are by PID."""
        row = {
            "power_mw": watts * 1000, "gpu_util": util, "sm_active": util if sm is None else sm,
            "mem_util": 0, "processes": _pairs(memory), "process_sm": _pairs(work),
            "energy_mj": self._shown.get(index, {}).get("energy_mj", 0), **more,
        }  # fmt: skip
        self.pin(index, {name: str(value) for name, value in row.items()})

    def run(self, seconds, step_s=1):
        """Let time pass, with each counter following the power that `show` gave."""
        for _ in range(round(seconds / step_s)):
            self.now += step_s
            for index, row in self._shown.items():
                more_mj = round(float(row["power_mw"]) * step_s)
                self.pin(index, {**row, "energy_mj": str(int(row["energy_mj"]) + more_mj)})
            if self.sampler:
                self.sampler.step(self.now)

    def play(self, recorded, pids=None, every=10):
        """Play rows of the recording at a tenth of their rate, with our PIDs in place of its."""
        start, pids = self.now - float(recorded[0]["unix_time"]), pids or {}
        for at in [*range(0, len(recorded) - 1, every), len(recorded) - 1]:
            # The driver gives each process's mean over the window asked for, from its samples.
            window = [
                r["process_sm"] for r in recorded[max(0, at - 40) : at + 1] if r["process_sm"]
            ]
            work = {}
            for pid, percent in (pair.split(":") for text in window for pair in text.split()):
                work[pid] = work.get(pid, 0) + int(percent) / len(window)
            memory = dict(pair.split(":") for pair in recorded[at]["processes"].split())
            columns = {"processes": memory, "process_sm": {p: round(n) for p, n in work.items()}}
            ours = {
                column: _pairs({pids[int(p)]: n for p, n in pairs.items() if int(p) in pids})
                for column, pairs in columns.items()
            }
            self.pin(0, {**recorded[at], **ours})
            self.now = start + float(recorded[at]["unix_time"])
            self.sampler.step(self.now)


def _pairs(by_pid):
    return " ".join(f"{pid}:{value}" for pid, value in (by_pid or {}).items())
