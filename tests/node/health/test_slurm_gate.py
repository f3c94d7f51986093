"""Sick GPUs under a real Slurm: the node drains, a new job goes elsewhere, and the node returns."""

import re
import time

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from support.cluster import NODES
from support.site import said
from support.slurm_site import REQUEST, USER

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.xdist_group("gate")]
WHERE = 'echo "$SLURMD_NODENAME" >>"$SLURM_JOB_ID.ran"'


@pytest.fixture
def lab(lab):
    lab.configure(mode="enforce")
    yield lab
    for node in NODES:
        lab.sim(node).set_faults()
        for index in range(4):
            lab.sim(node).cure(index, "replace")
        lab.cli("recover", node=node, check=False)
        lab.cli("health", "--clear", "all", node=node, check=False)
        lab.slurm.run("scontrol", "update", f"NodeName={node}", "State=resume")


def reason(lab, node="n1"):
    """Empty for a node that is in service."""
    text = lab.slurm.run("sinfo", "-hN", "-pp", "-n", node, "-o%E", check=True).stdout.strip()
    return "" if text == "none" else text


def reason_soon(lab, node="n1"):
    """A Prolog sends its job away and drains its node at the same time."""
    return lab.until(lambda: reason(lab, node), f"{node} to drain")


def drain(lab, node, why):
    lab.slurm.run(
        "scontrol", "update", f"NodeName={node}", "State=drain", f"Reason={why}", check=True
    )


def end_its_wait(lab, job):
    """A requeued job keeps Slurm's two minutes. These nodes are quiet, so it need not."""
    queue = ("squeue", "--noheader", "--jobs", job, "--format=%T %r")
    lab.until(lambda: lab.slurm.run(*queue).stdout.count("PENDING"), "the first attempt to end")
    lab.until(lambda: "COMPLETING" not in lab.slurm.run("squeue", "-ho%T").stdout, "its Epilogs")
    time.sleep(3)
    assert lab.slurm.job(job)["JobState"] == "PENDING"
    lab.slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now", check=True)


def ran_on(lab, job):
    path = lab.work / f"{job}.ran"
    return path.read_text().split() if path.exists() else []


def test_two_nodes_drain_the_waiting_job_runs_elsewhere_and_they_come_back_once_cured(lab):
    struck = lab.start("-w", "n2", "--gres=gpu:1")
    neighbour = lab.start("-w", "n2", "--gres=gpu:1")
    lab.wait_for_samples(struck, "n2")
    lab.sim("n2").raise_xid(index := lab.index(0, "n2"), 95)
    text = lab.until(lambda: reason(lab, "n2"), "n2 to drain")
    assert re.match(f"gpuhooks: GPU {index}: Xid 95.*reset.*{lab.uuid(0, 'n2')}", text)
    assert [lab.finish(struck), lab.finish(neighbour)] == ["COMPLETED"] * 2
    assert re.search("(?s)Xid 95.*not your job's fault", lab.cli("report", struck).stdout)
    assert said(lab.report(neighbour), "fault") == ""

    lab.sim("n1").sicken(lab.index(0), "remap_failed")
    job = lab.submit("--gres=gpu:1", REQUEST, script=WHERE)
    lab.until(lambda: lab.slurm.job(job)["Restarts"] == "1", "the requeue")
    assert re.match(f"gpuhooks: GPU {lab.index(0)}: .*remap.*replace", reason_soon(lab))
    for node in NODES:
        assert "is sick" in lab.cli("recover", node=node).stdout
        assert lab.cli("health", node=node, check=False).returncode == 1
        assert lab.cli("status", node=node, check=False).returncode == 1
    assert reason(lab, "n2") == text

    lab.sim("n2").cure(index, "reset")
    assert "resumed" in lab.cli("recover", node="n2").stdout
    end_its_wait(lab, job)
    assert (lab.slurm.wait(job)["JobState"], ran_on(lab, job)) == ("COMPLETED", ["n2"])
    assert lab.written("n1") == set()
    first = lab.report(job, "--attempt", "0")
    assert "it is requeued" in first["refusals"][0]

    lab.sim("n1").cure(lab.index(0), "replace")
    assert "resumed" in lab.cli("recover").stdout
    assert [reason(lab, node) for node in NODES] == ["", ""]
    assert {"gpu_sick", "node_drained", "job_requeued", "node_resumed"} <= lab.logged()


