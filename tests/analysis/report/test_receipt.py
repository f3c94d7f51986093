"""The receipt of gpu-clock=auto, in reports and in `usage`, from a stored simulated record."""

import json
import os
import time
from pathlib import Path

import pytest

from gpuhooks.analysis.report import brief
from gpuhooks.node.filing import ledger, shared_ledger
from gpuhooks.records import store
from gpuhooks.records.gpu_totals import Stat
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.system import files, schema
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.layout import Layout
from support.ledgers import gpu_of, summary_of

STORED = Path(__file__).parents[2] / "data/governor-1/summary.json"
ROUND = {"until_s": 104.0, "lost_s": 4.0, "lost_error_s": 2.0, "fixed_mhz": 1140}
ROUND |= {"saved_j": 20_000.0, "saved_error_j": 3000.0}
TWO = {"nodelist": "n[1-2]", "node_count": 2}


def stored(**fields):
    summary = schema.loads(Summary, STORED.read_text())
    vars(summary).update(uid=os.getuid(), gid=os.getgid(), started_at=time.time() - 600)
    vars(summary).update(fields)
    return summary


def record(receipt=(), **fields):
    """It drew 60 kJ in 104 s."""
    summary = stored(**{"duration_s": 104.0, **fields})
    vars(summary.totals.governor).update({**ROUND, **dict(receipt)})
    for gpu in summary.gpus:
        gpu.energy.joules, summary.totals.gpus[gpu.uuid].last_s = 30_000.0, 104.0
    return summary


def without_receipt(**fields):
    summary = record(**fields)
    summary.totals.governor = None
    return summary


def loaded_at(summary, *clocks):
    for seen, mhz in zip(summary.totals.gpus.values(), clocks):
        seen.stats["loaded_sm_clock_mhz"] = Stat(mhz * 300.0, 300.0)
    return summary


@pytest.fixture
def save(tmp_path):
    def save(summary):
        folder = store.folder_for(str(tmp_path / "root/var/spool/gpuhooks"), summary)
        store.save(folder, summary, files.Readers(summary.uid))
        return folder

    return save


@pytest.fixture
def report(save, cli):
    def report(*summaries):
        """The JSON, and the text and the HTML with their lines joined."""
        for summary in summaries:
            save(summary)
        text, html = (cli("report", 4242, *how).out for how in ([], ["--html", "-"]))
        return json.loads(cli("report", 4242, "--json").out), " ".join(text.split()), html

    return report


def picked(data, *names):
    return tuple(data[name] for name in names)


def test_a_stored_receipt_opens_and_the_governor_is_blamed_for_nothing(report):
    data, text, html = report(stored())
    its = data["governor"]
    assert picked(its, "bound_pct", "saved_j", "saved_pct", "partial") == (5, 14944.2, 20.5, False)
    assert its["nodes"][0]["clocks"][0] == {"clock_mhz": 1140, "seconds": 72.3}
    assert (data["findings"], data["speed"]["reasons"]) == ([], [])
    assert "~14.9 kJ +/- 2.4 kJ, 20.5 +/- 3.3 %" in text
    assert "1,140 MHz 72 %, 6 other clocks 9 %, left alone 19 % of the time" in text
    assert "1,140 (best) 0.0 +/- 0.2 534 -26.6" in text
    assert "auto, within 345-1980 MHz" in text
    assert "none for next time: too much of the work" in text
    for name in ("locked", "left alone", "change of energy", "bound 5 %", "best 1,140 MHz"):
        assert f"<title>{name}</title>" in html


def test_a_clock_far_below_the_governors_lowest_is_still_remarked_on(report):
    data, _, _ = report(loaded_at(record(), 600, 600))
    assert "low under load" in data["speed"]["reasons"][0]


def test_merged_entries_of_the_timeline_are_drawn_as_a_range(report):
    summary = record()
    summary.gpus[0].timeline[1].clock_min_mhz = 1000
    assert "earlier changes, as their range" in report(summary)[2]


def test_savings_add_up_and_the_worst_node_has_the_slowdown(report):
    other = {"lost_s": 2.0, "fixed_mhz": 1500, "host_cost_j": 200.0}
    first = loaded_at(record(other, **TWO), 1500, 1500)
    data, text, html = report(first, record({"host_cost_j": 400.0}, node="n2", **TWO))
    its = data["governor"]
    assert picked(its, "saved_j", "saved_error_j", "saved_pct") == (40_000, 6000, 25)
    assert picked(its, "slowdown_pct", "slowdown_error_pct", "host_cost_j") == (4, 2, 600)
    assert "on n2, the worst of 2 nodes, ~4.0 +/- 2.0 % (an estimate)" in text
    assert "#SBATCH --gpu-clock=1500 #" in text
    assert "<b>#SBATCH --gpu-clock=1500</b>" in html
    assert data["findings"] == []  # n2 is no straggler for its lower clock


def test_a_straggler_within_a_governed_node_is_still_found(report):
    data, _, _ = report(loaded_at(record(), 1330, 1000))
    assert [(f["kind"], f["gpus"]) for f in data["findings"]] == [("straggler", ["n1:1"])]


