"""gpuhooks in a folder of its own, driven through its commands and its launchers.

As root, gpuhooks could change the GPU. So every command gets one of the two configs here, neither
of which allows a setting, and no job asks for one.
"""

import contextlib
import csv
import gzip
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from .table import Failed

OBSERVE = "version: 1\nmode: observe\n"
# A daemon needs enforce mode. Without `leave`, it would bring exclusive and persistence mode.
MPS = "version: 1\nmps: {compute_mode: leave}\nrules: [{match: {}, allow: {mps: true}}]\n"

NAME = "check-gpu"
LOAD = [sys.executable, "-IS", str(Path(__file__).with_name("load.py"))]
PATIENCE_S = 60
_SOURCE = Path(__file__).parents[2] / "hooks"
_NOT_INHERITED = ("SLURM", "GPUHOOKS_", "CUDA_VISIBLE_DEVICES", "CUDA_MPS_")


def until(ready, seconds=15):
    """Return what `ready` last gave, which is false if the time ran out."""
    end = time.monotonic() + seconds
    while not (value := ready()) and time.monotonic() < end:
        time.sleep(0.05)
    return value


def kinds(report):
    return {finding["kind"] for finding in report["findings"]}


class Load:
    """Our end of a running load.py."""

    def __init__(self, link):
        link.settimeout(PATIENCE_S)
        self._link, self._answers = link, link.makefile()
        self.pid, self.sms = map(int, self._answer().split())

    def begin(self, work, seconds, duty=1):
        self._link.sendall(f"{work} {seconds} {duty}\n".encode())

    def rate(self):
        """Wait for the work that was begun."""
        return float(self._answer())

    def do(self, work, seconds, duty=1):
        self.begin(work, seconds, duty)
        return self.rate()

    def close(self):
        self._answers.close()
        self._link.close()

    def _answer(self):
        if not (line := self._answers.readline()):
            raise Failed("the load ended early")
        return line


class Job:
    """A command in the background. Its loads end by themselves: an MPS client is never killed."""

    def __init__(self, node, argv, load_count, env):
        self.loads, self._node = [], node
        self._output = node.folder / f"job-{len(node.jobs)}.out"
        node.jobs.append(self)
        with socket.socket(socket.AF_UNIX) as listener:
            node.socket.unlink(missing_ok=True)
            listener.bind(str(node.socket))
            listener.listen()
            listener.settimeout(0.1)
            with open(self._output, "w") as output, open(node.errors, "a") as errors:
                self._process = subprocess.Popen(
                    argv,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    start_new_session=True,  # out of the reach of Ctrl-C
                )
            if not until(lambda: self._accept(listener, load_count), PATIENCE_S):
                raise Failed("the load did not start in time")

    def _accept(self, listener, count):
        if len(self.loads) < count:
            if self._process.poll() is not None:
                raise Failed(f"the load did not start: {self._node.last_error()}")
            with contextlib.suppress(socket.timeout):
                self.loads.append(Load(listener.accept()[0]))
        return len(self.loads) == count

    def end(self):
        for load in self.loads:
            load.close()
        return self._process.wait(PATIENCE_S)

    def report(self):
        if status := self.end():
            raise Failed(f"the job exited with {status}: {self._node.last_error()}")
        return json.loads(self._output.read_text())


