"""The machine itself as a node, for the tests in the chroot or the guest of `tests/rpm/run`."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

SLOWNESS = float(os.environ.get("GPUHOOKS_TEST_SLOWNESS", "1"))
DIST = Path("/src/dist")
CONFIG = Path("/etc/slurm/gpuhooks.yaml")
SLURM_CONF = Path("/etc/slurm/slurm.conf")
LAUNCHERS = Path("/usr/libexec/gpuhooks")
GPUS = Path("/tmp/gpus")  # the simulator's state, out of the way of an erase
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}
ENFORCE = f"""\
mode: enforce
deadline: {60 * SLOWNESS:g}s
simulate: 4xh100
capture: {{interval: {0.2 * SLOWNESS:g}s}}
rules: [{{match: {{}}, allow: {{clock: true, power: true}}}}]
"""


def run(*argv, check=True, **options):
    done = subprocess.run([*map(str, argv)], capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"{argv}\n{done.stdout}{done.stderr}"
    return done


def until(ready, what):
    deadline = time.monotonic() + 60 * SLOWNESS
    while not (value := ready()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05 * SLOWNESS)
    return value


def package(part="", folder=DIST):
    (path,) = folder.glob(f"slurm-gpu-hooks-{part + '-' if part else ''}[0-9]*[!c].rpm")
    return path


def provide_system(slurm):
    """Tell rpm what Debian has installed, so that it can check the packages' requirements."""
    assert Path("/src/tests/rpm").is_dir() and not Path("/src/.git").exists(), "use tests/rpm/run"
    Path("/etc/rpm").mkdir(exist_ok=True)
    Path("/etc/rpm/macros").write_text("%_dbpath /var/lib/rpm\n")
    wanted = run("rpm", "-qp", "--requires", *map(package, ("", "spank", "analysis"))).stdout
    libraries = run("ldconfig", "-p").stdout
    provided = {f"slurm = {slurm}", "coreutils", "rtld(GNU_HASH)"}
    for name in wanted.split():
        if Path("/", name).is_file() or (".so" in name and name.partition("(")[0] in libraries):
            provided.add(name)
    with tempfile.TemporaryDirectory() as top:
        spec = Path(top, "system.spec")
        spec.write_text(
            "Name: system\nVersion: 1\nRelease: 1\nSummary: none\nLicense: none\n"
            + "".join(f"Provides: {name}\n" for name in provided)
            + "%description\n%files\n"
        )
        run("rpmbuild", "-bb", f"--define=_topdir {top}", spec)
        run("rpm", "--erase", "--nodeps", "system", check=False)
        run("rpm", "--install", *Path(top).glob("RPMS/*/*.rpm"))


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


def erase(**options):
    return run("rpm", "--erase", *run("rpm", "-qa", "slurm-gpu-hooks*").stdout.split(), **options)


def clear():
    """Whatever a test has left."""
    erase(check=False)
    for process in processes():
        process.kill()
    for top in ("/run", "/var/lib", "/var/log", "/var/spool", "/opt"):
        shutil.rmtree(f"{top}/gpuhooks", ignore_errors=True)
    for folder in (GPUS, CONFIG.parent):
        shutil.rmtree(folder, ignore_errors=True)
    CONFIG.parent.mkdir()


def hook(name, job, gpu=0, comment="", folder=LAUNCHERS):
    """With Slurm's own variables and no others: no PATH, HOME or locale. It must exit 0."""
    env = {
        "SLURMD_NODENAME": "n1", "SLURM_JOB_ID": job, "SLURM_JOB_GPUS": gpu,
        "CUDA_VISIBLE_DEVICES": gpu, "SLURM_JOB_UID": 65534, "SLURM_JOB_GID": 65534,
        "SLURM_JOB_USER": "nobody", "SLURM_JOB_COMMENT": comment, "SLURM_JOB_EXIT_CODE": 0,
        "SLURM_JOB_NAME": "train",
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
        if (now := (state["gpu_lock"], state["power_limit_mw"] / 1000)) != (None, 700):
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
