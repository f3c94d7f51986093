"""gres/mps under a real Slurm, in a job that is shrunk, and in one that tries to grow."""

import json
import shlex

import pytest

from support.cluster import NODES, public_folder
from support.mps import EXCLUSIVE, PERCENTAGE, assert_no_mps, client_command, daemons
from support.site import kinds
from support.slurm_site import REQUEST, SET, USER, Lab

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-mps")]

# A site's own line comes after ours, and so replaces it.
EXPANSION = (
    "SchedulerParameters=permit_job_expansion,"
    "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1\n"
)
SHRINKING = """
srun ./probe before
until [ -e shrink ]; do sleep 0.1; done
scontrol update JobId=$SLURM_JOB_ID NumNodes=1
until [ -e shrunk ]; do sleep 0.1; done
. ./slurm_job_${SLURM_JOB_ID}_resize.sh
srun ./probe after
./hold
"""


@pytest.fixture(scope="module")
def shared_lab(installation):
    with public_folder() as folder:
        gres = f"Name=gpu File={folder}/dev/nvidia[0-3]\nName=mps Count=400"
        lab = Lab(folder, installation, EXPANSION, gres_conf=gres, node_gres="gpu:4,mps:400")
        with lab.running():
            note = '"$SLURM_JOB_ID.$1.$SLURMD_NODENAME"'
            ask = shlex.join(client_command(lab))
            lab.write_command("probe", f'echo "${PERCENTAGE}:$({ask} </dev/null)" >{note}')
            yield lab


@pytest.fixture
def lab(shared_lab):
    with shared_lab.for_one_test():
        yield shared_lab
    for node in NODES:
        assert_no_mps(shared_lab, node)


def probed(lab, job, when, node):
    """The percentage that a task was given, and what its MPS server gave it."""
    percentage, got = lab.noted(f"{job}.{when}.{node}").split(":", 1)
    return percentage, json.loads(got)


def test_a_shrunk_job_keeps_its_daemon_and_the_dropped_node_is_put_back(lab):
    whole = lab.start("-wn2", "--gres=gpu:1", REQUEST)  # so that the nodes' GPUs differ
    job = lab.submit("-N2", "--gres=mps:10", script=SHRINKING)
    before = {node: probed(lab, job, "before", node) for node in NODES}
    minors = {node: minor for node, (minor,) in lab.minors(job).items()}
    assert minors["n1"] != minors["n2"]
    for node, (percentage, got) in before.items():
        assert (percentage, got["sms"], got["uuids"]) == ("10", 12, [lab.uuid(minors[node], node)])
    others = {lab.minors(whole)["n2"][0]: SET}
    assert lab.changed("n1") == {minors["n1"]: EXCLUSIVE}
    assert lab.changed("n2") == {minors["n2"]: EXCLUSIVE, **others}

    (lab.work / "shrink").touch()

    def windows():
        return {window["node"]: window for window in lab.report(job)["node_windows"]}

    lab.until(lambda: not windows()["n2"]["running"], "the dropped node's record to close")
    assert (lab.changed("n1"), lab.changed("n2")) == ({minors["n1"]: EXCLUSIVE}, others)
    assert_no_mps(lab, "n2")
    assert windows()["n1"]["running"]
    (lab.work / "shrunk").touch()
    assert probed(lab, job, "after", "n1") == before["n1"]  # the very same server

    assert lab.finish(job) == "COMPLETED"
    assert lab.changed("n1") == {}
    report, (kept, dropped) = lab.report(job, user=USER), windows().values()
    assert (report["complete"], report["exit_code"], report["exit_signal"]) == (True, 0, None)
    assert not kinds(report) & {"gap", "fault", "drift", "foreign", "leftover"}
    assert dropped["started_at"] + dropped["duration_s"] < kept["started_at"] + kept["duration_s"]
    assert [gpu["settings"]["compute_mode"]["restore"] for gpu in report["gpus"]] == ["done"] * 2


def test_a_refused_attempt_to_grow_leaves_both_jobs_as_they_were(lab):
    job = lab.start("-wn1", "--gres=mps:10", "-t10")
    # From salloc: a batch job would be refused as a donor for having a step.
    asked = ("-wn2", "--gres=gpu:1", f"{REQUEST} gpu-mps", f"--dependency=expand:{job}")
    lab.slurm.run("salloc", "--no-shell", "-Jdonor", *asked, user=USER, check=True)
    jobs = {job: "n1", (donor := lab.job_named("donor")): "n2"}

    def state(when):
        for each in jobs:
            lab.slurm.run("srun", f"--jobid={each}", "./probe", when, user=USER, check=True)
        tasks = [probed(lab, each, when, node) for each, node in jobs.items()]
        return tasks, [lab.changed(node) for node in NODES], daemons(lab)

    tasks, settings, running = before = state("before")
    assert [(percentage, got["sms"]) for percentage, got in tasks] == [("10", 12), ("", 132)]
    assert [[*changed.values()] for changed in settings] == [[EXCLUSIVE], [SET | EXCLUSIVE]]
    assert sorted(daemon.username() for daemon in running.values()) == [USER, "root"]

    def refused_for_its_gres():
        for each, change in ((job, "NumNodes=2"), (donor, "NumNodes=0")):
            assert lab.slurm.run("scontrol", "update", f"JobId={each}", change).returncode
        return "has allocated GRES" in lab.slurm.logs()

    lab.until(refused_for_its_gres, "the probe's step to end")
    assert state("after") == before
    lab.slurm.run("scancel", donor, check=True)
    lab.slurm.wait(donor)
    assert [lab.changed(node) for node in NODES] == [settings[0], {}]
    assert lab.finish(job) == "COMPLETED"
    assert [lab.report(each)["nodes"] for each in jobs] == [["n1"], ["n2"]]
