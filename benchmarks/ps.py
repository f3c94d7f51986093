"""Times `gpuhooks ps` on a job of 256 processes, against ps(1) run once for each PID.

python benchmarks/ps.py     # eight simulated GPUs, with one of the processes on each
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from measuring import Row, print_rows

from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.physics import Load

PROCESSES, GPUS = 256, 8
GPUHOOKS = [sys.executable, "-m", "gpuhooks"]
SCRIPT = f"""
for n in $(seq {PROCESSES - 1}); do sleep 3600 & pids="$pids $!"; done
echo "$GPUHOOKS_SIMULATOR"; echo $$ $pids
read line; kill $pids; wait
"""


@contextlib.contextmanager
def running_job(env):
    """Yields the job's PIDs."""
    run = [*GPUHOOKS, "run", "--simulate", f"{GPUS}xh100", "--gpu-sample", "60s"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*run, "--", "sh", "-c", SCRIPT], env=env, text=True, **pipes) as job:
        node = Node.at(job.stdout.readline().strip())
        pids = job.stdout.readline().split()
        for index in range(GPUS):
            node.save_load(index, Load(int(pids[index]), "matmul", 5000, time.monotonic()))
        yield pids
        job.communicate()


def timed(command, env):
    start = time.perf_counter()
    output = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - start, output.splitlines()


def measure(rounds=3):
    """The median seconds of ours, and of the baseline."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | dict.fromkeys(("TMPDIR", "XDG_STATE_HOME", "GPUHOOKS_ROOT"), folder)
        with running_job(env) as pids:
            rows = json.loads("".join(timed([*GPUHOOKS, "ps", "--json"], env)[1]))
            job_id = next(row["job_id"] for row in rows if str(row["pid"]) == pids[0])
            loop = 'for pid; do ps -o pid,%cpu,rss,args -p "$pid"; done'
            ours, baseline = [], []
            for _ in range(rounds):
                seconds, lines = timed([*GPUHOOKS, "ps", job_id, "--pipe"], env)
                ours.append(seconds)
                assert len(lines) == PROCESSES, len(lines)
                assert sum(bool(line.split("|")[3]) for line in lines) == GPUS
                baseline.append(timed(["sh", "-c", loop, "sh", *pids], env)[0])
    return statistics.median(ours), statistics.median(baseline)


if __name__ == "__main__":
    sys.exit(
        print_rows([Row(f"gpuhooks ps, {PROCESSES} processes, to ps for each", *measure(), 0.15)])
    )