class Node:
    def __init__(self, folder, gpu, config=OBSERVE):
        self.folder, self.gpu, self.jobs = folder, gpu, []
        self.errors, self.socket = folder / "stderr.txt", folder / "load.sock"
        self.config = folder / "gpuhooks.yaml"
        self.config.write_text(config)
        self.errors.touch()
        self._slurmd_env = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "SLURMD_NODENAME": NAME,
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        }
        paths = filter(None, [str(_SOURCE), os.environ.get("PYTHONPATH")])
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        self.env |= {**self._slurmd_env, "PYTHONPATH": os.pathsep.join(paths)}
        # An ordinary user's `gpuhooks run` keeps its records and its state in these.
        self.env |= {"XDG_STATE_HOME": str(folder), "TMPDIR": str(folder)}

    def _argv(self, command, *options):
        where = ["--root", self.folder, "--node", NAME, "--config", self.config]
        return [sys.executable, "-m", "gpuhooks", command, *map(str, [*where, *options])]

    def command(self, *argv, statuses=(0,)):
        done = self._call(self._argv(*argv), self.env)
        if done.returncode not in statuses:
            raise Failed(f"`{argv[0]}` exited with {done.returncode}: {self.last_error()}")
        return done

    def json(self, *argv, statuses=(0,)):
        return json.loads(self.command(*argv, "--json", statuses=statuses).stdout)

    def status(self):
        return self.json("status", statuses=(0, 1))

    def _call(self, argv, env):
        done = subprocess.run(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        with open(self.errors, "a") as errors:
            errors.write(done.stderr)
        return done

    def last_error(self):
        return self.errors.read_text().strip().rpartition("\n")[2]

    def load(self, mib):
        """A shell command."""
        return shlex.join([*LOAD, str(self.socket), str(mib)])

    def run(self, *commands, loads=0, fast=False, mps=False):
        """Start shell commands side by side under `gpuhooks run`, and wait for their loads."""
        requests = ["--gpu-sample", "0.25s"] * fast + ["--gpu-mps"] * mps
        job = ["sh", "-c", " & ".join([*commands, "wait"])]
        argv = self._argv("run", "--gpus", self.gpu.uuid, "--json", *requests, "--", *job)
        return Job(self, argv, loads, self.env)

    def load_outside(self, mib):
        env = {**self.env, "CUDA_VISIBLE_DEVICES": self.gpu.uuid}
        return Job(self, shlex.split(self.load(mib)), 1, env)

    def set_up(self):
        """The slurm.conf names no controller, so no Slurm command can reach the site's."""
        lines = self.command("setup", self.folder / "hooks").stdout
        (self.folder / "slurm.conf").write_text(
            f"{lines}GresTypes=gpu\nNodeName={NAME} Gres=gpu:1\n"
        )
        (self.folder / "gres.conf").write_text(f"Name=gpu File=/dev/nvidia{self.gpu.minor}\n")

    def launch(self, launcher, job_id):
        """Run a launcher with slurmd's variables, and return how many ms that took."""
        env = {"SLURM_JOB_ID": str(job_id), "SLURM_JOB_GPUS": "0", "CUDA_VISIBLE_DEVICES": "0"}
        env |= {"SLURM_JOB_UID": str(os.getuid()), "SLURM_JOB_GID": str(os.getgid())}
        env |= {"SLURM_JOB_EXIT_CODE": "0"} if launcher == "epilog" else {}
        return self.timed(["/bin/sh", self.folder / "hooks" / launcher], env)  # in spite of noexec

    def timed(self, argv, env=()):
        start = time.perf_counter()
        if status := self._call(argv, {**self._slurmd_env, **dict(env)}).returncode:
            raise Failed(f"{argv[1]} exited with {status}: {self.last_error()}")
        return (time.perf_counter() - start) * 1000

    def rows(self, job_id):
        """The sample rows of a record, open or closed."""
        for path in self.folder.glob(f"**/{job_id}/*/samples.csv*"):
            with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
                rows = csv.DictReader(line for line in file if line[0] != "#" and line[-1] == "\n")
                return [{k: float(v) for k, v in row.items() if v and k != "gpu"} for row in rows]
        return []

    def ledger(self):
        return self._json_lines(f"var/lib/gpuhooks/{NAME}/ledger/**/*.jsonl")

    def log(self):
        return self._json_lines("var/log/gpuhooks/*.log")

    def _json_lines(self, pattern):
        texts = [path.read_text() for path in sorted(self.folder.glob(pattern))]
        return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]

    def processes(self, role=""):
        """The hooks and helpers of this folder, and never those of the site's own gpuhooks."""
        found = []
        for process in psutil.process_iter(["cmdline", "uids"]):
            argv, uids = process.info["cmdline"] or [], process.info["uids"]
            here = any(f"{word}/".startswith(f"{self.folder}/") for word in argv)
            if here and "-IS" in argv and uids.real == os.getuid() and (not role or role in argv):
                found.append(process)
        return found

    def sampler(self):
        if not (found := until(lambda: self.processes("sampler"))):
            raise Failed("no sampler was started")
        return found[0]

    def rest(self):
        """Wait for the work that follows the last job. Return the processes that outstay it."""
        until(lambda: not self.processes())
        return self.processes()

    def close(self):
        """End what is still running, and return how many processes had to be told to."""
        for job in self.jobs:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.end()
        for process in (left := self.rest()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        return len(left)

    @contextlib.contextmanager
    def slurm_job(self, job_id):
        self.launch("prolog", job_id)
        try:
            yield
        finally:
            self.launch("epilog", job_id)