@pytest.mark.parametrize("how", ["--no-requeue", "srun"])
def test_a_job_that_cannot_be_requeued_is_stopped_with_the_reason(lab, how):
    lab.sim().raise_xid(lab.index(3), 79)  # in the kernel log alone, and not on the job's GPU
    if how == "srun":
        done = lab.slurm.run("srun", "-wn1", "--gres=gpu:1", "echo", "began", user=USER)
        output = done.stdout + done.stderr
        assert done.returncode
    else:
        _, state, output = lab.batch("-wn1", "--gres=gpu:1", how, script="echo began")
        assert state in ("FAILED", "CANCELLED")
    assert re.search(f"GPU {lab.index(3)} of n1 is sick: Xid 79.*submit it again", output)
    assert "began" not in output
    assert "Xid 79" in reason_soon(lab)


def test_only_the_element_of_an_array_that_met_a_lost_gpu_is_requeued(lab):
    lab.sim("n2").sicken(lab.index(0, "n2"), "lost")  # for the last, which has the array's own id
    array = lab.submit("--array=0-1", "--gres=gpu:4", script=f"{WHERE}\n./hold")
    lab.until(lambda: lab.slurm.job(array)["Restarts"] == "1", "the requeue")
    assert "lost" in reason_soon(lab, "n2")
    [first] = set(lab.slurm.run("squeue", "-hr", "-o%A", check=True).stdout.split()) - {array}
    for job in (first, array):
        (lab.work / f"{job}.go").touch()
    end_its_wait(lab, f"{array}_1")
    lab.slurm.wait(array)
    ended = [lab.slurm.job(job) for job in (first, array)]
    assert [(j["JobState"], j["Restarts"]) for j in ended] == [("COMPLETED", n) for n in "01"]
    assert [ran_on(lab, job) for job in (first, array)] == [["n1"], ["n1"]]
    lab.sim("n2").reboot()


def test_a_job_whose_two_nodes_are_both_sick_is_requeued_once(lab):
    for node in NODES:
        lab.sim(node).sicken(lab.index(0, node), "remap_failed")
    job = lab.submit("-N2", "--gres=gpu:1", script=WHERE)
    lab.until(lambda: all(reason(lab, node) for node in NODES), "both to drain")
    for node in NODES:
        cleared = lab.cli("health", "--clear", lab.index(0, node), node=node)
        assert "stays drained until `gpuhooks recover`" in cleared.stderr
        assert "resumed" in lab.cli("recover", node=node).stdout
    end_its_wait(lab, job)
    ended = lab.slurm.wait(job)
    assert (ended["JobState"], ended["Restarts"], ran_on(lab, job)) == ("COMPLETED", "1", ["n1"])


def test_a_heterogeneous_job_is_requeued_whole(lab):
    lab.sim("n2").sicken(lab.index(0, "n2"), "remap_failed")
    job = lab.submit("-wn1", "--gres=gpu:1", ":", "-wn2", "--gres=gpu:1", script=f"./hold\n{WHERE}")
    lab.until(lambda: reason(lab, "n2") and lab.slurm.job(job)["Restarts"] == "1", "the requeue")
    lab.sim("n2").cure(lab.index(0, "n2"), "replace")
    lab.until(lambda: lab.slurm.job(job)["JobState"] == "PENDING", "the first attempt to end")
    lab.cli("recover", node="n2")
    end_its_wait(lab, job)
    lab.finish(job)
    ended = lab.slurm.job(job)
    assert (ended["JobState"], ended["Restarts"], ran_on(lab, job)) == ("COMPLETED", "1", ["n1"])


def test_the_epilog_drains_the_node_before_the_next_job_can_land(lab):
    job = lab.start("-wn1", "--gres=gpu:4")
    waiting = lab.submit("-wn1", "--gres=gpu:4", "--no-requeue", script=WHERE)
    lab.wait_for_samples(job)  # the sampler looks again only after a minute
    lab.sim().sicken(0, "remap_failed")
    lab.finish(job)
    assert "remap" in reason(lab)
    assert "the GPU was sick" in said(lab.report(job), "fault")
    lab.sim().cure(0, "replace")
    lab.cli("recover")
    assert lab.slurm.wait(waiting)["JobState"] == "COMPLETED"


def test_no_job_runs_at_the_clock_of_one_that_had_no_epilog(lab):
    with lab.skipping_epilogs():
        lab.finish(lab.start("-wn1", "--gres=gpu:4", "--comment=gpu-clock=345"))
    lab.sim().set_faults(Fault("*ResetGpuLockedClocks", "error"))
    job = lab.submit("--gres=gpu:4", "--comment=gpu-power=300", script=WHERE)
    lab.until(lambda: lab.slurm.job(job)["Restarts"] == "1", "the requeue")
    end_its_wait(lab, job)
    assert (lab.slurm.wait(job)["JobState"], ran_on(lab, job)) == ("COMPLETED", ["n2"])
    assert "could not be put back" in reason_soon(lab)


