"""gpuhooks mark: from the job, through its drop folder, to energy for each phase."""

import json
import shutil

import pytest

from gpuhooks.records import marks
from support.study import FIXTURES, START, cli, cli_json, write_marks, write_node

TWO_NODES = {"nodelist": "n[1-2]", "node_count": 2}


def busy(first, last, length=101):
    return [300 if first <= second <= last else 100 for second in range(length)]


def test_a_phase_marked_on_one_node_has_the_energy_of_all():
    shutil.copy(FIXTURES / marks.FILE, write_node(7, busy(20, 60), **TWO_NODES))
    write_node(7, busy(15, 55), late_s=5, node="n2", **TWO_NODES)
    report = cli_json("report", 7)
    (solve,) = report["phases"]
    assert (solve["started_at"], solve["duration_s"]) == (START + 20, 40)
    assert (solve["energy_j"], solve["power_mean_w"]) == (2 * 300 * 40, 600)
    assert not solve["energy_partial"]
    assert 1000 <= solve["energy_error_j"] < 2000  # n2 is as late at its end: is its clock ahead?
    assert solve["metrics"]["steps"]["per_joule"] == 0.02
    gflops = report["metrics"]["gflops"]
    assert (gflops["kind"], gflops["per_joule"]) == ("rate", None)
    assert gflops["per_watt"] == pytest.approx(9120 / (report["energy_j"] / 105))
    page = cli("report", 7).stdout
    assert "solve      1     40.0  ~24,000  4.9 %   ~600   1,005" in page
    assert "Provenance: /home/user/provenance-7" in page


def test_a_missing_node_leaves_work_per_joule_unknown():
    shutil.copy(FIXTURES / marks.FILE, write_node(7, busy(20, 60), **TWO_NODES))
    report = cli_json("report", 7)
    assert report["phases"][0]["energy_partial"]
    assert report["phases"][0]["metrics"]["steps"]["per_joule"] is None
    assert report["metrics"]["gflops"]["per_watt"] is None


def test_the_counter_corrects_the_power_samples():
    folder = write_node(7, [100] * 61, counters=[0] * 30 + [3 * 10**6] * 30 + [9 * 10**6])
    write_marks(folder, (25, "start", "a"), (35, "stop", "a"))
    assert cli_json("report", 7)["phases"][0]["energy_j"] == 500 + 1000


def test_repeated_overlapping_and_unpaired_marks():
    write_marks(
        write_node(7, [100] * 101),
        *[(0, "start", "step"), (10, "stop", "step"), (20, "start", "step"), (25, "stop", "step")],
        *[(1, "start", "all"), (2, "start", "all"), (8, "stop", "all"), (9, "stop", "all")],
        *[(5.2, "start", "blink"), (5.4, "stop", "blink"), (7, "stop", "x"), (90, "start", "open")],
    )
    report = cli_json("report", 7)
    found = {p["name"]: (p["energy_j"], p["energy_estimate"]) for p in report["phases"]}
    assert found == {
        "step": (1500, False), "all": (800, False), "blink": (20, True), "open": (1000, False),
    }  # fmt: skip
    assert report["mark_problems"] == [
        "x was stopped without a start",
        "open was not stopped, and counts to the end",
    ]


def test_marks_under_run_and_a_fixed_amount_of_work(node):
    script = "$0 mark start solve; $0 simulate load --amount 0.3; $0 mark stop solve --metric n=6"
    options = ("--simulate=a100", "--gpu-clock=705", "--gpu-sample=0.1", "--json")
    done = node.cli("run", *options, "sh", "-ec", script, node.installation.gpuhooks)
    report = json.loads(done.stdout)
    (solve,) = report["phases"]
    assert 0.6 < solve["duration_s"] < report["duration_s"]  # at half of the top clock
    assert 0 < solve["energy_j"] < report["energy_j"]
    assert report["metrics"]["n"]["per_joule"] == pytest.approx(6 / report["energy_j"])
