"""gpuhooks report and jobs: which records make a job, and what is said of them."""

import json
import os
import shutil
import sys
import time

import pytest

from gpuhooks.analysis.report import nodes
from gpuhooks.records import arrays, store
from gpuhooks.slurm import hostlist
from support.records import DAY, write_record
from support.synthetic import START, write_node, write_phases

TWO_NODES = {"nodelist": "n[1-2]", "node_count": 2, "rows": False}


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return tmp_path / "root/var/spool/gpuhooks"


@pytest.fixture
def report(cli):
    return lambda *arguments, **more: json.loads(cli("report", *arguments, "--json", **more).out)


@pytest.fixture
def meanwhile(monkeypatch):
    """Give what is to happen during each pause of --wait."""
    steps = []
    monkeypatch.setattr(time, "sleep", lambda _: steps.pop(0)())
    return steps


def gaps(report):
    return [finding["message"] for finding in report["findings"] if finding["kind"] == "gap"]


def element(spool, job, task, **more):
    return write_node(spool, job, "n1", array_job_id="20", array_task_id=str(task), **more)


def test_missing_nodes_are_named(spool, report):
    for node in ("g08", "g10"):
        write_node(spool, 7, node, nodelist="g[08-13],big", node_count=7, rows=False)
    found = report(7)
    assert found["missing_nodes"] == ["big", "g09", "g11", "g12", "g13"]
    assert (found["complete"], found["energy_partial"]) == (False, True)
    assert gaps(found)[0].startswith("big,g[09,11-13]: ")


@pytest.mark.parametrize("text", ["n1", "n[8-11,13]", "n[08-10],login", "r[1-2]n[1-2]", "n[9,010]"])
def test_folded_names_expand_to_the_same(text):
    names = hostlist.expand(text)
    assert sorted(hostlist.expand(nodes.fold(names))) == sorted(names)


def test_a_shrink_is_no_gap_and_no_exit(spool, report, cli):
    write_node(spool, 7, "n2", 100, exit_signal=9, **TWO_NODES)
    write_node(spool, 7, "n1", 1000, state="running", exit_code=None, **TWO_NODES)
    assert [report(7)[key] for key in ("running", "exit_code")] == [True, None]
    write_node(spool, 7, "n1", 1000, exit_code=3, **TWO_NODES)
    found = report(7)
    assert (found["complete"], found["exit_code"], found["duration_s"]) == (True, 3, 1000)
    assert [window["left_early"] for window in found["node_windows"]] == [False, True]
    assert gaps(found) == []
    assert "n2 left the job after 0:01:40" in cli("report", 7).out


@pytest.mark.parametrize("told", [TWO_NODES, {"nodelist": "n2", "rows": False}])
def test_a_node_that_joins_hours_later_is_of_the_same_run(spool, report, cli, told):
    write_node(spool, 7, "n1", 20_000, nodelist="n1", rows=False)
    write_node(spool, 7, "n2", 2_001, start=START + 18_000, **told)
    found = report(7)
    assert (found["nodes"], found["complete"], found["duration_s"]) == (["n1", "n2"], True, 20_001)
    assert gaps(found) == []
    assert "n2 joined the job after 5:00:00" in cli("report", 7).out


def test_a_reused_id_on_other_nodes_is_another_run(spool, report):
    write_node(spool, 7, "n1", state="running", **TWO_NODES)
    write_node(spool, 7, "n3", start=START + 300 * DAY, nodelist="n[3-4]", node_count=2)
    assert (report(7)["nodes"], report(7, "--earlier=1")["nodes"]) == (["n3"], ["n1"])


def test_wait_lasts_until_every_final_record_is_here(spool, report, meanwhile):
    meanwhile += [
        lambda: write_node(spool, 7, "n1", **TWO_NODES),
        lambda: write_node(spool, 7, "n2", state="running", **TWO_NODES),
        lambda: write_node(spool, 7, "n2", **TWO_NODES),
    ]
    assert (report("--wait", 7)["complete"], meanwhile) == (True, [])


def test_wait_gives_up_with_what_it_has_and_a_job_does_not_wait_for_itself(
    spool, cli, report, meanwhile, monkeypatch
):
    write_node(spool, 7, "n1", state="running", **TWO_NODES)
    out, err = cli("report", 7, "--wait=0s", status=1)
    assert (out.startswith("Job 7"), "waiting for n[1-2]" in err) == (True, True)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    meanwhile.append(lambda: write_node(spool, 7, "n2", state="running", **TWO_NODES))
    assert report("--wait")["nodes"] == ["n1", "n2"]


def test_with_no_id_it_is_this_job_else_my_latest(spool, cli, report, monkeypatch):
    element(spool, 20, 2)
    element(spool, 21, 1, start=START + 1)
    assert report()["job_id"] == "21"
    monkeypatch.setenv("SLURM_JOB_ID", "20")
    assert report()["array_task_id"] == "2"
    monkeypatch.setenv("SLURM_JOB_ID", "99")
    assert "this job (99) has no record" in cli("report").err


