"""What Slurm does to jobs and daemons leaves no GPU set, and takes no setting from a live job."""

import time
from pathlib import Path

import pytest

from support.cluster import NODES, SLOWNESS, public_folder
from support.mounts import tmpfs
from support.site import said
from support.slurm_site import REQUEST, SET, USER, Lab

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-recovery")]

ON_N1 = ("-wn1", "--gres=gpu:1", REQUEST)


def check_closed_by_recover(lab, job):
    report = lab.report(job, user=USER)
    assert (report["complete"], report["running"]) == (False, False)
    assert "no Epilog came" in said(report, "gap")
    assert report["energy_j"] > 0
    assert {setting["restore"] for setting in report["gpus"][0]["settings"].values()} == {"done"}


def test_a_requeued_job_is_set_again_and_has_a_record_of_each_attempt(lab):
    job = lab.start("-N2", "--gres=gpu:1", "--requeue", "--open-mode=append", REQUEST)
    (lab.work / f"{job}.began").unlink()
    lab.slurm.run("scontrol", "requeue", job, check=True)
    lab.until(lambda: lab.slurm.job(job)["JobState"] == "PENDING", "the requeue")
    assert [lab.changed(node) for node in NODES] == [{}, {}]

    # Slurm would wait two minutes. Within two seconds, slurmd takes the Prolog for done.
    time.sleep(2.1)
    lab.slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now", check=True)
    lab.until((lab.work / f"{job}.began").exists, "the second attempt")
    assert [lab.changed(node) for node in NODES] == [{0: SET}] * 2
    assert lab.finish(job) == "COMPLETED"

    first, second = (lab.report(job, "--attempt", attempt) for attempt in (0, 1))
    assert [(r["complete"], r["nodes"]) for r in (first, second)] == [(True, [*NODES])] * 2
    assert first["started_at"] < second["started_at"]
    assert [(r["ended_by"], r["exit_code"]) for r in (first, second)] == [
        ("REQUEUED", None),
        (None, 0),
    ]


def test_recover_spares_a_running_and_a_suspended_job(lab):
    running, suspended = lab.start(*ON_N1), lab.start(*ON_N1)
    lab.slurm.run("scontrol", "suspend", suspended, check=True)
    assert lab.slurm.job(suspended)["JobState"] == "SUSPENDED"

    assert lab.cli("recover").stdout == ""
    assert lab.changed() == {0: SET, 1: SET}

    lab.slurm.run("scontrol", "resume", suspended, check=True)
    for job in (running, suspended):
        assert lab.finish(job) == "COMPLETED"
        assert lab.report(job)["complete"]


def test_recover_spares_array_elements_and_heterogeneous_components(lab):
    lab.submit("--array=0-1", *ON_N1)
    lab.start("-wn2", "--gres=gpu:1", REQUEST, ":", *ON_N1)
    held = [dict.fromkeys(range(3), SET), {0: SET}]
    lab.until(lambda: [lab.changed(node) for node in NODES] == held, "the array to start")
    assert [lab.cli("recover", node=node).stdout for node in NODES] == ["", ""]
    assert [lab.changed(node) for node in NODES] == held


def test_a_job_keeps_its_settings_and_its_sampler_when_slurmd_restarts(lab):
    job = lab.start(*ON_N1, script="./work")
    pid, (sampler,) = lab.worker(job, "n1"), lab.processes("sampler")
    lab.slurm.restart_slurmd("n1")
    lab.wait_for_samples(job)
    assert (lab.changed(), lab.processes("sampler")) == ({0: SET}, [sampler])

    assert lab.finish(job) == "COMPLETED"
    report = lab.report(job)
    assert (report["complete"], report["exit_code"]) == (True, 0)
    assert report["processes"][0]["pid"] == pid


def test_recover_does_a_skipped_epilogs_work_once_the_controller_answers(lab):
    alive = lab.start(*ON_N1)
    with lab.skipping_epilogs():
        gone = lab.start(*ON_N1)
        lab.finish(gone)

    with lab.slurm.controller_down():
        output = lab.cli("recover").stdout
        assert all(f"job {job} is taken to be alive" in output for job in (alive, gone))
        assert lab.changed() == {0: SET, 1: SET}

    assert lab.cli("recover").stdout == f"dropped the claims of jobs that are gone: {gone}\n"
    assert lab.changed() == {0: SET}
    check_closed_by_recover(lab, gone)


def test_the_sampler_notices_a_skipped_epilog_and_spares_an_idle_job(lab):
    lab.configure(capture={"orphan_check": f"{SLOWNESS:g}s"})
    idle = lab.start("-N2", "--gres=gpu:1", REQUEST)  # has no process on n2
    with lab.skipping_epilogs():
        gone = lab.start("-wn2", "--gres=gpu:1", REQUEST)
        lab.finish(gone)

    lab.until(lambda: not lab.report(gone)["running"], "the record to be closed")
    assert lab.changed("n2") == {0: SET}
    check_closed_by_recover(lab, gone)
    assert lab.finish(idle) == "COMPLETED"
    assert lab.report(idle)["complete"]


def test_the_next_job_finds_its_gpu_put_back_after_a_skipped_epilog(lab):
    with lab.skipping_epilogs():
        lab.finish(lab.start(*ON_N1))
    assert lab.changed() == {0: SET}
    lab.start("-wn1", "--gres=gpu:1")
    assert lab.changed() == {}


@pytest.mark.parametrize("option", ["ro", "nr_inodes=1"])
@pytest.mark.long(but=1)
def test_a_job_that_cannot_be_claimed_is_cancelled_if_it_has_a_request(lab, option):
    with tmpfs(Path(lab.layout().claims)) as remount:
        remount(option)
        asking, plain = lab.submit(*ON_N1), lab.start("-wn1", "--gres=gpu:1")
        assert lab.slurm.wait(asking)["JobState"] == "CANCELLED"
        assert (lab.finish(plain), lab.written()) == ("COMPLETED", set())


def test_recover_serves_as_the_health_check(installation):
    with public_folder() as folder:
        check = folder / "health-check"
        check.write_text(
            f"#!/bin/sh\nGPUHOOKS_ROOT={folder} SLURM_CONF={folder}/slurm.conf "
            f"exec {installation.gpuhooks} recover\n"
        )
        check.chmod(0o755)
        conf = f"HealthCheckProgram={check}\nHealthCheckInterval={round(2 * SLOWNESS)}"
        with Lab(folder, installation, conf).running() as lab, lab.for_one_test():
            alive = lab.start(*ON_N1)
            with lab.skipping_epilogs():
                gone = lab.start(*ON_N1)
                lab.finish(gone)
            lab.until(lambda: not lab.report(gone)["running"], "the health check")
            assert lab.changed() == {0: SET}
            check_closed_by_recover(lab, gone)
            assert lab.finish(alive) == "COMPLETED"
