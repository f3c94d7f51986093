"""Times the launchers on a real driver. They only observe.

Run it as root, or as any user whose tasks may open the GPU. It needs no Slurm.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pynvml
from measuring import Row, interleaved, print_rows, timed


def gpuhooks(*argv, env):
    command = [sys.executable, "-m", "gpuhooks", *map(str, argv)]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True).stdout


def measure(folder):
    (folder / "gpuhooks.yaml").write_text("mode: observe\n")  # in place of any in /etc/slurm
    site = {"SLURM_CONF": f"{folder}/slurm.conf", "GPUHOOKS_ROOT": str(folder)}
    site |= {"SLURMD_NODENAME": "n1", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    gpu = json.loads(gpuhooks("devices", "--json", env=site))[0]
    lines = gpuhooks("setup", folder / "hooks", env=site)
    (folder / "slurm.conf").write_text(f"{lines}GresTypes=gpu\nNodeName=n1 Gres=gpu:1\n")
    (folder / "gres.conf").write_text(f"Name=gpu File=/dev/nvidia{gpu['minor']}\n")
    python = [os.path.realpath(sys.executable), "-IS", "-c"]
    binding = f"import sys; sys.path.append({os.path.dirname(pynvml.__file__)!r}); import pynvml"

    def one_round(job):
        env = site | {"SLURM_JOB_ID": str(job), "SLURM_JOB_GPUS": "0", "CUDA_VISIBLE_DEVICES": "0"}
        env |= {"SLURM_JOB_UID": str(os.getuid()), "SLURM_JOB_GID": str(os.getgid())}
        times = {"pynvml": timed([*python, f"{binding}; pynvml.nvmlInit()"], site)}
        times["prolog"] = timed([folder / "hooks/prolog"], env)
        time.sleep(0.8)
        times["python"] = timed([*python, "pass"], site)
        times["task"] = timed([folder / "hooks/task-prolog"], env)
        times["epilog"] = timed([folder / "hooks/epilog"], env | {"SLURM_JOB_EXIT_CODE": "0"})
        time.sleep(0.6)
        report = json.loads(gpuhooks("report", job, "--json", env=site))
        (seen,) = report["gpus"]
        assert report["complete"] and seen["samples"] and seen["uuid"] == gpu["uuid"], report
        assert seen["energy_method"] == "counter" and not seen["settings"], report
        return times

    got = interleaved(one_round, 11)
    print(gpu["name"], "with driver", gpu["driver_version"])
    print(gpuhooks("report", 100, env=site), gpuhooks("doctor", env=site), sep="\n")
    return [
        Row("Prolog: one GPU observed, sampler started", got["prolog"], got["pynvml"], 2.5),
        Row("Epilog: one GPU observed", got["epilog"], got["pynvml"], 2.5),
        Row("TaskProlog with something to do", got["task"], got["python"], 1.5),
    ]


with tempfile.TemporaryDirectory() as name:
    os.chmod(name, 0o755)
    rows = measure(Path(name))
sys.exit(print_rows(rows))
