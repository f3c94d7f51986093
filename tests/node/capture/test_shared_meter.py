"""Jobs on GPUs that share a meter, through the real hooks and sampler."""

import json
import os
import sys
import time

import pytest

from gpuhooks.hardware.simulator.physics import Load
from support.site import kinds

IDLE_W, BUSY_W = 45, 270  # of a simulated MI250X die
PHASES = """
import gpuhooks, subprocess, sys, time
with gpuhooks.phase("rest") as rest:
    time.sleep(1)
with gpuhooks.phase("work") as work:
    subprocess.run([sys.argv[1], "simulate", "load", "--gpu", "0", "--seconds", "1"], check=True)
print(rest.energy_j and rest.energy_j / rest.duration_s)
"""


@pytest.fixture
def node(node):
    node.configure(simulate={"gpus": "2xmi250x"}, capture={"interval": "0.1s"})
    node.set_gres(2)
    sim = node.sim()
    (node.folder / "gres.conf").write_text(f"Name=gpu File={sim.folder}/dri/renderD[128-129]\n")
    return node


def work(node, index):
    node.sim().save_load(index, Load(os.getpid(), "matmul", 1000, time.monotonic()))


def record(node, job):
    return json.loads((node.records(job)[-1] / "summary.json").read_text())["gpus"]


def test_a_job_with_both_dies_has_exactly_the_meter_and_the_busy_die_most_of_it(node):
    work(node, 1)
    node.prolog(7, "0,1")
    node.wait_for_rows(7, 10)
    node.epilog(7, "0,1")
    report = node.report(7)
    meter_j = sum(gpu["energy_end_mj"] - gpu["energy_start_mj"] for gpu in record(node, 7)) / 1000
    assert report["energy_j"] == pytest.approx(meter_j, rel=0.02)
    watts = [gpu["power_mean_w"] for gpu in report["gpus"]]
    assert watts == pytest.approx([IDLE_W, BUSY_W], rel=0.15)
    assert {(g["energy_scope"], g["energy_split"]) for g in report["gpus"]} == {
        ("device", "activity")
    }
    assert "each GPU's part is an estimate" in node.cli("report", 7).stdout


@pytest.mark.parametrize("busy", [1, pytest.param(0, marks=pytest.mark.long)])
def test_jobs_on_one_die_each_have_their_own_work_and_come_to_the_meter(node, busy):
    work(node, busy)
    node.prolog(7, "0")
    node.wait_for_rows(7, 4)
    node.prolog(8, "1")  # a neighbour comes and goes
    node.wait_for_rows(8, 6)
    node.epilog(8, "1")
    node.wait_for_rows(7, 4)
    node.epilog(7, "0")
    gpus = [node.report(job)["gpus"][0] for job in (7, 8)]
    watts = [gpu["power_mean_w"] for gpu in gpus]
    assert (watts[busy], watts[1 - busy]) == pytest.approx((BUSY_W, IDLE_W), rel=0.15)
    assert sum(watts) == pytest.approx(BUSY_W + IDLE_W, rel=0.1)
    assert {(g["energy_scope"], g["energy_split"]) for g in gpus} == {("share", "activity")}
    assert "the energy is an estimate, by its part of the activity" in node.cli("report", 8).stdout


@pytest.mark.parametrize("gpus", ["1", pytest.param("0,1", marks=pytest.mark.long)])
def test_phases_count_a_meter_once_and_leave_out_a_neighbours_part(node, gpus):
    command = (sys.executable, "-c", PHASES, node.installation.gpuhooks)
    done = node.cli("run", "--gpus", gpus, "--", *command)
    report = node.report(done.stderr.partition("Job ")[2].split()[0])
    rest, dies = report["phases"][0], len(report["gpus"])
    assert rest["power_mean_w"] == pytest.approx(dies * IDLE_W, rel=0.15)
    assert sum(phase["energy_j"] for phase in report["phases"]) <= report["energy_j"]
    assert kinds(report) <= {"idle"}
    if dies == 1:
        assert done.stdout == "None\n"
        assert "its meter also serves a GPU that is not ours" in done.stderr
    else:
        assert float(done.stdout) == pytest.approx(2 * IDLE_W, rel=0.1)


@pytest.mark.long
def test_shards_of_a_busy_die_come_to_its_part_of_the_meter(node):
    with (node.folder / "gres.conf").open("a") as gres:
        gres.write("Name=shard Count=8\n")
    conf = node.folder / "slurm.conf"
    conf.write_text(conf.read_text().replace("gpu:2", "gpu:2,shard:8"))
    work(node, 1)
    for job in (7, 8):
        node.prolog(job, "1")
        node.wait_for_rows(job, 10)
    for job in (8, 7):
        node.epilog(job, "1")
    parts = ("energy_j", "energy_idle_j", "energy_unattributed_j")
    joules = sum(node.report(job)["gpus"][0][part] for job in (7, 8) for part in parts)
    assert joules == pytest.approx(BUSY_W * node.report(7)["duration_s"], rel=0.1)
