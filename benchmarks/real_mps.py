"""Checks `gpuhooks run --gpu-mps` on a real GPU, with no setting changed.

python benchmarks/real_mps.py     # needs a GPU, nvidia-cuda-mps-control and torch

Exits 1 if a check fails, and 2, having started nothing, if the plan would call any setter.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from gpuhooks.hardware.backend import Backend
from gpuhooks.policy.config_file import parse_config
from gpuhooks.policy.planner import make_plan
from gpuhooks.policy.request import parse_request
from gpuhooks.slurm.job import Job
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout

CONFIG = """\
version: 1
mps: {compute_mode: leave}
rules: [{match: {}, allow: {mps: true}}]
"""
PIPES = "CUDA_MPS_PIPE_DIRECTORY"
CLIENT = """
import sys, time, torch
a = torch.randn(4096, 4096, device="cuda")
print(torch.cuda.get_device_properties(0).multi_processor_count, flush=True)
end = time.time() + 5
while time.time() < end:
    (a @ a).sum().item()
sys.stdin.read()
"""


def mps_processes(pipes):
    found = []
    for process in psutil.process_iter(["name", "environ", "status"]):
        info = process.info
        if info["name"].startswith("nvidia-cuda-mps") and info["status"] != "zombie":
            found += [process] * ((info["environ"] or {}).get(PIPES) == pipes)
    return found


def ask(command):
    control = ["nvidia-cuda-mps-control"]
    return subprocess.run(control, input=command, capture_output=True, text=True, timeout=20)


def inside(case, notes):
    """The job. It leaves what it saw in the file `notes`."""
    pipes = os.environ[PIPES]
    seen = {"pipes": pipes, "mode": os.stat(pipes).st_mode & 0o777}
    seen["visible"] = os.environ["CUDA_VISIBLE_DEVICES"]
    if case == "killed":
        (daemon,) = mps_processes(pipes)
        daemon.kill()
        time.sleep(0.5)
        seen["restarted"] = Deadline(15).poll(lambda: ask("ps\n").returncode == 0, every=0.5)
    clients = [
        subprocess.Popen(
            [sys.executable, "-c", CLIENT],
            env={**os.environ, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": share},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for share in ("10", "50")
    ]
    seen["sms"] = [int(client.stdout.readline()) for client in clients]
    seen["pids"] = sorted(client.pid for client in clients)
    seen["servers"] = servers = ask("get_server_list\n").stdout.split()
    listed = "".join(ask(f"get_client_list {server}\n").stdout for server in servers)
    seen["clients"] = sorted(map(int, listed.split()))
    for client in clients:
        client.communicate()
    found = mps_processes(pipes)
    seen["processes"] = [[p.pid, p.name(), p.uids().real] for p in found]
    if case == "frozen":
        min(found, key=psutil.Process.create_time).send_signal(signal.SIGSTOP)
    Path(notes).write_text(json.dumps({**seen, "ended": time.monotonic()}))


def would_set(config, gpu):
    job = Job("0", "gpu", os.getuid(), os.getgid(), "", runner_pid=os.getpid())
    plan = make_plan(parse_config(str(config)), job, parse_request("gpu-mps", {}), [gpu])
    planned = map(plan.with_mps, plan.gpus)
    return [str(each) for p in planned for each in (p.settings, p.baseline) if each]


def modes(device):
    return [device.call(f"Get{name}") for name in ("ComputeMode", "PersistenceMode")]


def check(case, root, config, gpu):
    notes = Path(root, f"{case}.json")
    run = [sys.executable, "-m", "gpuhooks", "run", "--root", root, "--config", config]
    run += ["--node", "gpu", "--gpus", gpu.uuid, "--gpu-mps", "--json", "--"]
    job = [sys.executable, __file__, case, notes]
    done = subprocess.run(run + job, stdout=subprocess.PIPE)
    if done.returncode:
        return {"the job runs": False}
    report, seen = json.loads(done.stdout), json.loads(notes.read_text())
    print(f"\n{case}: {seen}\nfrom the job's end to the report: ", end="")
    print(f"{time.monotonic() - seen['ended']:.2f} s\nfindings: {report['findings']}")
    kinds = {finding["kind"] for finding in report["findings"]}
    on_gpu = {process["pid"] for process in report["processes"] if process["gpus"]}
    uids = [uid for _, _, uid in seen["processes"]]
    return {
        "the folder is private, and not under /tmp": seen["mode"] == 0o700
        and not seen["pipes"].startswith("/tmp/"),
        "the job names its GPU by UUID": seen["visible"] == gpu.uuid,
        "both processes are clients of one server": len(seen["servers"]) == 1
        and seen["clients"] == seen["pids"],
        "10 % and 50 % limit their SMs": 4 <= seen["sms"][1] / seen["sms"][0] <= 7,
        "the daemon and its server run as the user": uids == [os.getuid()] * 2,
        "the report has both clients on the GPU": on_gpu >= set(seen["pids"]),
        "the server is neither foreign nor left over": not kinds & {"foreign", "leftover"},
        "a death, and only that, is repaired and reported": (case == "killed")
        == ("fault" in kinds)
        == seen.get("restarted", False),
        "no setting is in the record": not report["gpus"][0]["settings"],
        "nothing is left": not mps_processes(seen["pipes"]) and not os.path.exists(seen["pipes"]),
    }


def main():
    driver, results = Backend(None), {}
    gpu = driver.inventory(Deadline(30)).gpus[0]
    device = driver.device(gpu.uuid)
    # A new root has no journal, so there is nothing for a hook to put back either.
    with tempfile.TemporaryDirectory(prefix="mps-", dir="/dev/shm") as root:
        (config := Path(root, "gpuhooks.yaml")).write_text(CONFIG)
        if settings := would_set(config, gpu):
            print(f"refusing to go on: this would set {', '.join(settings)}", file=sys.stderr)
            return 2
        before = modes(device)
        for case in ("plain", "killed", "frozen"):
            for name, passed in check(case, root, config, gpu).items():
                results[f"{case}: {name}"] = passed
        results["compute and persistence mode are as they were"] = modes(device) == before
        if os.geteuid() == 0:  # anyone else's log goes with the run, and they can set nothing
            log = Path(Layout(root, "gpu").default_log, "gpu.log").read_text()
            results["the log has the jobs, and no setter"] = (
                "job_started" in log and "gpu_changed" not in log
            )
    print(f"\n{gpu.name}, driver {gpu.driver_version}")
    for name, passed in results.items():
        print("ok    " if passed else "FAILED", name)
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(inside(*sys.argv[1:]) if sys.argv[1:] else main())
