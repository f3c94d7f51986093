"""Under a real Slurm, a process is a job's by its cgroup, else by descent, and by nothing else."""

import json
import shutil
import time
from pathlib import Path

import pytest

from gpuhooks.records import store
from gpuhooks.records.totals import Totals
from support.cluster import NODES
from support.site import kinds
from support.slurm_site import USER, open_lab

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-attribution")]


@pytest.fixture(scope="module", params=["cgroup", "descent"])
def method(request):
    return request.param


@pytest.fixture(scope="module")
def shared_lab(installation, method):
    # With Contain, each node also has an extern step, whose `sleep` is Slurm's and not the job's.
    options = {"extra_conf": "PrologFlags=Contain,DeferBatch"} if method == "cgroup" else {}
    with open_lab(installation, cgroups=method == "cgroup", **options) as lab:
        if method == "cgroup" and not lab.slurm.cgroups:
            pytest.skip("cgroups can't be had here")
        yield lab


@pytest.fixture
def lab(shared_lab):
    with shared_lab.for_one_test():
        yield shared_lab


def pids_in(lab, job):
    return {process["pid"]: process for process in lab.report(job)["processes"]}


def test_each_process_is_found_on_its_own_node_alone(lab, method):
    lab.write_command("pid", 'echo $$ >"$SLURM_JOB_ID.$SLURMD_NODENAME.shell"; exec ./work')
    job = lab.start("-N2", "--gres=gpu:1", script="srun ./pid")
    loads = {node: lab.worker(job, node) for node in NODES}
    lab.finish(job)

    processes = lab.report(job)["processes"]
    for node in NODES:
        shell = int(lab.noted(f"{job}.{node}.shell"))
        found = [(p["node"], p["gpus"]) for p in processes if p["pid"] in (shell, loads[node])]
        assert found == [(node, [lab.uuid(0, node)]), (node, [])]
    assert [p["node"] for p in processes if p["name"] == "srun"] == ["n1", "n1"]
    assert {process["user"] for process in processes} == {USER}
    summaries = [json.loads((path / "summary.json").read_text()) for path in lab.records(job)]
    assert [summary["totals"]["attribution"] for summary in summaries] == [method, method]


def test_a_child_with_its_own_session_and_no_environment_is_the_jobs(lab):
    script = """\
setsid env -i sh -c 'echo $$ >"$0.child"; SLURM_JOB_ID=$0 ./hold; true' "$SLURM_JOB_ID" &
wait"""
    job = lab.start("-wn1", "--gres=gpu:1", script=script)
    child = int(lab.noted(f"{job}.child"))
    lab.wait_for_samples(job)
    assert b"SLURM" not in Path(f"/proc/{child}/environ").read_bytes()
    lab.finish(job)
    assert child in pids_in(lab, job)


def test_a_daemon_that_left_its_parents_is_the_jobs_only_by_its_cgroup(lab, method):
    script = """\
(setsid sh -c 'until [ -e "$SLURM_JOB_ID.left" ]; do sleep 0.1; done
    sh -c "echo \\$\\$ >$SLURM_JOB_ID.child; exec ./hold"' &)
touch "$SLURM_JOB_ID.left"; ./hold"""
    job = lab.start("-wn1", "--gres=gpu:1", script=script)
    child = int(lab.noted(f"{job}.child"))
    lab.wait_for_samples(job)
    lab.finish(job)
    assert (child in pids_in(lab, job)) == (method == "cgroup")


def test_an_outsider_with_the_jobs_variables_and_a_stepds_name_is_foreign(lab):
    job = lab.start("-wn1", "--gres=gpu:1", script="env -0 >$SLURM_JOB_ID.env; ./work")
    own = lab.worker(job, "n1")
    variables = (lab.work / f"{job}.env").read_text().split("\0")[:-1]
    env = {**dict(entry.split("=", 1) for entry in variables), "SLURM_LOCALID": "0"}
    env["SLURMD_NODENAME"] = "outside"
    shell = shutil.copy("/bin/sh", lab.work / "slurmstepd")
    title = f"slurmstepd: [{job}.batch]"
    pose = ("bash", "-c", f'exec -a "{title}" {shell} -c "./work; true"')
    with lab.slurm.popen(*pose, user=USER, env=env) as poser:
        try:
            outsider = int(lab.noted(f"{job}.outside.0.pid"))
            lab.until(lambda: "foreign" in kinds(lab.report(job)), "the outsider to be seen")
        finally:
            lab.finish(job)

    found = pids_in(lab, job)
    assert own in found
    assert not {outsider, poser.pid} & set(found)


@pytest.mark.long(but=1)
def test_the_time_for_which_a_job_is_suspended_is_counted_and_a_sleep_is_not(lab):
    job = lab.start("-wn1", "--gres=gpu:1", script="srun sleep 600 & sleep 600")
    (record,) = lab.records(job)

    def saved():
        return store.load_totals(record) or Totals(1)

    lab.until(lambda: saved().elapsed_s > 2, "some totals")
    assert saved().stopped_s == 0
    began = time.monotonic()
    lab.slurm.run("scontrol", "suspend", job, check=True)
    lab.until(lambda: saved().stopped_s > 0.5, "the stop to be seen")
    lab.slurm.run("scontrol", "resume", job, check=True)
    suspended_s = time.monotonic() - began
    lab.wait_for_samples(job, ticks=10)
    lab.slurm.run("scancel", job, check=True)
    lab.slurm.wait(job)
    lab.slurm.wait_idle()
    assert 0.5 < store.load(record).totals.stopped_s < suspended_s + 1
