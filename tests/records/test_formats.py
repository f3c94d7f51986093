"""What a release stored opens in every later one. Never regenerate the fixtures."""

import json
import re
import shutil
from pathlib import Path

import pytest

from gpuhooks.node.control.index import Index
from gpuhooks.system.deadline import boot_time
from support.paths import DATA

FORMAT_1 = DATA / "format-1"


@pytest.fixture
def upgraded(node, request):
    """Job 4242 has ended and job 4243 is running, both as format 1 left them."""
    at = node.layout()
    at.create()
    for source, target in (("spool", node.spool), ("state", at.run)):
        shutil.copytree(FORMAT_1 / source, target, dirs_exist_ok=True)
    if later_claim := getattr(request, "param", None):
        shutil.copytree(DATA / later_claim, f"{at.claims}/4243.1", dirs_exist_ok=True)
    for path in [*Path(at.run).rglob("*.json"), *Path(at.verdicts).iterdir()]:
        text = path.read_text().replace("@ROOT@", str(node.folder))
        path.write_text(re.sub(r'(?<="started_boot_s":)[0-9.]+', str(boot_time() - 1), text))
    Index(at.open_records).add("4243.1", str(node.records(4243)[0]))
    with node.sim().changing(node.index(0)) as state:
        state.gpu_lock, state.power_limit_mw = [1320, 1320], 300_000
        state.pinned = {"energy_mj": "400000"}
    return node


def test_a_closed_record(upgraded):
    report = upgraded.report(4242)
    assert (report["name"], report["exit_code"], report["complete"]) == ("train", 3, True)
    assert report["energy_j"] == 167.004
    (gpu,) = report["gpus"]
    assert (gpu["samples"], gpu["sm_clock_mean_mhz"]) == (4, 1035)
    assert gpu["settings"]["clock"]["applied"] == {"min_mhz": 1035, "max_mhz": 1035}
    assert [row["sm_clock_mhz"] for row in upgraded.rows(4242)] == ["1035"] * 4


def test_slurms_word_on_a_record(upgraded):
    shutil.copy(DATA / "slurm-1.json", upgraded.records(4242)[0] / "slurm.json")
    report = upgraded.report(4242)
    keys = ("name", "array_task_id", "ended_by", "exit_code", "qos", "suspended_s", "time_limit_s")
    assert [report[key] for key in keys] == ["solve", "7", "TIMEOUT", None, "normal", 0, 60]


@pytest.mark.parametrize("upgraded", [None, "claim-2"], indirect=True)
def test_a_job_that_was_running_during_the_upgrade(upgraded):
    assert upgraded.report(4243)["running"]
    assert f"export GPUHOOKS_GPUS={upgraded.uuid(0)}" in upgraded.task_prolog(4243)
    upgraded.epilog(4243)
    assert upgraded.changed() == {0: {"power": 500}}
    report = upgraded.report(4243)
    assert (report["complete"], report["energy_j"]) == (True, 244.884)
    assert report["gpus"][0]["samples"] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "needs a newer gpuhooks"),
        ({"gpus": [{"uuid": 5}]}, "is damaged"),
        ({"duration_s": "long"}, "is damaged"),
    ],
)
def test_a_record_that_cannot_be_read_says_why(upgraded, change, message):
    path = upgraded.records(4242)[0] / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    done = upgraded.cli("report", 4242, check=False)
    assert (done.returncode, message in done.stderr) == (1, True)


def test_a_key_from_a_later_release_is_ignored(upgraded):
    path, before = upgraded.records(4242)[0] / "summary.json", upgraded.report(4242)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"new": [1]}))
    assert upgraded.report(4242) == before