def test_an_array_has_a_row_for_each_element(spool, cli, report):
    element(spool, 20, 10, exit_code=1)
    element(spool, 31, 2, ended_by="REQUEUED")
    element(spool, 31, 2, attempt=1, start=START + 100)
    whole, one = report(20), report("20_2")
    assert [(e["array_task_id"], e["attempt"]) for e in whole["elements"]] == [
        ("2", 0), ("2", 1), ("10", 0),
    ]  # fmt: skip
    assert whole["energy_j"] == pytest.approx(3 * one["energy_j"])
    lines = cli("report", 20).out.splitlines()
    assert lines[1] == "2 elements recorded: exit 0 (1), exit 1 (1)"
    assert [line.split("  ")[0] for line in lines[5:8]] == ["20_2", "20_2 (attempt 1)", "20_10"]

    assert [(a["attempt"], a["ended_by"]) for a in one["attempts"]] == [(0, "REQUEUED"), (1, None)]
    out, err = cli("report", "20_2")
    assert ("2 attempts, 40." in out, err) == (True, "")
    assert "only of 0, 1" in cli("report", 31, "--attempt=2", status=1).err


def test_wait_for_an_array_lasts_until_every_element_has_ended(spool, cli, report, meanwhile):
    element(spool, 21, 0, array_task_count="2")
    assert report(20)["unrecorded_elements"] == 1
    out, err = cli("report", 20, "--wait=0s", status=1)
    assert "1 element recorded: exit 0 (1); 1 more with no record" in out
    assert "waiting for more of the array's elements" in err
    meanwhile.append(lambda: element(spool, 20, 1, array_task_count="2"))
    assert len(report(20, "--wait")["elements"]) == 2


def test_finding_one_job_touches_no_other_jobs_folder(spool, cli, monkeypatch):
    for job in (20, 21, 22):
        element(spool, job, job - 20, rows=False)
    write_record(spool, 30)
    owner, listed, real = f"{spool}/{os.getuid()}", [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(str(path)) or real(path))
    for job, folders, status in ((30, {"30"}, 0), ("20_1", {"21"}, 0), ("20_9", set(), 1)):
        listed.clear()
        cli("report", job, status=status)
        assert owner not in listed
        assert {path[len(owner) + 1 :] for path in listed if owner in path} - {
            f"{arrays.FOLDER}/{str(job)[:2]}"
        } == folders


def test_the_index_takes_only_numbers_and_lets_go_of_removed_jobs(spool):
    owner = element(spool, 21, 1, rows=False).parents[1]
    element(spool, 22, "../../x", rows=False)
    write_record(spool, 23, array_job_id="../y", array_task_id="1")
    assert [p.name for p in (owner / arrays.FOLDER).rglob("*")] == ["20", "1.21"]
    assert sorted(os.listdir(owner)) == [arrays.FOLDER, "21", "22", "23"]
    shutil.rmtree(owner / "21")
    arrays.drop_stale(str(owner))
    assert not (owner / arrays.FOLDER).exists()


def test_the_page_has_the_driver_vbios_policy_and_phases(spool, cli):
    two = {**TWO_NODES, "rows": True, "config_sha256": "ab" * 32}
    write_phases(write_node(spool, 7, "n1", **two), 20)
    path = write_node(spool, 7, "n2", **two) / store.SUMMARY
    path.write_text(path.read_text().replace("580.1", "575.0").replace("96.00", "96.01", 1))
    lines = cli("report", 7).out.splitlines()
    assert (
        "Driver 580.1 on n1; 575.0 on n2, VBIOS 96.00 on n1:0, n1:1, n2:1; 96.01 on n2:0" in lines
    )
    assert "Policy: enforce, rule 1 (config abababab)" in lines
    assert ["solve", "1", "16.0"] in [line.split()[:3] for line in lines]


def test_jobs_by_age_and_name(spool, cli):
    for job in range(1, 26):
        write_record(spool, job, days_ago=job / 4 + 0.1, name=f"power-{job}" if job % 2 else None)

    def listed(*options):
        return [int(found["job_id"]) for found in json.loads(cli("jobs", "--json", *options).out)]

    assert listed() == list(range(1, 21))
    assert listed("--since=7d") == listed("--since=2020-01-31") == list(range(1, 26))
    assert listed("--since=2d", "--name=power-*") == [1, 3, 5, 7]
    assert (listed("-n0"), len(listed(f"-n{10**20}"))) == ([], 25)
    assert listed("--name=power-2?", "-n2") == [21, 23]
    assert cli("jobs", "--name=none") == ("", "gpuhooks: no job matches\n")
    assert "--since tuesday: give an age" in cli("jobs", "--since=tuesday", status=2).err


def test_html_says_how_to_get_what_it_needs(spool, cli, monkeypatch, tmp_path):
    write_record(spool, 7)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "--html needs jinja2" in cli("report", 7, "--html", tmp_path / "x", status=1).err
    assert not (tmp_path / "x").exists()
