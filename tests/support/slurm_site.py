"""The hooks, on simulated GPUs, under a real two-node Slurm."""

import contextlib
import csv
import json
import os
import re
from pathlib import Path

from gpuhooks.system.watchdog import remember_deadline
from support.cluster import NODES, SLOWNESS, Cluster, public_folder
from support.site import CONFIG, Site

USER, OTHER_USER = "nobody", "daemon"
REQUEST = "--comment=gpu-clock=1320 gpu-power=300"
SET = {"clock": [1320, 1320], "power": 300}

# Commands for jobs, in the folder that they start in.
COMMANDS = {
    # Stays until the test lets the job go.
    "hold": 'until [ -e "$SLURM_JOB_ID.go" ]; do sleep {pause}; done',
    # Notes the node's GPUs as it finds them, and loads the task's Nth until the job is let go.
    "work": """\
note=$SLURM_JOB_ID.$SLURMD_NODENAME.$SLURM_LOCALID
{gpuhooks} simulate show --json >"$note.gpus"
{gpuhooks} simulate load --gpu "$SLURM_LOCALID" --work membw --seconds 3600 &
echo $! >"$note.pid"
./hold
kill $!
exit "${{1:-0}}"
""",
}


class Lab(Site):
    def __init__(self, folder, installation, extra_conf="", **cluster_options):
        super().__init__(folder, installation)
        self.slurm = Cluster(folder, self.conf_lines + extra_conf, **cluster_options)
        self.work = self.slurm.work
        # Until it has read the config, a node's first Prolog has the default deadline, which
        # under emulation goes on imports.
        for layout in map(self.layout, self.slurm.nodes):
            layout.create()
            remember_deadline(layout, float(self.config["deadline"].rstrip("s")))

    def configure(self, capture=None, **changes):
        super().configure(capture={**CONFIG["capture"], **(capture or {})}, **changes)

    @contextlib.contextmanager
    def running(self):
        try:
            with self.slurm:
                for name, text in COMMANDS.items():
                    text = text.format(gpuhooks=self.installation.gpuhooks, pause=0.1 * SLOWNESS)
                    self.write_command(name, text)
                yield self
        finally:
            self.end_processes()

    @contextlib.contextmanager
    def for_one_test(self):
        """However the test leaves its jobs, their end must leave the nodes up and at rest."""
        for node in NODES:
            Path(self.sim(node).folder, "writes.log").unlink(missing_ok=True)
        try:
            yield self
            for node in NODES:
                self.sim(node).set_faults()
            self.slurm.cancel_jobs()
            self.slurm.wait_idle()
            self.assert_at_rest(*NODES)
        finally:
            self.configure()

    @contextlib.contextmanager
    def skipping_epilogs(self):
        epilog, aside = self.hooks / "epilog", self.hooks / "aside"
        os.link(epilog, aside)
        self.write_command("nothing", "exit 0").rename(epilog)
        try:
            yield
        finally:
            aside.rename(epilog)

    def write_command(self, name, text):
        path = self.work / name
        path.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    def submit(self, *args, script="./hold", user=USER, exported=()):
        return self.slurm.sbatch(*args, script=script, user=user, exported=exported)

    def start(self, *args, script="./hold", user=USER):
        """Submit a job and wait for its script to begin."""
        job = self.submit(*args, script=f'touch "$SLURM_JOB_ID.began"\n{script}', user=user)
        self.until((self.work / f"{job}.began").exists, f"job {job} to begin")
        return job

    def batch(self, *args, script, user=USER):
        """Run a job to its end. Return its id, its state and its output."""
        job = self.submit(*args, script=script, user=user)
        return job, self.slurm.wait(job)["JobState"], self.slurm.output(job)

    def finish(self, job):
        """Let a job go, and return its last state."""
        (self.work / f"{job}.go").touch()
        return self.slurm.wait(job)["JobState"]

    def until(self, ready, what):
        return self.slurm.until(ready, what)

    def job_named(self, name):
        """For srun and salloc, which don't print the id."""
        squeue = ("squeue", "--noheader", "--states=all", f"--name={name}", "--format=%A")
        return self.until(lambda: self.slurm.run(*squeue).stdout.split(), f"job {name}")[-1]

    def noted(self, name):
        """The text of a file that a job writes, once its line is whole."""
        path = self.work / name
        self.until(lambda: path.exists() and path.read_text().endswith("\n"), name)
        return path.read_text().strip()

    def minors(self, job):
        """By node, the minors of the GPUs that the controller gave to a running job."""
        text = self.slurm.run("scontrol", "--details", "show", "job", job, check=True).stdout
        found = {}
        for nodes, given in re.findall(r" Nodes=(\S+) .*GRES=\S*\((\S+)\)", text):
            if given.startswith("IDX:"):
                spans = [[*map(int, span.split("-"))] for span in given[4:].split(",")]
                minors = [minor for span in spans for minor in range(span[0], span[-1] + 1)]
            else:  # 24.11 has each GPU's part of a shared GRES: 0/100,10/100
                minors = [at for at, part in enumerate(given.split(",")) if part[0] != "0"]
            found |= dict.fromkeys(NODES if "[" in nodes else [nodes], minors)
        return found

    def first_seen(self, job, node, task=0):
        """By minor, the clock and power limit that `work` found."""
        gpus = json.loads(self.noted(f"{job}.{node}.{task}.gpus"))
        return {gpu["minor"]: (gpu["sm_clock_mhz"], gpu["power_limit_w"]) for gpu in gpus}

    def worker(self, job, node, task=0):
        """The PID of `work`'s load, once the sampler has seen it on a GPU."""
        pid = int(self.noted(f"{job}.{node}.{task}.pid"))
        self.until(lambda: self.gpus_of(job, node, pid), f"process {pid} to be sampled")
        return pid

    def live_rows(self, job, node, name):
        """The whole rows, so far, of a running job's file on one node."""
        paths = sorted(self.spool.glob(f"*/{job}/*.{node}/{name}"))
        text = paths[-1].read_text() if paths else ""
        return list(csv.DictReader(text[: text.rfind("\n")].splitlines()[1:])) if text else []

    def gpus_of(self, job, node, pid):
        rows = self.live_rows(job, node, "processes.csv")
        return {row["gpu"] for row in rows if row["pid"] == str(pid) and row["gpu"]}

    def wait_for_samples(self, job, node="n1", ticks=3):
        def count():
            return len({row["elapsed_s"] for row in self.live_rows(job, node, "samples.csv")})

        wanted = count() + ticks
        self.until(lambda: count() >= wanted, f"samples of job {job}")


@contextlib.contextmanager
def open_lab(installation, **options):
    with public_folder() as folder, Lab(folder, installation, **options).running() as lab:
        yield lab
