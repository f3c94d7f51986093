"""The typed report, and the JSON that it becomes."""

import json

import pytest

from gpuhooks.analysis.report.array import array_report
from gpuhooks.analysis.report.job import full_report
from gpuhooks.analysis.report.lookup import Lookup, Query
from gpuhooks.analysis.report.search import Search
from support.synthetic import START, write_node, write_phases

HEAD = [
    "format", "cluster", "job_id", "attempt", "name", "array_job_id", "array_task_id", "user",
    "partition", "account", "simulated", "exit_code", "exit_signal", "ended_by", "interval_s",
    "config_path", "config_sha256",
]  # fmt: skip
OF_MARKS = ["phases", "metrics", "provenance", "mark_problems"]
TAIL = [
    "complete", "running", "started_at", "duration_s", "nodes", "missing_nodes", "node_windows",
    "energy_j", "energy_partial", "notices", "refusals", "gpus", "processes", "findings",
    "state", "steps_failed", "qos", "het_job_id", "het_job_offset",
    "submitted_at", "time_limit_s", "elapsed_s", "suspended_s", "cpus", "memory_mib", "gpu_hours",
    "source", "age_s", "efficiency", "hosts", "next_time", "time_split", "speed", "process_groups",
    "cost", "all_clear", "governor", "host_energy_j", "host_energy_source", "host_energy_covers",
    "host_energy_partial",
]  # fmt: skip


@pytest.fixture
def search(tmp_path):
    """Element 1 of array 20 was requeued. Its last attempt has a slow GPU, and lacks a node."""
    spool = tmp_path / "root/var/spool/gpuhooks"
    ids = {"array_job_id": "20", "array_task_id": "1"}
    write_node(spool, 21, "n1", ended_by="REQUEUED", **ids)
    last = {"attempt": 1, "start": START + 100, "nodelist": "n[1-2]", "node_count": 2}
    write_phases(write_node(spool, 21, "n1", slow=1, **last, **ids), 20)
    return Search([str(spool)], pytest.fail)


@pytest.fixture
def report(search):
    lookup = Lookup(search, Query("20_1"))
    return full_report(lookup.runs, lookup.choose())


def test_a_report_is_typed_down_to_its_parts(report):
    assert (report.label, report.missing_nodes) == ("20_1", ["n2"])
    assert [gpu.place for gpu in report.gpus] == ["n1:0", "n1:1"]
    assert report.phases[1].metrics["gflops"].value == 9120
    assert [attempt.report.ended_by for attempt in report.attempts] == ["REQUEUED", None]
    assert [(f.kind, f.gpus) for f in report.warnings] == [("straggler", ["n1:1"]), ("gap", [])]


def test_to_dict_is_what_report_prints(search, report, cli):
    assert report.to_dict() == json.loads(cli("report", "20_1", "--json").out)
    whole = array_report("20", search.submissions("20")[-1].elements())
    assert whole.to_dict() == json.loads(cli("report", 20, "--json").out)


def test_the_keys_keep_their_order_and_a_list_of_jobs_has_none_for_marks(report, cli):
    data = report.to_dict()
    assert list(data) == [*HEAD, *OF_MARKS, *TAIL, "attempts"]
    assert list(json.loads(cli("jobs", "--json").out)[0]) == [*HEAD, *TAIL]
    assert [list(finding).index("advice") for finding in data["findings"]] == [2, 8]
    assert "command_line" not in data["processes"][0]


def test_changing_the_dict_leaves_the_report_as_it_was(report):
    data = report.to_dict()
    data["nodes"].clear()
    data["gpus"][0]["series"]["power_w"].clear()
    assert report.nodes == ["n1"]
    assert report.gpus[0].series["power_w"]
