"""gres/mps under a real Slurm, in a job that is shrunk, and in one that tries to grow."""

import json
import shlex
import time

import pytest

from support.cluster import NODES, SLOWNESS, public_folder
from support.mps import EXCLUSIVE, PERCENTAGE, TEN, assert_no_mps, client_command, daemons
from support.site import kinds, until
from support.slurm_site import REQUEST, SET, USER, Lab

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-mps")]

# A site's own line comes after ours, and so replaces it.
EXPANSION = (
    "SchedulerParameters=permit_job_expansion,"
    "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1\n"
)
SELDOM = {"interval": f"{min(60, 4 * SLOWNESS):g}s"}  # so that a slow start is no gap
SHRINKING = f"""
srun ./probe before
until [ -e shrink ]; do sleep {0.1 * SLOWNESS}; done
scontrol update JobId=$SLURM_JOB_ID NumNodes=1
until [ -e shrunk ]; do sleep {0.1 * SLOWNESS}; done
. ./slurm_job_${{SLURM_JOB_ID}}_resize.sh
srun ./probe after
./hold
"""


@pytest.fixture
def lab(installation):
    with public_folder() as folder:
        gres = f"Name=gpu File={folder}/dev/nvidia[0-3]\nName=mps Count=400"
        lab = Lab(folder, installation, EXPANSION, gres_conf=gres, node_gres="gpu:4,mps:400")
        with lab.running():
            note = '"$SLURM_JOB_ID.$1.$SLURMD_NODENAME"'
            ask = shlex.join(client_command(lab))
            lab.write_command("probe", f'echo "${PERCENTAGE}:$({ask} </dev/null)" >{note}')
            yield lab
            lab.assert_at_rest(*NODES)
            for node in NODES:
                assert_no_mps(lab, node)


def probed(lab, job, when, node):
    """The percentage that a task was given, and what its MPS server gave it."""
    percentage, got = lab.noted(f"{job}.{when}.{node}").split(":", 1)
    return percentage, json.loads(got)


def test_a_shrunk_job_keeps_its_daemon_and_the_dropped_node_is_put_back(lab):
    lab.configure(capture=SELDOM)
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
    assert (lab.changed("n1"), lab.finish(whole)) == ({}, "COMPLETED")
    report, (kept, dropped) = lab.report(job, user=USER), windows().values()
    assert (report["complete"], report["exit_code"], report["exit_signal"]) == (True, 0, None)
    assert not kinds(report) & {"gap", "fault", "drift", "foreign", "leftover"}
    assert dropped["started_at"] + dropped["duration_s"] < kept["started_at"] + kept["duration_s"]
    assert [gpu["settings"]["compute_mode"]["restore"] for gpu in report["gpus"]] == ["done"] * 2


def test_a_refused_attempt_to_grow_leaves_both_jobs_right(lab):
    job = lab.start("-wn1", "--gres=mps:10", "-t10")
    # From salloc: a batch job would be refused as a donor for having a step.
    asked = ("-wn2", "--gres=gpu:1", f"{REQUEST} gpu-mps", f"--dependency=expand:{job}")
    lab.slurm.run("salloc", "--no-shell", "-Jdonor", *asked, user=USER, check=True)
    donor = lab.job_named("donor")

    def probe(each, when, node):
        lab.slurm.run("srun", f"--jobid={each}", "./probe", when, user=USER, check=True)
        return probed(lab, each, when, node)

    def state():
        return [lab.changed(node) for node in NODES], daemons(lab)

    percentage, got = task = probe(job, "before", "n1")
    assert (percentage, got["sms"], probe(donor, "before", "n2")[1]["sms"]) == ("10", 12, 132)
    settings, running = before = state()
    assert [[*changed.values()] for changed in settings] == [[EXCLUSIVE], [SET | EXCLUSIVE]]
    assert sorted(daemon.username() for daemon in running.values()) == [USER, "root"]

    assert lab.slurm.run("scontrol", "update", f"JobId={job}", "NumNodes=2").returncode
    assert state() == before

    def refused_for_its_gres():
        assert lab.slurm.run("scontrol", "update", f"JobId={donor}", "NumNodes=0").returncode
        return "has allocated GRES" in lab.slurm.logs()

    lab.until(refused_for_its_gres, "the donor's step to end")
    # Slurm has by now ended the donor on its node, though it goes on listing it, even if cancelled.
    lab.slurm.env["SQUEUE_STATES"] = "RUNNING"
    lab.until(lambda: lab.report(donor)["complete"], "the donor's Epilog")
    roots = {pipes: daemon for pipes, daemon in running.items() if "/n1/" in str(pipes)}
    assert state() == ([settings[0], {}], roots)
    assert probe(job, "after", "n1") == task
    assert lab.finish(job) == "COMPLETED"
    assert [lab.report(each)["nodes"] for each in (job, donor)] == [["n1"], ["n2"]]


def test_a_node_that_joins_later_is_recorded_from_then_on(node):
    """Slurm grows no job that has a GPU, so the hooks are run as it runs them for any other."""
    node.set_gres(extra_conf="NodeName=n2 Gres=gpu:4")
    node.configure(capture=SELDOM)
    later = {"SLURMD_NODENAME": "n2", "SLURM_NODELIST": "n[1-2]"}
    node.prolog(7, "0", **TEN)
    until(lambda: node.rows(7), "a sample")
    joined = time.time()
    node.prolog(7, "1", **TEN, **later)
    assert [node.changed(name) for name in NODES] == [{0: EXCLUSIVE}, {1: EXCLUSIVE}]
    until(lambda: node.rows(7), "a sample of the second node")
    node.epilog(7, "1", **later)
    node.epilog(7, "0", SLURM_NODELIST="n[1-2]")
    node.assert_at_rest(*NODES)
    report = node.report(7)
    first, second = report["node_windows"]
    assert first["started_at"] < joined < second["started_at"]
    assert (report["complete"], report["nodes"], "gap" in kinds(report)) == (True, [*NODES], False)
