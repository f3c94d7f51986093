"""Checks `ps`, `hold` and the findings on an otherwise idle GPU 0. It changes no setting.

python benchmarks/real_processes.py [CHECK...]   # needs nvidia-smi and torch; exits 1 on a mismatch
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SECONDS = 6  # of each PyTorch workload
WASTE = {"idle", "holding", "shallow", "cpu-bound", "foreign", "leftover"}
GPUHOOKS = [sys.executable, "-m", "gpuhooks"]

TORCH = """
import os, time, torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
def work():
    {}
    torch.cuda.synchronize()
work()
open(os.environ["GPUHOOKS_ROOT"] + "/working", "w").write(str(os.getpid()))
end = time.time() + {}
while time.time() < end:
    work()
"""
MATMUL = TORCH.format("for _ in range(50): a @ a", SECONDS)
ONE_THREAD = TORCH.format("torch.cuda._sleep(400_000_000)", SECONDS)
RESERVE = """
import os, time
from gpuhooks.hardware.nvidia.cuda import Cuda
Cuda(os.environ.get("GPUHOOKS_SIMULATOR"), os.environ["CUDA_VISIBLE_DEVICES"]).reserve(8192)
time.sleep(4)
"""

failures = []


def check(what, good, seen):
    print(f"{'ok  ' if good else 'FAIL'}  {what}: {seen}", flush=True)
    if not good:
        failures.append(what)


def gpuhooks(*argv):
    return subprocess.run([*GPUHOOKS, *argv], capture_output=True, text=True)


def as_json(*argv):
    done = gpuhooks(*argv, "--json")
    print(done.stderr, end="")
    return json.loads(done.stdout or "[]")


def smi(query):
    command = ["nvidia-smi", "-i", "0", query, "--format=csv,noheader,nounits"]
    return [line.split(", ") for line in subprocess.check_output(command, text=True).splitlines()]


def smi_processes():
    return {int(pid): int(mib) for pid, mib in smi("--query-compute-apps=pid,used_memory")}


def start_job(*command):
    Path(os.environ["GPUHOOKS_ROOT"], "working").unlink(missing_ok=True)
    run = [*GPUHOOKS, "run", "--gpus", "0", "--gpu-sample", "0.25s", "--json", "--", *command]
    return subprocess.Popen(run, stdout=subprocess.PIPE)


def expect(what, job, wanted, allowed=()):
    """Check the job's waste findings, and return them by kind."""
    findings = json.loads(job.communicate()[0])["findings"]
    found = {finding["kind"]: finding["message"] for finding in findings}
    good = job.returncode == 0 and (set(found) & WASTE) - set(allowed) == set(wanted)
    check(f"{what} gives {', '.join(wanted) or 'no waste finding'}", good, found)
    return found


def idle():
    expect("sleeping", start_job("sleep", "3"), ["idle"])


def holding():
    expect("keeping 8 GiB", start_job(sys.executable, "-c", RESERVE), ["holding"])


def shallow():
    expect("one busy thread", start_job(sys.executable, "-c", ONE_THREAD), ["shallow"])


def matmul():
    job = start_job(sys.executable, "-c", MATMUL)
    working = Path(os.environ["GPUHOOKS_ROOT"], "working")
    while job.poll() is None and not working.exists():
        time.sleep(0.1)
    time.sleep(3.2)  # the window of per-process utilisation
    rows = [row for row in as_json("ps") if 0 in (row["nvml_indices"] or ())]
    ours, theirs = {row["pid"]: row["gpu_memory_mib"] for row in rows}, smi_processes()
    check("ps has nvidia-smi's PIDs and MiB", ours == theirs != {}, f"{ours}, nvidia-smi {theirs}")
    for row in rows:
        check(
            "ps shows it busy, in its job", row["job_id"] and (row["gpu_util_pct"] or 0) > 70, row
        )
        print(gpuhooks("ps", str(row["job_id"]), "--pipe").stdout, end="")
    expect("a matrix product", job, [])


def hold():
    ask = ("hold", "--gpu", "0", "--memory", "30G", "--for", "1m")
    ((uuid, total_mib),) = smi("--query-gpu=uuid,memory.total")
    done = gpuhooks("hold", "--gpu", "0", "--memory", f"{int(total_mib) - 700}M")
    check("too much is refused", done.returncode == 1, done.stderr.strip())
    made = as_json(*ask)
    check("hold is on nvidia-smi's GPU 0", [one["uuid"] for one in made] == [uuid], made)
    if not made:
        return
    job, pid = start_job("sleep", "3"), made[0]["pid"]
    used = smi_processes()
    check("nvidia-smi shows 30 GiB and a context", 30720 <= used.get(pid, 0) < 31744, used)
    check("repeating changes nothing", as_json(*ask) == made == as_json("hold", "--list"), pid)
    rows = [(r["pid"], r["gpu_memory_mib"]) for r in as_json("ps") if r["kind"] == "hold"]
    check("ps names the hold", rows == [(pid, used.get(pid))], rows)
    print(gpuhooks("ps").stdout, end="")
    message = expect("a job beside a hold", job, ["foreign"], allowed=["idle"]).get("foreign", "")
    check("the finding names the hold", str(pid) in message and "hold" in message, message)
    released = gpuhooks("hold", "--release").stdout.strip()
    check("release frees it", pid not in smi_processes(), released)

    made = as_json("hold", "--gpu", uuid, "--memory", "1G", "--for", "2s")
    time.sleep(max(0, made[0]["until"] + 1 - time.time()) if made else 0)
    check("a hold expires", made and not smi_processes(), made)


def main(names):
    checks = {one.__name__: one for one in (idle, holding, hold, shallow, matmul)}
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as root:
        Path(root, "gpuhooks.yaml").write_text("version: 1\nmode: observe\n")
        os.environ.update(GPUHOOKS_ROOT=root, XDG_STATE_HOME=root, SLURM_CONF=f"{root}/slurm.conf")
        if as_json("hold", "--list") or smi_processes():
            sys.exit("GPU 0 is in use, or there is a hold: this needs an idle machine")
        try:
            for name in names or checks:
                checks[name]()
        finally:
            gpuhooks("hold", "--release")
    print(f"{len(failures)} failed, in {time.monotonic() - began:.0f} s")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
