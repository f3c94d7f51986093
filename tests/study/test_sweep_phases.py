"""gpuhooks sweep report on a sweep whose job marked phases and metrics."""

import csv
import io
import os
from pathlib import Path

import pytest

from gpuhooks.records import marks, sweep
from gpuhooks.records.sweep import Point, Sweep, Trial
from gpuhooks.system import files
from support.study import START, cli, cli_json, write_node

REPORT = ("sweep", "report", ".")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def one_run():
    """100 W for 20 s: 4 s of `read`, then twice 5 s of `solve`."""
    given = [
        *((0, "start", "read", {}), (4, "stop", "read", {})),
        *((5, "start", "solve", {}), (10, "stop", "solve", {"steps": 30})),
        *((11, "start", "solve", {}), (16, "stop", "solve", {"steps": 20})),
        (17, marks.METRIC, None, {"gflops": 9000}),
    ]
    found = [marks.Mark(1, kind, at, at, name, metrics) for at, kind, name, metrics in given]
    marks.append(str(write_node("7", [100] * 21)), found, files.Readers(os.getuid()))
    trial = Trial(Point(1005), 1, "7", START, sweep.DONE)
    sweep.save(".", Sweep(sweep.FORMAT, ["job.sh"], None, "slurm", [], 1, [trial]))


@pytest.mark.usefixtures("one_run")
def test_a_phase_has_its_own_metrics_and_the_jobs_but_not_another_phases():
    assert list(cli_json(*REPORT, "--phase=read")["reference"]["metrics"]) == ["gflops"]
    (row,) = csv.DictReader(io.StringIO(cli(*REPORT, "--phase=solve", "--csv").stdout))
    assert (row["steps_per_joule"], row["steps_per_watt"]) == ("0.05", "")
    assert row["gflops_per_watt"] == "90"
    heading, figures = cli(*REPORT, "--phase=solve").stdout.splitlines()[2:4]
    assert (heading.split()[-2:], figures.split()[-1]) == (["steps/J", "gflops/W"], "90")


@pytest.mark.usefixtures("one_run")
def test_a_report_is_not_written_over_the_sweep():
    before = Path("sweep.json").read_text()
    assert "is the input" in cli(*REPORT, "--csv=sweep.json", status=2).stderr
    assert Path("sweep.json").read_text() == before
    assert "can't write gone/e.csv" in cli(*REPORT, "--csv=gone/e.csv", status=2).stderr


def test_a_rate_is_set_against_the_power_of_its_phase_and_unequal_work_is_a_warning():
    trials = [Trial(Point(1005), job, str(job), START, sweep.DONE) for job in (1, 2)]
    for trial, steps in zip(trials, (500, 250)):
        folder = write_node(trial.job_id, [50] * 10 + [300] * 31, late_s=100 * trial.repeat)
        given = [(20, "start", {}), (30, "stop", {"steps": steps, "images/s": 1500})]
        found = [marks.Mark(1, kind, at, at, "solve", metrics) for at, kind, metrics in given]
        marks.append(str(folder), found, files.Readers(os.getuid()))
    sweep.save(".", Sweep(sweep.FORMAT, ["job.sh"], None, "slurm", [], 1, trials))
    study = cli_json(*REPORT, "--node-watts=200")
    rate = study["reference"]["metrics"]["images/s"]
    assert rate == {"value": 1500, "per_joule": None, "per_watt": pytest.approx(3), "kind": "rate"}
    assert "the runs' steps goes from 250 to 500" in study["warnings"][-1]
