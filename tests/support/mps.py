"""What the MPS tests look at: exports, daemons, and CUDA processes on simulated GPUs."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil

from support.site import as_user

EXCLUSIVE = {"compute_mode": 3}
PID_FILE = "nvidia-cuda-mps-control.pid"
PIPES, PERCENTAGE = "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
TEN = {PERCENTAGE: 10}  # how the Prolog knows a job with gres/mps

# Says what it got, and stays a client until its input ends.
CLIENT = """
import json, os, sys
sys.path.append({lib!r})
from gpuhooks.hardware.simulator import mps_client
c = mps_client.connect(os.environ)
print(json.dumps(c and dict(server=c.server, uuids=c.uuids, sms=c.sm_count(132))), flush=True)
sys.stdin.read()
"""


def exports(output):
    lines = (line.split(" ", 1) for line in output.splitlines())
    return dict(text.split("=", 1) for verb, text in lines if verb == "export")


def pipes_of(node, job, gpus="0", **more):
    return Path(exports(node.task_prolog(job, gpus, **more))[PIPES])


def daemons(site, option="-d"):
    """By pipe folder. With "--server", their servers."""
    found = {}
    for process in site.processes(option):
        with contextlib.suppress(psutil.Error, KeyError):  # it is on its way out
            folder = Path(process.environ()[PIPES])
            assert folder not in found
            found[folder] = process
    return found


def assert_no_mps(site, node="n1"):
    layout = site.layout(node)
    left = [*Path(layout.mps).glob("*"), *Path(layout.private).glob("mps/*")]
    running = [f for f in {**daemons(site), **daemons(site, "--server")} if layout.mps in str(f)]
    assert (left, running) == ([], [])


def client_command(site):
    return [site.installation.python, "-IS", "-c", CLIENT.format(lib=str(site.installation.lib))]


def client(site, env, user=None):
    return subprocess.Popen(
        client_command(site),
        env={name: str(value) for name, value in env.items()},
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        **as_user(user),
    )


def served(site, env, user=None):
    """What a CUDA process with these variables gets. None: it runs without MPS."""
    with client(site, env, user) as process:
        return json.loads(process.stdout.readline())


def control(site, pipes, *options, say="", user=None, **env):
    script = site.installation.lib / "gpuhooks/hardware/simulator/mps_control.py"
    done = subprocess.run(
        [site.installation.python, "-IS", script, site.sim().folder, *options],
        input=say,
        env={PIPES: os.fspath(pipes), **env},
        capture_output=True,
        text=True,
        cwd="/",
        **as_user(user),
    )
    return done.returncode, done.stdout, done.stderr