@pytest.mark.parametrize("chosen", [None, True, False])
def test_a_gpu_that_cannot_be_put_back_drains_its_node_until_it_is(lab, chosen):
    lab.configure(mode="enforce", drain_unrestored=chosen)
    job = lab.start("-N2", "--gres=gpu:1", REQUEST)
    lab.sim("n1").set_faults(Fault("*SetPowerManagementLimit", "error"))
    lab.sim("n2").set_faults(Fault("*SetPowerManagementLimit", "error", times=1))
    assert lab.finish(job) == "COMPLETED"
    assert [lab.changed(node) for node in NODES] == [{0: {"power": 300}}, {}]
    assert "power could not be put back" in said(lab.report(job), "fault")
    assert reason(lab, "n2") == ""
    assert bool(re.match("gpuhooks: .*could not be put back", reason(lab))) == (chosen is not False)

    lab.sim("n1").set_faults()
    assert "is clean again" in lab.cli("recover").stdout
    assert reason(lab) == ""


@pytest.mark.parametrize(
    "config",
    [
        {"mode": "observe", "rules": [{"match": {"node": "n2"}, "mode": "enforce"}]},
        {"mode": "enforce", "rules": [{"match": {"node": "n1"}, "mode": "observe"}]},
        {"mode": "off", "rules": [{"match": {}, "mode": "enforce"}]},
        {"mode": "enforce", "health": {"drain": False}},
    ],
    ids=["observe", "observe by a rule", "off", "drain: false"],
)
def test_a_node_that_does_not_drain_still_shows_its_sick_gpu(lab, config):
    lab.configure(**config)
    lab.sim().sicken(lab.index(0), "remap_failed")
    lab.cli("recover")
    assert lab.batch("-wn1", "--gres=gpu:1", script="true")[1] == "COMPLETED"
    assert (list(lab.sick()), reason(lab)) == ([lab.uuid(0)], "")


def test_a_programs_own_xid_drains_nothing(lab):
    job = lab.start("-wn1", "--gres=gpu:1")
    lab.wait_for_samples(job)
    lab.sim().raise_xid(lab.index(0), 31)
    lab.wait_for_samples(job)
    assert lab.finish(job) == "COMPLETED"
    lab.cli("recover")
    assert "Xid 31" in said(lab.report(job), "xid")
    assert (lab.sick(), reason(lab)) == ({}, "")


@pytest.mark.parametrize("theirs", ["new cables", "gpuhooks: upgrade", "{ours}, ticket 7"])
def test_an_admins_drain_is_neither_renamed_nor_lifted(lab, theirs):
    lab.sim().sicken(0, "remap_failed")
    if "{ours}" in theirs:
        lab.cli("recover")
        theirs = theirs.format(ours=reason(lab))
    drain(lab, "n1", theirs)
    lab.sim().sicken(1, "remap_failed")
    assert "out of service already" in lab.cli("recover").stdout
    for index in (0, 1):
        lab.sim().cure(index, "replace")
    lab.cli("recover")
    assert (lab.sick(), reason(lab)) == ({}, theirs)


def test_a_diskless_node_resumes_only_once_its_driver_answers_for_every_gpu(lab):
    lab.sim().raise_xid(0, 95)
    lab.cli("recover")
    drain(lab, "n1", f"{reason(lab)} : reboot issued")  # as the controller adds it
    lab.sim().reboot()
    for path in (
        *lab.folder.glob("var/lib/gpuhooks/n1/[dh]*"),
        *lab.folder.glob("run/*/n1/*/health/*"),
    ):
        path.unlink()
    lab.sim().set_faults(Fault("nvmlInit*", "error", code=9))
    lab.cli("recover", check=False)
    assert "Xid 95" in reason(lab)
    lab.sim().set_faults()
    assert "resumed" in lab.cli("recover").stdout
    assert reason(lab) == ""


def test_the_drain_follows_when_a_silent_controller_is_back(lab):
    lab.sim().sicken(0, "remap_failed")
    with lab.slurm.controller_down():
        assert "could not drain" in lab.cli("recover", check=False).stdout
    assert "remap" in lab.until(lambda: reason(lab), "n1 to drain")
