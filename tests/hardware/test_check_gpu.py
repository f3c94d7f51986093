"""`make check-gpu` promises to change no setting, and runs as root on sites' real GPUs."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.simulator.node import Node as Simulator
from gpuhooks.system.layout import Layout
from support.cluster import public_folder
from support.paths import CHECKOUT

sys.path.append(str(CHECKOUT))

from benchmarks.check_gpu import mps, sampler, speed, table
from benchmarks.check_gpu.gpu import dmon_rows
from benchmarks.check_gpu.node import MPS, NAME, OBSERVE, Node


@pytest.fixture
def simulated():
    """Makes the check's node for a config, on a GPU that any setting would give persistence."""
    made = []

    def make(config):
        simulator = Simulator(Simulation(Layout(str(folder), NAME).simulator, NAME, "h100"))
        with simulator.changing(0) as state:
            state.persistence = 0
        gpu = SimpleNamespace(uuid=simulator.uuids[0], minor=0, index="0", has_gpm=True)
        made.append(Node(folder, gpu, f"{config}simulate: h100\n"))
        return made[0], simulator

    with public_folder() as folder:
        yield make
        assert made[0].close() == 0


@pytest.mark.root
def test_the_commands_and_launchers_that_it_uses_call_no_setter(simulated):
    node, simulator = simulated(OBSERVE)
    node.set_up()
    with node.slurm_job(7):
        node.launch("task-prolog", 7)
        node.sampler().kill()
        for command in ("recover", "ps", "devices", "doctor", "status"):
            node.command(command, statuses=(0, 1))
    node.command("hold", "--gpu", "0", "--memory", "1G", "--for", "5s")
    node.command("hold", "--release")
    assert node.run("true", fast=True).report()["complete"]
    assert node.json("report", 7)["complete"]
    assert simulator.writes() == []


@pytest.mark.root
def test_its_mps_job_gets_a_daemon_and_calls_no_setter(simulated):
    node, simulator = simulated(MPS)
    node.run('ls "${CUDA_MPS_PIPE_DIRECTORY:?}"', mps=True).report()
    assert "control" in node.errors.read_text().split()
    assert simulator.writes() == []


def test_it_starts_no_mps_job_that_would_call_a_setter(simulated, monkeypatch):
    node, _ = simulated(MPS.replace("leave", "exclusive"))
    monkeypatch.setattr(mps, "CONTROL", "sh")
    with pytest.raises(table.Failed, match="SetComputeMode"):
        next(mps.check(node, node.gpu))
    assert node.jobs == []


def speed_checks(simulated, monkeypatch, counters):
    node, simulator = simulated(OBSERVE)
    load = [sys.executable, str(CHECKOUT / "tests/support/check_load.py")]
    monkeypatch.setattr("benchmarks.check_gpu.node.LOAD", [*load, simulator.folder, counters])
    monkeypatch.setattr(speed, "TICKS", 1)
    monkeypatch.setattr(speed, "TICK_S", 0.16)
    checks = [*speed.check(node, node.gpu)]
    assert simulator.writes() == []
    return checks


def test_a_speed_estimate_that_follows_the_load_passes_and_calls_no_setter(simulated, monkeypatch):
    checks = speed_checks(simulated, monkeypatch, "true")
    assert [check.result for check in checks] == ["pass"] * 8
    assert checks[-1][:3] == (
        "copy for 40% of the time, by memory",
        "40.0 % of full speed",
        "40.0 (iterations)",
    )


@pytest.mark.parametrize(("counters", "failures"), [("spinning", 2), ("blind", 1)])
def test_counters_that_do_not_follow_the_load_fail(simulated, monkeypatch, counters, failures):
    monkeypatch.setattr(speed, "WORKS", {"copy": "memory"})
    checks = speed_checks(simulated, monkeypatch, counters)
    assert [check.has_failed for check in checks] == [True] * failures


def test_the_speed_estimate_is_skipped_without_gpm():
    with pytest.raises(table.Skip, match="no GPM"):
        next(speed.check(None, SimpleNamespace(has_gpm=False)))


def test_without_a_gpu_it_says_so_and_exits_2():
    command = [sys.executable, "-m", "benchmarks.check_gpu"]
    done = subprocess.run(command, cwd=CHECKOUT, env={"PATH": "/none"}, capture_output=True)
    assert (done.returncode, done.stdout) == (2, b"")
    assert done.stderr.startswith(b"check-gpu: there is no usable NVIDIA driver here")


@pytest.mark.parametrize(("ours", "result"), [(101, "pass"), (97, "FAIL"), (None, "FAIL")])
def test_a_figure_that_is_off_or_unknown_fails(ours, result):
    assert table.near("energy", ours, 100, "counter", "J", percent=2).result == result


@pytest.mark.parametrize(
    ("rates", "result"), [([100, 99.9], "pass"), ([99, 98.9], "FAIL"), ([80, 120], "skipped")]
)
def test_a_loss_of_throughput_fails_and_noise_is_no_pass(rates, result):
    assert sampler.judge_loss("work", "", rates * 12, [100] * 24).result.startswith(result)


def test_it_reads_every_row_of_a_real_dmon():
    path = CHECKOUT / "tests/data/h100/dmon.txt"
    rows = dmon_rows(path)
    assert len(rows) == sum(line[0] != "#" for line in path.read_text().splitlines())
    assert (rows[0]["pwr"], rows[0]["pclk"], rows[1]["time"] - rows[0]["time"]) == (196, 1980, 1)
