"""Pushes short jobs through a real Slurm, with random cancels, kills and driver faults.

Exits 1 if a node drains, a GPU is left set, a job has no record or anything leaks. The seed fixes
the jobs and the order of the mishaps, but not which job each mishap meets.
"""

import argparse
import collections
import contextlib
import json
import random
import subprocess
import sys
import time

import psutil
import pynvml

from gpuhooks.hardware.simulator.node import Fault
from support import cluster
from support.cluster import NODES, SLOWNESS, public_folder
from support.installation import Installation
from support.slurm_site import OTHER_USER, REQUEST, SET, USER, open_lab

QUEUED_AT_ONCE = 12
COMMENTS = (
    "",
    "gpu-clock=1320",
    "gpu-clock=900-1200 gpu-power=300",
    "gpu-mem-clock=high gpu-compute-mode=exclusive",
    "gpu-power=250 gpu-optional",
    "gpu-mps",
    "gpu-power=900",
)
SCRIPTS = ("true", "exit 3", "sleep 0.5", "srun true", "kill -9 $$", "{load} --seconds 0.5")
CALLS = ("*Set*", "*Reset*", "*Energy*", "*Handle*", "*Processes*", "nvmlInit*", "nvmlDevice*")
EFFECTS = ("error", "hang", "delay", "ignore", "wild", "garbled")
CODES = (pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION)


class Mishaps:
    def __init__(self, lab, seed, spared):
        self._lab, self._random, self._spared = lab, random.Random(seed), spared
        self._due = 0.0
        self._lift_at = {}
        self.counts = collections.Counter()

    def go_on(self, queued):
        now = time.monotonic()
        for node in [node for node, at in self._lift_at.items() if at <= now]:
            self._lab.sim(node).set_faults()
            del self._lift_at[node]
        if now >= self._due:
            self._due = now + self._random.uniform(0, 1) * SLOWNESS
            mishap = self._random.choices((self._cancel, self._kill, self._fault), (3, 6, 1))[0]
            if name := mishap(random.Random(self._random.random()), queued):
                self.counts[name] += 1

    def lift(self):
        for node in NODES:
            self._lab.sim(node).set_faults()

    def _cancel(self, dice, queued):
        running = [job for job, state in queued.items() if state == "RUNNING"]
        if jobs := running if running and dice.random() < 0.8 else list(queued):
            self._lab.slurm.run("scancel", dice.choice(jobs))
        return jobs and "cancels"

    def _kill(self, dice, _):
        """A hook's worker is a fork of it, and goes by its role."""
        victims = [process for process in self._lab.processes() if process != self._spared]
        with contextlib.suppress(IndexError, psutil.Error):
            victim = dice.choice(victims)
            argv = victim.cmdline()
            victim.kill()
            return f"kills of {argv[argv.index('-c') + 2] if '-c' in argv else 'MPS'}"
        return None

    def _fault(self, dice, _):
        node, effect = dice.choice(NODES), dice.choice(EFFECTS)
        # A reset of a clock lock can't be read back, so one that does nothing can't be noticed.
        call = "*SetPower*" if effect == "ignore" else dice.choice(CALLS)
        gpu = None if call == "nvmlInit*" else dice.choice((None, 0, 1, 2, 3))
        seconds = 0.3 if effect == "delay" else 0
        self._lab.sim(node).set_faults(Fault(call, effect, gpu, dice.choice(CODES), seconds))
        self._lift_at[node] = time.monotonic() + dice.uniform(0.3, 4) * SLOWNESS
        return f"driver faults ({effect})"


