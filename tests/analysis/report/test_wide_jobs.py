"""A wide job's report and row come from little reading, and say what all of it would say."""

import json
import os
import random

import pytest

from gpuhooks.records import store
from gpuhooks.records.process_digest import digest_of
from gpuhooks.records.totals import Totals
from gpuhooks.system import files
from support.crowds import varied_processes, write_wide_job
from support.records import tell
from support.synthetic import asked, write_node


@pytest.fixture
def spool(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "root/var/spool/gpuhooks"


@pytest.fixture
def bytes_read(monkeypatch):
    """Of each summary that is read."""
    sizes, read = [], files.read

    def counting(path, *args, **named):
        data = read(path, *args, **named)
        sizes.extend([len(data)] * path.endswith(store.SUMMARY))
        return data

    monkeypatch.setattr(files, "read", counting)
    return sizes


def test_a_report_stops_reading_before_the_processes(spool, cli, bytes_read):
    folders = write_wide_job(spool, 1, 3, 1000)
    bytes_read.clear()
    page = cli("report", 1).out
    assert len(bytes_read) == 3
    assert max(bytes_read) < (folders[0] / store.SUMMARY).stat().st_size / 4
    assert page.partition("Process ")[0] in cli("report", 1, "--all").out
    assert len(json.loads(cli("report", 1, "--json").out)["processes"]) == 3000


@pytest.mark.parametrize("indent", [None, "\t"])
def test_a_record_without_a_digest_gives_the_same(spool, cli, indent):
    folders = write_wide_job(spool, 1, 3, 100)
    shown = [cli("report", 1, *options).out for options in ([], ["--json"], ["--all"])]
    for path in (folder / store.SUMMARY for folder in folders):
        assert path.read_text().count("\n") == 1  # `top` takes a file for a line
        summary = json.loads(path.read_text())
        del summary["totals"]["process_digest"]
        path.write_text(json.dumps(summary, indent=indent))
    assert [cli("report", 1, *options).out for options in ([], ["--json"], ["--all"])] == shown


def test_running_totals_come_back_whole_or_as_their_digest(tmp_path):
    totals = Totals(1, processes=varied_processes(50, ["GPU-0"], 600))
    totals.processes["1000.1"].name = ',\t"processes":'
    store.save_totals(str(tmp_path), totals, files.Readers(os.getuid()))
    assert store.load_totals(str(tmp_path)) == totals
    brief = store.load_totals(str(tmp_path), each_process=False)
    assert (brief.processes, brief.process_digest) == ({}, digest_of(totals))


@pytest.mark.parametrize("seed", range(5))
def test_the_digest_has_the_busiest_process_of_any_length(seed):
    processes = varied_processes(200, [], 600, seed)
    busiest = digest_of(Totals(1, processes=processes)).busiest
    lives = [(its.last_s - its.first_s, its.cpu_s) for its in processes.values()]
    for least_s in random.Random(seed).sample(range(1, 400), 20):
        expected = max(cpu_s / seconds for seconds, cpu_s in lives if seconds >= least_s)
        assert max(pace.cpus for pace in busiest if pace.seconds >= least_s) == expected


def test_jobs_reads_a_wide_job_once_and_again_when_it_changes(spool, cli, bytes_read):
    folders = write_wide_job(spool, 1, 16, 1)
    write_node(spool, 2, "n1", rows=False)
    first = cli("jobs").out
    bytes_read.clear()
    assert (cli("jobs").out, len(bytes_read)) == (first, 1)
    tell(folders[0], **vars(asked(3600, 16, name="renamed")))
    assert "renamed" in cli("jobs", "--name", "ren*").out
    assert "no job matches" in cli("jobs", "--name", "train").err
    (folders[5] / store.SUMMARY).write_text("{")
    for _ in range(2):
        assert "is damaged" in cli("jobs").err


def test_jobs_keeps_no_row_before_slurms_last_word(spool, cli, tmp_path):
    tell(write_wide_job(spool, 1, 16, 1)[0], name="train")
    assert "train" in cli("jobs").out
    assert not list(tmp_path.glob("cache/gpuhooks/jobs/*"))


def test_jobs_does_without_a_cache_that_is_damaged_or_open_to_others(spool, cli, tmp_path):
    write_wide_job(spool, 1, 16, 1)
    first = cli("jobs")
    (entry,) = tmp_path.glob("cache/gpuhooks/jobs/*")
    for damaged in ("[", entry.read_text().replace("train", "wrong")):
        entry.write_text(damaged)
        assert cli("jobs") == first
    entry.write_text("[")
    entry.parent.chmod(0o777)
    assert cli("jobs") == first and entry.read_text() == "["
