"""Corners of a study: whose metric is whose, files that must survive, secrets in a script."""

import csv
import io
import os
import stat
from pathlib import Path

import pytest

from gpuhooks.records import marks, sweep
from gpuhooks.records.sweep import Point, Sweep, Trial
from gpuhooks.study.provenance.secrets import Secrets
from gpuhooks.system import files
from support.study import START, cli, cli_json, write_node

CHECKOUTRT = ("sweep", "report", ".")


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
    assert list(cli_json(*CHECKOUTRT, "--phase=read")["reference"]["metrics"]) == ["gflops"]
    (row,) = csv.DictReader(io.StringIO(cli(*CHECKOUTRT, "--phase=solve", "--csv").stdout))
    assert (row["steps_per_joule"], row["steps_per_watt"]) == ("0.05", "")
    assert row["gflops_per_watt"] == "90"
    heading, figures = cli(*CHECKOUTRT, "--phase=solve").stdout.splitlines()[2:4]
    assert (heading.split()[-2:], figures.split()[-1]) == (["steps/J", "gflops/W"], "90")


@pytest.mark.usefixtures("one_run")
def test_a_report_is_not_written_over_the_sweep():
    before = Path("sweep.json").read_text()
    assert "is the input" in cli(*CHECKOUTRT, "--csv=sweep.json", status=2).stderr
    assert Path("sweep.json").read_text() == before
    assert "can't write gone/e.csv" in cli(*CHECKOUTRT, "--csv=gone/e.csv", status=2).stderr


def test_the_copy_of_a_private_script_is_private():
    Path("job.sh").write_text("#!/bin/sh\nTOKEN=made-up\n")
    cli("sweep", "submit", "--simulate=a100", "--gpu-clock=1005", "job.sh")
    assert stat.S_IMODE(Path("sweep-job/job-script").stat().st_mode) == 0o600


def test_pmons_rounds_are_an_interval_apart():
    rows = "".join(f"0 {pid} C 5 app\n" for pid in (7, 8, 7, 8, "-", "-", 9))
    Path("pmon.txt").write_text("# gpu pid type sm command\n" + rows)
    cli("import", "pmon.txt", "--interval=2s", "-o", "p.csv")
    found = csv.DictReader(Path("p.csv").read_text().splitlines())
    assert [float(row["elapsed_s"]) for row in found] == [0, 0, 2, 2, 4, 6, 8]


@pytest.mark.parametrize(
    ("line", "saved"),
    [
        ("wandb login --relogin 0123abcd", "wandb login --relogin ***"),
        ("setenv API_TOKEN abc", "setenv API_TOKEN ***"),
        ("curl -s -u me:abc localhost", "curl -s -u *** localhost"),
        ("sshpass -p abc ssh -p 22 n1", "sshpass -p *** ssh -p 22 n1"),
        ("mysql -u me -pabc db", "mysql -u me -p*** db"),
        ("docker login -u me -p abc", "docker login -u me -p ***"),
        ('curl -H "Authorization: token abc" x', 'curl -H "Authorization: ***" x'),
        ("API_KEY=abc,def; ls", "API_KEY=***; ls"),
        ('PASSWORD=ab"cd ef" app', "PASSWORD=*** app"),
        ('PASSWORD="a\\"bc" app', "PASSWORD=*** app"),
        ("PASSWORD=$'abc' app", "PASSWORD=*** app"),
        ("PASSWORD=${P:-abc} app", "PASSWORD=*** app"),
        ('PASSWORD="${P:-abc}" app', "PASSWORD=*** app"),
        ("app -password abc -n 2", "app -password *** -n 2"),
        ("DB=postgres://me:a/bc@localhost/db", "DB=postgres://***@localhost/db"),
        ("U=https://hooks.slack.com/services/T0/B0/abc", "U=https://hooks.slack.com/***"),
        ("app --max-tokens 512 num_tokens=5", None),
        ('wandb login "$KEY"; PASSWORD=${P} mysql -p db', None),
        ("curl localhost; python -u app.py; srun -p gpu app", None),
    ],
)
def test_secrets_in_a_script(line, saved):
    assert Secrets({}).mask(line) == (saved or line)
