"""Whose a cgroup path is, in every layout from Slurm 22.05 to 26.05."""

import os
import subprocess

import pytest

from gpuhooks.slurm.job import Job
from gpuhooks.slurm.membership import Snapshot, owner_in_cgroups
from gpuhooks.system.proc import is_running, read_stat

SLUID = "s5K1KKYAYG5D00"
JOB = Job("7", "gpu_01", 1000, 1000, "ada", sluid=SLUID)
V1 = "12:pids:/system.slice/slurmd.service\n7:freezer:{}\n1:name=systemd:/system.slice\n0::/\n"
V2 = "0::{}\n"


@pytest.mark.parametrize(
    ("form", "path", "step"),
    [
        (V1, "/slurm/uid_1000/job_7/step_batch", "batch"),
        (V1, "/slurm/uid_1000/job_7/step_0/task_3", "0"),
        (V1, "/slurm/uid_1000/job_7", None),
        (V1, "/slurm_gpu_01/uid_1000/job_7/step_extern", "extern"),
        (V1, "/docker/0123abcd/slurm/uid_1000/job_7/step_0", "0"),
        (V2, "/system.slice/slurmstepd.scope/job_7/step_batch/user/task_0", "batch"),
        (V2, "/system.slice/slurmstepd.scope/job_7/step_extern/user/task_special", "extern"),
        (V2, "/system.slice/gpu_01_slurmstepd.scope/job_7/step_12/user/task_0", "12"),
        (V2, f"/system.slice/slurmstepd.scope/{SLUID}/step_0/user/task_0", "0"),
        (V2, f"/system.slice/gpu_01_slurmstepd.scope/{SLUID}/step_interactive/user", "interactive"),
        (V2, "/hpc.slice/slurmstepd.scope/job_7/step_0/user/task_0", "0"),
        (V2, "/kubepods.slice/pod1/system.slice/slurmstepd.scope/job_7/step_0/user/task_0", "0"),
        # A job that may make cgroups can't pass for another.
        (V2, "/system.slice/slurmstepd.scope/job_7/step_0/user/slurm/uid_1/job_8/step_1", "0"),
        (V1, "/slurm/uid_1000/job_7/step_0/slurmstepd.scope/job_8/step_1", "0"),
    ],
)
def test_the_job_is_found_in_each_layout(form, path, step):
    owner = owner_in_cgroups(form.format(path))
    assert (owner.is_job(JOB), owner.step) == (True, step)


@pytest.mark.parametrize(
    "path",
    [
        "/slurm/uid_1000/job_77/step_0",
        "/slurm_gpu_02/uid_1000/job_7/step_0",
        "/system.slice/gpu_02_slurmstepd.scope/job_7/step_0/user/task_0",
        "/system.slice/slurmstepd.scope/s5K1KKYAYG5D01/step_0/user/task_0",
    ],
)
def test_another_job_node_or_attempt_is_not_ours(path):
    assert not owner_in_cgroups(V2.format(path)).is_job(JOB)


@pytest.mark.parametrize(
    "path",
    [
        "/",
        "/system.slice/slurmd.service",
        "/system.slice/slurmstepd.scope/system",
        "/system.slice/slurmstepd.scope/job_7x/step_0",
        "/slurm/uid_1000",
        "/slurm/system",
        "/user.slice/user-1000.slice/user@1000.service/app.slice/slurmstepd.scope/job_7/step_0",
        "/user.slice/user-1000.slice/user@1000.service/slurm/uid_1000/job_7",
    ],
)
def test_other_cgroups_are_no_jobs(path):
    assert owner_in_cgroups(V2.format(path)) is None


def test_a_process_is_known_whatever_its_name_and_only_while_it_runs():
    script = r"printf ') Z 1 (\n' >/proc/self/comm; echo; read line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], **pipes) as child:
        child.stdout.readline()
        stat = read_stat(child.pid)
        assert (stat.name, stat.parent, stat.zombie) == (") Z 1 (\n", os.getpid(), False)
        assert Snapshot({os.getpid(): "run-1"}).owner(child.pid).job == "run-1"
        assert is_running(child.pid, stat.start_ticks)
        assert not is_running(child.pid, stat.start_ticks - 1)

    assert not is_running(child.pid, stat.start_ticks)
    assert Snapshot({os.getpid(): "run-1"}).owner(child.pid) is None