class Soak:
    def __init__(self, lab, seed):
        self.lab, self.seed = lab, seed
        self.jobs = []
        self.violations = []
        self._prologs = lab.folder / "prologs"
        self._prologs.touch()
        witness = f'echo "$SLURM_JOB_ID $SLURMD_NODENAME" >>{self._prologs}'
        lab.cli("setup", lab.hooks, "--chain-prolog", lab.write_command("witness", witness))
        # GPUs are lost, and restores fail, on purpose. No other mishap may make one sick.
        health = {"checks": {"lost": "degraded", "unrestored": "degraded"}}
        lab.configure(deadline=f"{3 * SLOWNESS:g}s", health=health, summary="always")

    def run(self, count, seconds):
        lab = self.lab
        # One long job keeps one sampler alive throughout, so that a leak in it would add up.
        anchor = lab.start("-wn2", "--gres=gpu:1", REQUEST, script="exec sleep infinity")
        lab.wait_for_samples(anchor, "n2")
        (sampler,) = lab.processes("sampler")
        at_first = min(self._descriptors(sampler))
        mishaps = Mishaps(lab, self.seed, spared=sampler)
        try:
            peak = self._push(count, time.monotonic() + seconds, mishaps, anchor, sampler)
        finally:
            mishaps.lift()
        print("mishaps:", ", ".join(f"{n} {name}" for name, n in sorted(mishaps.counts.items())))

        self._eventually(lambda: lab.processes() == [sampler], "processes are left")
        for node in NODES:
            done = lab.cli("recover", node=node, check=False)
            print(f"recover on {node}: {done.stdout.strip() or 'nothing to do'}")
            self._expect(done.returncode == 0, f"recover failed on {node}")
        changed = [lab.changed(node) for node in NODES]
        self._expect(changed == [{}, {0: SET}], f"beside the long job, the GPUs have {changed}")
        at_last = min(self._descriptors(sampler))
        print(f"sampler's descriptors: {at_first} at first, {peak} at most, {at_last} at last")
        self._expect(at_last <= at_first, "the sampler leaks descriptors")

        lab.slurm.cancel_jobs()
        self._check_nodes()
        self._check_records()

    def _push(self, count, give_up_at, mishaps, anchor, sampler):
        dice, peak = random.Random(self.seed), 0
        while (queued := self._queued(anchor)) or len(self.jobs) < count:
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"out of time after {len(self.jobs)} jobs, with {queued}")
            if drained := self._drained():
                raise AssertionError(f"drained: {drained}\n{self.lab.slurm.logs()}")
            for _ in range(min(3, QUEUED_AT_ONCE - len(queued), count - len(self.jobs))):
                self._submit(dice)
            for _ in range(5):
                mishaps.go_on(queued)
                time.sleep(0.1)
            peak = max(peak, sampler.num_fds())
        return peak

    def _submit(self, dice):
        load = f"{self.lab.installation.gpuhooks} simulate load"
        options = (
            f"--nodes={dice.choices((1, 2), (5, 1))[0]}",
            f"--gres=gpu:{dice.choices((1, 2), (4, 1))[0]}",
            f"--comment={dice.choice(COMMENTS)}",
        )
        script, user = dice.choice(SCRIPTS).format(load=load), dice.choice((USER, OTHER_USER))
        self.jobs.append(self.lab.submit(*options, script=script, user=user))
        if len(self.jobs) % 100 == 0:
            print(f"{len(self.jobs)} jobs submitted", flush=True)

    def _squeue(self, *options):
        lines = self.lab.slurm.run("squeue", "--noheader", *options, check=True).stdout
        return [line.split("|") for line in lines.splitlines()]

    def _queued(self, anchor):
        return {job: state for job, state in self._squeue("--format=%A|%T") if job != anchor}

    def _drained(self):
        return self.lab.slurm.run("sinfo", "--noheader", "--list-reasons", check=True).stdout

    @staticmethod
    def _descriptors(process):
        for _ in range(20):  # it opens files for a moment at each tick
            yield process.num_fds()
            time.sleep(0.03)

    def _check_nodes(self):
        lab = self.lab
        self._eventually(lambda: {*lab.slurm.node_states().values()} == {"idle"}, "a node is down")
        self._eventually(lambda: not lab.processes(), "processes are left after the last job")
        for node in NODES:
            self._expect(not lab.changed(node), f"{node} is left with {lab.changed(node)}")
            self._expect(not lab.leftovers(node), f"state is left: {lab.leftovers(node)}")
            for event in lab.events(node):
                self._expect("exception" not in event, f"a bug was logged: {event}")
        hidden = [path for top in ("run", "var") for path in (lab.folder / top).rglob(".*")]
        hidden = [path for path in hidden if "simulator" not in path.parts]
        self._expect(not hidden, f"unfinished files are left: {hidden}")

    def _check_records(self):
        prologs = {tuple(line.split()) for line in self._prologs.read_text().splitlines()}
        states = {job: rest for job, *rest in self._squeue("--states=all", "--format=%A|%T|%N")}
        tally = collections.Counter()
        for job in self.jobs:
            state, nodes = states[job]
            served = [node for node in NODES if (job, node) in prologs]
            if not served:
                self._expect(state == "CANCELLED", f"job {job} is {state}, and had no Prolog")
                tally[f"cancelled before its {'Prolog' if nodes else 'allocation'}"] += 1
                continue
            paths = [folder / "summary.json" for folder in self.lab.records(job)]
            summaries = [json.loads(path.read_text()) for path in paths if path.exists()]
            recorded = sorted(summary["node"] for summary in summaries)
            self._expect(recorded == served, f"job {job} ran on {served}; records: {recorded}")
            ends = {summary["state"] for summary in summaries}
            self._expect("running" not in ends, f"job {job} has a record that is still open")
            settings = [s for r in summaries for g in r["gpus"] for s in g["settings"].values()]
            restores = {setting["restore"] for setting in settings}
            self._expect(restores <= {None, "done"}, f"job {job} has restores {restores}")
            tally[f"{'complete' if ends == {'complete'} else 'incomplete'} records"] += 1
        print("jobs:", ", ".join(f"{count} {name}" for name, count in sorted(tally.items())))

    def _expect(self, holds, violation):
        if not holds:
            self.violations.append(violation)

    def _eventually(self, ready, violation):
        try:
            self.lab.until(ready, "the nodes to come to rest")
        except TimeoutError:
            self.violations.append(f"{violation}: {self.lab.processes()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", metavar="DIR", help="copy the logs and the nodes' state there")
    args = parser.parse_args()
    if lacking := cluster.missing():
        sys.exit(f"soak: {lacking}")

    started = time.monotonic()
    with public_folder() as folder, open_lab(Installation(folder)) as lab:
        soak = Soak(lab, args.seed)
        try:
            soak.run(args.jobs, seconds=(120 + 3 * args.jobs) * SLOWNESS)
        except (AssertionError, TimeoutError, psutil.NoSuchProcess) as error:
            soak.violations.append(str(error))
        if args.logs:
            for name in ("run", "var", "slurm-log"):
                subprocess.run(["cp", "-a", lab.folder / name, f"{args.logs}/"], check=False)
    for violation in soak.violations:
        print("VIOLATION:", violation)
    print(
        f"{len(soak.jobs)} jobs in {time.monotonic() - started:.0f} s with seed {args.seed}: "
        f"{len(soak.violations)} violations"
    )
    return int(bool(soak.violations))


if __name__ == "__main__":
    sys.exit(main())
