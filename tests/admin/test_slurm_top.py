"""`gpuhooks top` on a login node, under a real Slurm: from the archive, and without one."""

import json
import re
import shutil
import subprocess
import time

import pytest

from support.cluster import SLOWNESS
from support.site import as_user

pytestmark = [pytest.mark.slurm, pytest.mark.slow]
OWNER, OTHER, ADMIN = "daemon", "sys", "bin"
# One of the job's two GPUs works.
HALF_USED = "-N2", "--gres=gpu:1", "--job-name=train"
SCRIPT = "srun -N1 -n1 -w n2 ./work"


def test_the_archive_alone_shows_a_job_to_its_owner_and_the_admins(lab):
    (archive := lab.folder / "archive").mkdir()
    archive.chmod(0o1777)
    lab.configure(paths={"archive": str(archive)}, admin_group=ADMIN)
    # It has no spool, no node's state, no slurm.conf and no Slurm command.
    (login := lab.folder / "login").mkdir()
    shutil.copy(lab.config_path, login)
    env = {"GPUHOOKS_ROOT": str(login), "SLURM_CONF": str(login / "slurm.conf"), "PATH": "/none"}

    def run(*argv, user):
        return lab.cli(*argv, user=user, node="login", env=env, check=False)

    def jobs(*argv, user=OWNER):
        return json.loads(run("top", *argv, "--json", user=user).stdout)["jobs"]

    submitted = time.monotonic()
    job = lab.start(*HALF_USED, script=SCRIPT, user=OWNER)
    pid = lab.worker(job, "n2")
    lab.until(lambda: len(list(archive.glob("*/.running/*"))) == 2, "both nodes' records")
    (seen,) = jobs()
    assert time.monotonic() - submitted < 30 * SLOWNESS
    assert (seen["job_id"], seen["user"], seen["name"]) == (job, OWNER, "train")
    assert (seen["nodes"], seen["nodes_missing"], seen["gpu_count"]) == (["n1", "n2"], [], 2)
    assert 0 <= seen["age_s"] <= 30 * SLOWNESS
    assert seen["simulated"]
    assert json.loads(run("report", job, "--json", user=OWNER).stdout)["running"]

    def at_work(user):
        (its,) = jobs(job, user=user)
        return its if any(one["pid"] == pid and one["gpus"] for one in its["processes"]) else None

    for user in (OWNER, ADMIN, None):
        its = lab.until(lambda user=user: at_work(user), "the job's process")
        idle, busy = its["gpus"]
        assert (idle["node"], idle["util_pct"], busy["node"]) == ("n1", 0, "n2")
        assert its["processes"][0]["gpus"] == [busy["index"]]
        assert its["power_w"] == pytest.approx(idle["power_w"] + busy["power_w"], abs=0.2)

    assert jobs(user=OTHER) == []
    asked, unknown = (run("top", number, user=OTHER) for number in (job, 999999))
    assert (asked.returncode, asked.stdout) == (1, "")
    assert asked.stderr.replace(job, "999999") == unknown.stderr
    everything = subprocess.run(["find", archive], capture_output=True, text=True, **as_user(OTHER))
    names = {line.removeprefix(str(archive)) for line in everything.stdout.split()}
    assert {name for name in names if not name.startswith("/ledger")} == {"", "/1", "/snapshots"}

    lab.finish(job)
    lab.assert_at_rest("n1", "n2")
    assert jobs() == jobs(user=ADMIN) == []
    assert [*archive.glob("snapshots/*"), *archive.glob("*/.running/*")] == []


def test_with_no_archive_the_owner_looks_through_one_step_that_never_fails(lab):
    job = lab.start(*HALF_USED, script=SCRIPT, user=OWNER)
    pid = lab.worker(job, "n2")
    lab.wait_for_samples(job, "n2", ticks=5)
    # What the caller's own job has set must not shape the step.
    stray = {"SLURM_NTASKS": "64", "SLURM_CPUS_PER_TASK": "64", "SLURM_GRES": "gpu:9"}
    (its,) = json.loads(lab.cli("top", job, "--json", user=OWNER, env=stray).stdout)["jobs"]
    assert (its["name"], its["nodes"], its["gpu_count"]) == ("train", ["n1", "n2"], 2)
    assert 0 <= its["age_s"] <= 30 * SLOWNESS
    assert [gpu["node"] for gpu in its["gpus"]] == ["n1", "n2"]
    assert pid in [process["pid"] for process in its["processes"]]
    assert re.search(
        rf"(?m)^{job} +{OWNER} +2 .* train +n\[1-2\]$", lab.cli("top", user=OWNER).stdout
    )

    assert lab.cli("top", job, user=OTHER, check=False).returncode == 1
    assert "only your own jobs" in lab.cli("top", job, check=False).stdout
    # Its own step was 0, and each of the owner's two commands took one number.
    number = lab.slurm.run("srun", f"--jobid={job}", "--overlap", "-N1", "-n1", "--gres=none",
                           "printenv", "SLURM_STEP_ID", user=OWNER, check=True)  # fmt: skip
    assert number.stdout.split() == ["3"]
    elsewhere = {"GPUHOOKS_ROOT": "/nowhere"}
    assert "no running record in /nowhere" in lab.cli("top", user=OWNER, env=elsewhere).stdout
    assert lab.finish(job) == "COMPLETED"
    assert (
        "DerivedExitCode=0:0" in lab.slurm.run("scontrol", "--details", "show", "job", job).stdout
    )
