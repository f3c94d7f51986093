"""The machine itself as a node, in the chroot or the guest of `tests/packages/run`."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import psutil
import pytest

from support.package_family import family, run

SLOWNESS = float(os.environ.get("GPUHOOKS_TEST_SLOWNESS", "1"))
CONFIG = Path("/etc/slurm/gpuhooks.yaml")
SLURM_CONF = Path("/etc/slurm/slurm.conf")
LAUNCHERS = Path("/usr/libexec/gpuhooks")
MOUNTS = Path("/etc/enroot/mounts.d/50-gpuhooks.fstab")
GPUS = Path("/tmp/gpus")  # the simulator's state, out of the way of an erase
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}
# Slurm runs a pattern's scripts in reverse order.
EACH_ONCE = [*(f"prolog.d/{n}0-site" for n in (3, 2, 1)), "task-prolog.sh", "epilog.sh"]
ENFORCE = f"""\
mode: enforce
deadline: {60 * SLOWNESS:g}s
simulate: 4xh100
capture: {{interval: {0.2 * SLOWNESS:g}s}}
rules: [{{match: {{}}, allow: {{clock: true, power: true}}}}]
"""


def until(ready, what):
    deadline = time.monotonic() + 60 * SLOWNESS
    while not (value := ready()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05 * SLOWNESS)
    return value


def slurm_version():
    return re.search(r"[0-9.]+", run("slurmd", "-V").stdout)[0]


def make_node():
    Path("/run/gpuhooks/n1").mkdir(parents=True)
    GPUS.mkdir()
    Path("/run/gpuhooks/n1/simulator").symlink_to(GPUS)
    for minor in range(4):
        (GPUS / f"nvidia{minor}").touch()
    SLURM_CONF.write_text("GresTypes=gpu\nNodeName=n1 Gres=gpu:4\n")
    SLURM_CONF.with_name("gres.conf").write_text(f"Name=gpu File={GPUS}/nvidia[0-3]\n")


@pytest.fixture(scope="session")
def system():
    family.provide_slurm(slurm_version())


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    return family.rebuild(tmp_path_factory.mktemp("rebuild"))


@pytest.fixture(autouse=True)
def clean(system):
    """Whatever a test has left. `tests/packages/run` loads this module as a plugin."""
    family.purge(check=False)
    for process in processes():
        process.kill()
    for top in ("/run", "/var/lib", "/var/log", "/var/spool", "/opt", "/usr/libexec", "/var/cache"):
        shutil.rmtree(f"{top}/gpuhooks", ignore_errors=True)
    for folder in (GPUS, CONFIG.parent, "/etc/enroot", "/shared"):
        shutil.rmtree(folder, ignore_errors=True)
    CONFIG.parent.mkdir()


def hook(name, job, gpu=0, comment="", folder=LAUNCHERS):
    """With Slurm's own variables and no others: no PATH, HOME or locale. It must exit 0."""
    env = {
        "SLURMD_NODENAME": "n1", "SLURM_JOB_ID": job, "SLURM_JOB_GPUS": gpu,
        "CUDA_VISIBLE_DEVICES": gpu, "SLURM_JOB_UID": 65534, "SLURM_JOB_GID": 65534,
        "SLURM_JOB_USER": "nobody", "SLURM_JOB_COMMENT": comment, "SLURM_JOB_EXIT_CODE": 3 << 8,
    }  # fmt: skip
    user = NOBODY if name.startswith("task") else {}
    done = run(folder / name, env={key: str(value) for key, value in env.items()}, cwd="/", **user)
    return done.stdout + done.stderr


def report(job):
    return json.loads(run("/usr/bin/gpuhooks", "report", job, "--json", env={}, **NOBODY).stdout)


def settings():
    """By GPU, the clock lock and the power limit in watts, where either is not the default."""
    found = {}
    for path in GPUS.glob("gpu?.json"):
        state = json.loads(path.read_text())
        if (now := (state.get("gpu_lock"), state["power_limit_mw"] / 1000)) != (None, 700):
            found[int(path.stem[3:])] = now
    return found


def processes(role=None):
    def ours(argv):
        return argv[4:] and "gpuhooks.entry" in argv[3] and role in (None, argv[4])

    return [p for p in psutil.process_iter(["cmdline"]) if ours(p.info["cmdline"] or [])]


def wait_for_rows(job):
    def size():
        paths = Path("/var/spool/gpuhooks").glob(f"*/{job}/*/samples.csv")
        return sum(path.read_text().count("\n") for path in paths)

    wanted = size() + 4
    until(lambda: size() >= wanted, f"samples of job {job}")


def site_hooks():
    """A site's own scripts, which note each run. Returns their lines for slurm.conf."""
    (SLURM_CONF.parent / "prolog.d").mkdir()
    for name in EACH_ONCE:
        script = SLURM_CONF.parent / name
        script.write_text(f"#!/bin/sh\necho {name} >>/tmp/site-runs.$SLURM_JOB_ID\n")
        script.chmod(0o755)
    return (
        "Prolog=/etc/slurm/prolog.d/*\nTaskProlog=/etc/slurm/task-prolog.sh\n"
        "Epilog=/etc/slurm/epilog.sh\nPrologFlags=Contain"
    )


def site_runs(job):
    return Path(f"/tmp/site-runs.{job}").read_text().split()
