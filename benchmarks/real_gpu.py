"""Compares `gpuhooks run` around a PyTorch workload with nvidia-smi. It only observes.

python benchmarks/real_gpu.py     # needs a GPU, nvidia-smi and torch; exits 1 on a mismatch
"""

import datetime
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

WORKLOAD = """
import sys, time, torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
ballast = torch.empty(int(sys.argv[1]) << 30, device="cuda", dtype=torch.uint8)
end = time.time() + 40
while time.time() < end:
    for _ in range(20):
        a @ a
    torch.cuda.synchronize()
    time.sleep(float(sys.argv[2]))
"""


def smi(*options):
    command = ["nvidia-smi", "-i", "0", *options, "--format=csv,noheader,nounits"]
    output = tempfile.TemporaryFile("w+")  # noqa: SIM115
    return subprocess.Popen(command, stdout=output), output


def rows(process, output):
    process.terminate()
    process.wait()
    output.seek(0)
    return [line.strip().split(", ") for line in output if line.endswith("\n")]


def sampler_cost(run):
    """CPU milliseconds a second, and MiB, over twenty seconds in the middle of the job."""
    try:
        run.wait(15)
    except subprocess.TimeoutExpired:
        for process in psutil.process_iter(["cmdline"]):
            if "sampler" in (process.info["cmdline"] or []):
                return round(process.cpu_percent(20) * 10, 1), process.memory_info().rss >> 20
    return None


def main():
    power = smi("--query-gpu=timestamp,power.draw.instant,memory.used", "-lms", "20")
    apps = smi("--query-compute-apps=pid,used_memory", "-lms", "500")
    with tempfile.TemporaryDirectory() as root:
        (config := Path(root, "gpuhooks.yaml")).write_text("version: 1\nmode: observe\n")
        (script := Path(root, "work.py")).write_text(WORKLOAD)
        both = f"{sys.executable} {script} 4 0 & {sys.executable} {script} 12 0.2; wait"
        gpuhooks = [sys.executable, "-m", "gpuhooks"]
        where = ["--root", root, "--config", config]
        run = subprocess.Popen(
            [*gpuhooks, "run", *where, "--gpus", "0", "--json", "--", "sh", "-c", both],
            stdout=subprocess.PIPE,
        )
        cost = sampler_cost(run)
        report = json.loads(run.communicate()[0])
        subprocess.run([*gpuhooks, "report", *where, report["job_id"]], check=True)

    start, samples = report["started_at"], []
    for stamp, watts, mib in rows(*power):
        when = datetime.datetime.strptime(stamp, "%Y/%m/%d %H:%M:%S.%f").timestamp()
        if start <= when <= start + report["duration_s"]:
            samples.append((when, float(watts), int(mib)))
    joules = sum((b[0] - a[0]) * (a[1] + b[1]) / 2 for a, b in zip(samples, samples[1:]))
    peaks = {}
    for pid, mib in rows(*apps):
        peaks[int(pid)] = max(int(mib), peaks.get(int(pid), 0))

    (gpu,) = report["gpus"]
    ours = {p["pid"]: p["gpu_memory_peak_mib"] for p in report["processes"] if p["gpus"]}
    peak_mib = max(mib for *_, mib in samples)
    print(f"\nenergy: {gpu['energy_j']:.0f} J by {gpu['energy_method']}, nvidia-smi {joules:.0f} J")
    print(f"integrated power: {gpu['energy_integrated_j']:.0f} J")
    print(f"peak memory: {gpu['memory_peak_mib']} MiB, nvidia-smi {peak_mib} MiB")
    print(f"MiB by PID: {ours}, nvidia-smi {peaks}")
    print(f"sampler (CPU ms a second, MiB): {cost}")
    # nvidia-smi rounds memory up, and NVML's bytes are rounded down here.
    same = abs(gpu["memory_peak_mib"] - peak_mib) <= 1 and ours == peaks and len(ours) == 2
    return 0 if same and abs(gpu["energy_j"] / joules - 1) <= 0.02 else 1


if __name__ == "__main__":
    sys.exit(main())
