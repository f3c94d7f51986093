"""Which job a command runs in, and how little `gpuhooks mark` loads to learn it."""

import subprocess
import sys

import pytest

from gpuhooks.study import this_job


@pytest.mark.parametrize(
    "told", ["", "{", "7", '["/"]', "[1, 2, 3, 4]", '["/nonexistent", "n1", "run-1", null]']
)
def test_a_run_that_is_malformed_or_over_gives_way_to_slurms_job(monkeypatch, tmp_path, told):
    monkeypatch.setenv(this_job.RUN, told)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    job = this_job.find(str(tmp_path), "n1")
    assert (job.id, job.under_slurm) == ("7", True)
    with pytest.raises(this_job.MarkNotKept, match="job 7 has no record on n1"):
        job.leave([this_job.new_mark("start", "solve", 1)])


def test_mark_does_not_import_dataclasses():
    code = "import sys, gpuhooks.cli.main, gpuhooks.cli.mark; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"gpuhooks.study.marks", "dataclasses"} & set(loaded) == {"gpuhooks.study.marks"}
