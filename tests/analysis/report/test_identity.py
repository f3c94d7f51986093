"""A job is its cluster, its id and its submission."""

import json

import pytest

from gpuhooks.analysis.report.search import Search
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.sweep import Point, Trial
from gpuhooks.slurm.enquiry import Enquiry
from gpuhooks.study.sweep.measure import find
from support.records import write_record

DAY, START = 86400, 1_772_366_400


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    (tmp_path / "slurm.conf").write_text("ClusterName=Lab\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))

    def write(job, name, day, element=None, attempt=0, cluster="lab", after_s=0):
        at = START + day * DAY
        facts = SlurmFacts(state="COMPLETED", exit_code=0, name=name, elapsed_s=1)
        facts.submitted_at = at + after_s * attempt  # a requeue submits it anew
        if element:
            facts.array_job_id, facts.array_task_id = element.split("_")
        fields = {"started_at": at + after_s, "attempt": attempt, "cluster": cluster}
        write_record(tmp_path / "root/var/spool/gpuhooks", job, slurm=facts, **fields)

    return write


def shown(cli, *arguments):
    out, err = cli("report", *arguments, "--json")
    report = json.loads(out)
    return [each["name"] for each in report.get("elements", [report])], err


def test_a_new_job_outranks_an_old_array_with_its_id_and_names_it(cli, write):
    write(2, "old", 0, "1_0"), write(1, "old", 0, "1_1")
    write(1, "new", 50)
    names, err = shown(cli, 1)
    assert (names, "also that of an array (old) of someone on lab" in err) == (["new"], True)
    assert shown(cli, 1, "--earlier=1")[0] == shown(cli, "1_0")[0] == ["old"]


def test_a_new_array_outranks_an_old_job_and_takes_no_element_of_an_old_array(cli, write):
    write(1, "job", 0)
    write(2, "old", 10, "1_0"), write(3, "old", 10, "1_1"), write(1, "old", 10, "1_2")
    write(2, "new", 50, "1_7"), write(1, "new", 50, "1_8", after_s=3 * DAY)
    write(2, "new", 50, "1_7", attempt=1, after_s=4 * DAY)
    names, err = shown(cli, 1)
    assert names == ["new"] * 3
    assert "an array (old)" in err and "a job (job)" in err


def test_this_clusters_job_outranks_a_newer_one_of_another(cli, write):
    write(7, "ours", 0), write(7, "ours", 0, attempt=1, after_s=2 * DAY)
    write(7, "theirs", 1, cluster="other"), write(7, "theirs", 9, cluster="other")
    names, err = shown(cli, 7)
    assert (names, err.count("(theirs) of someone on other")) == (["ours"], 2)
    assert len(json.loads(cli("report", 7, "--json").out)["attempts"]) == 2


def test_two_clusters_arrays_are_not_added_up(cli, write):
    for cluster, day in (("lab", 0), ("other", 1)):
        (
            write(8, cluster, day, "7_0", cluster=cluster),
            write(7, cluster, day, "7_1", cluster=cluster),
        )
    assert shown(cli, 7)[0] == ["lab", "lab"]
    assert shown(cli, "7_0")[0] == ["lab"]


def test_another_clusters_job_is_shown_as_that(cli, write):
    write(7, "theirs", 0, cluster="other")
    assert "job 7 of the cluster other, not of lab" in shown(cli, 7)[1]


def test_an_attempt_is_never_taken_from_an_older_job(cli, write):
    write(7, "old", 0), write(7, "old", 0, attempt=1, after_s=60), write(7, "new", 9)
    assert "no record of attempt 1" in cli("report", 7, "--attempt=1", status=1).err


def test_a_sweep_takes_no_other_clusters_job(write, tmp_path):
    write(7, "theirs", 0, cluster="other"), write(7, "ours", 0, after_s=300)
    slurm = Enquiry(str(tmp_path / "slurm.conf"), pytest.fail)
    search = Search([str(tmp_path / "root/var/spool/gpuhooks")], pytest.fail, slurm=slurm)
    assert find(Trial(Point(1320), 0, "7", START), search).name == "ours"