def test_what_one_node_lacks_the_job_lacks(report):
    first = record({"host_cost_j": 200.0}, **TWO)
    its = report(first, record({"fixed_mhz": None}, node="n2", **TWO))[0]["governor"]
    assert picked(its, "fixed_mhz", "fixed_line", "host_cost_j") == (None, None, None)
    assert its["fixed_withheld"].startswith("on n2, ")


def test_a_job_that_asked_in_its_comment_gets_a_comment(report):
    summary = record()
    summary.gpus[0].settings["clock"].source = "comment"
    assert '#SBATCH --comment="gpu-clock=1140"' in report(summary)[1]


@pytest.mark.parametrize("second", ["missing", "no receipt", "ends early"])
def test_a_node_that_does_not_tell_all_makes_it_partial(report, second):
    others = {
        "missing": [],
        "no receipt": [without_receipt(node="n2", **TWO)],
        "ends early": [record({"until_s": 40.0, "lost_s": 0.0, "saved_j": 0.0}, node="n2", **TWO)],
    }
    data, text, _ = report(record(**TWO), *others[second])
    its = data["governor"]
    assert picked(its, "partial_nodes", "saved_j", "fixed_mhz") == (["n2"], 20_000, None)
    assert its["saved_pct"] == (None if second == "ends early" else 25)
    assert "lack all or some of the time of n2" in text


def test_with_no_receipt_it_is_unknown_and_with_no_governor_null(report):
    data, text, html = report(summary := without_receipt())
    assert picked(data["governor"], "partial", "saved_j", "slowdown_pct") == (True, None, None)
    assert "saved and cost is unknown" in text
    assert "saved and cost is unknown" in html
    for gpu in summary.gpus:  # as after a refusal
        gpu.settings["clock"].applied = None
    assert report(summary)[0]["governor"] is None


def test_it_says_why_it_left_the_clock_alone(report):
    nothing = {"saved_j": 0.0, "lost_s": 0.0, "clock_s": {}, "curve": [], "fixed_mhz": None}
    _, text, _ = report(record({**nothing, "state_s": {"watching": 10.0, "unsteady": 90.0}}))
    assert "left the clock alone: for 90 % of the time, the work was too unsteady" in text
    assert "Saving" not in text


def test_a_loss_is_shown_as_one(report):
    assert "~-12.0 kJ +/- 3.0 kJ, -25.0 +/- 6.2 %" in report(record({"saved_j": -12_000.0}))[1]


@pytest.mark.parametrize("fields", [{}, TWO])
def test_a_running_job_gives_its_age_and_its_output_ends_with_one_line(report, save, fields):
    summary = record(state=RUNNING, started_boot_s=boot_time() - 104, **fields)
    folder = save(summary)
    Path(folder, store.TOTALS).write_text(schema.dumps(summary.totals))
    assert "so far, as of 0:" in report()[1]
    (line,) = [line for line in brief.end_of_job_lines(folder, True, None) if "clock" in line]
    assert "estimated saving ~20.0 kJ +/- 3.0 kJ" in line
    assert line.endswith("a fixed 1140 MHz would do") == (not fields)


@pytest.fixture
def ledger_of(tmp_path, cli):
    def ledger_of(*summaries):
        for summary in summaries:
            ledger.add(layout := Layout(str(tmp_path / "root"), summary.node), summary)
            shared_ledger.send(layout, str(tmp_path / "ledger"), None)
        return lambda line: cli(*line.split(), "--ledger", tmp_path / "ledger").out

    return ledger_of


def test_usage_adds_up_the_saving_once_for_each_record(ledger_of):
    ask = ledger_of(summary_of(1, [gpu_of("n1", 0)], time.time() - 60))
    assert "aved" not in ask("usage")
    assert json.loads(ask("usage --json"))["total"]["saved_kwh"] is None
    ledger_of(
        record({"saved_j": 7.2e6, "saved_error_j": 1.8e6}, **TWO),
        record({"saved_j": -1.8e6, "saved_error_j": 0.9e6}, node="n2", **TWO),
    )
    rows = json.loads(ask("usage --by clock --json"))["rows"]
    found = {row["clock"]: picked(row, "saved_kwh", "saved_error_kwh") for row in rows}
    assert found == {"auto": (1.5, 0.75), "unlocked": (None, None)}
    assert "an estimate (+/- 0.75 kWh)" in ask("usage")
    assert "gpu-clock=auto, estimated</dt><dd>1.50</dd>" in ask("usage --html -")
    ledger_of(without_receipt(job_id="9"))
    assert "1.50+" in ask("usage")
    assert ",1.5,0.75,true," in ask("usage --by clock --sort name --csv").splitlines()[1]


def test_a_profile_that_asks_for_auto_names_the_jobs_row(ledger_of):
    summary = record()
    for gpu in summary.gpus:
        gpu.profiles = {"job clock": "eco"}
    (row,) = json.loads(ledger_of(summary)("usage --by profile --json"))["rows"]
    assert row["profile"] == "eco"


def test_a_governed_gpu_is_not_slow_beside_its_peers(ledger_of):
    ended_at = time.time() - 60
    peer = summary_of(1, [gpu_of("n2", 0)], ended_at, node="n2", simulated=True)
    gpus = json.loads(ledger_of(record(), peer)("node --json"))["gpus"]
    assert [gpu["findings"] for gpu in gpus] == [[], [], []]
