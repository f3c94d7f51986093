"""What the sampler costs on a real GPU: its CPU against dmon's, and a workload's throughput.

python benchmarks/real_sampler.py     # needs a GPU, nvidia-smi and torch; about three minutes

It only observes. For throughput the sampler is stopped and continued by signal, so that stretches
with and without it alternate within one process's run.
"""

import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SETTLE_S, CPU_S = 32, 30  # a job's first half minute is read more closely
STRETCH_S, PAIRS = 1.0, 26  # a stretch holds one tick
WORKLOAD = """
import sys, time, torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
x = torch.zeros(256, device="cuda")
def matmul():
    for _ in range(4): a @ a
def launches():
    for _ in range(500): x.add_(1)
matmul(); launches(); torch.cuda.synchronize()
print(flush=True)
for line in sys.stdin:
    name, seconds = line.split()
    work, done, start = globals()[name], 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < float(seconds):
        work(); torch.cuda.synchronize(); done += 1
    print(done / elapsed, flush=True)
"""


def cpu_s(pid):
    """Of all its threads, to the nanosecond: /proc/PID/stat counts in hundredths."""
    return time.clock_gettime(~pid << 3 | 2)


def our_sampler(root):
    """The one that this run started, and no other on the machine."""
    for _ in range(50):
        for process in psutil.process_iter(["cmdline", "environ"]):
            argv, env = process.info["cmdline"] or [], process.info["environ"] or {}
            if "sampler" in argv and (root in argv or env.get("XDG_STATE_HOME") == root):
                return process
        time.sleep(0.1)
    sys.exit("no sampler was started")


def work(job, name, seconds):
    print(name, seconds, file=job.stdin, flush=True)
    return float(job.stdout.readline())


def cpu(job, sampler):
    """CPU seconds a second of the sampler and of dmon, side by side under a matrix product."""
    with subprocess.Popen(
        ["nvidia-smi", "dmon", "-i", "0", "-o", "DT"], stdout=subprocess.DEVNULL
    ) as dmon:
        try:
            work(job, "matmul", SETTLE_S)
            pids, began = (sampler.pid, dmon.pid), time.monotonic()
            before = [*map(cpu_s, pids)]
            work(job, "matmul", CPU_S)
            seconds = time.monotonic() - began
            mib = [psutil.Process(pid).memory_info().rss / 2**20 for pid in pids]
            print(f"resident: sampler {mib[0]:.1f} MiB, dmon {mib[1]:.1f} MiB")
            return [(cpu_s(pid) - start) / seconds for pid, start in zip(pids, before)]
        finally:
            dmon.terminate()


def slowdown(job, sampler, name):
    """The mean loss of throughput under the sampler, and twice its standard error, as fractions."""
    losses = []
    work(job, name, 1)
    try:
        for pair in range(PAIRS):
            rates = {}
            for sampled in (True, False) if pair % 2 else (False, True):  # so that drift cancels
                sampler.send_signal(signal.SIGCONT if sampled else signal.SIGSTOP)
                rates[sampled] = work(job, name, STRETCH_S)
            losses.append(1 - rates[True] / rates[False])
    finally:
        sampler.send_signal(signal.SIGCONT)
    return statistics.mean(losses), 2 * statistics.stdev(losses) / math.sqrt(PAIRS)


def main(*run_options):
    with tempfile.TemporaryDirectory() as root:
        (config := Path(root, "gpuhooks.yaml")).write_text("version: 1\nmode: observe\n")
        where = ["--root", root, "--config", config]
        gpuhooks, env = [sys.executable, "-m", "gpuhooks"], {**os.environ, "XDG_STATE_HOME": root}
        argv = [
            *gpuhooks,
            "run",
            *where,
            "--gpus",
            "0",
            *run_options,
            "--",
            sys.executable,
            "-c",
            WORKLOAD,
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(argv, env=env, text=True, **pipes) as job:
            if not job.stdout.readline():
                sys.exit("the workload did not start: it needs a GPU and torch")
            sampler = our_sampler(root)
            ours, dmon = cpu(job, sampler)
            figures = f"sampler {ours * 1e3:.2f} ms, dmon {dmon * 1e3:.2f} ms"
            print(f"CPU a second: {figures}: {ours / dmon:.3f} times (limit 0.2)", flush=True)
            missed = ours / dmon > 0.2
            for name in ("matmul", "launches"):
                loss, noise = slowdown(job, sampler, name)
                print(
                    f"{name}: {loss:+.2%} slower, with a noise of ±{noise:.2%} (limit 0.5 %)",
                    flush=True,
                )
                missed |= loss - noise > 0.005
            job.communicate()
        report = subprocess.check_output([*gpuhooks, "report", *where, "--json"], env=env)
    (gpu,) = json.loads(report)["gpus"]
    on_gpu = [process for process in json.loads(report)["processes"] if process["gpus"]]
    print(
        f"it recorded SM activity {gpu['sm_active_mean_pct']} %, and by process",
        [(p["gpu_memory_peak_mib"], p["gpu_util_mean_pct"]) for p in on_gpu],
    )
    print("findings:", [found["message"] for found in json.loads(report)["findings"]])
    return missed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
