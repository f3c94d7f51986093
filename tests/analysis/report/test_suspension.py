"""Suspended time is shown apart: it is no waste, and no GPU-hours."""

import pytest

from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.run import Run
from gpuhooks.records.ledger import entry_for
from gpuhooks.records.slurm_facts import SlurmFacts
from support.replay import Replay


def record(tmp_path, *stages):
    """A stage is its seconds and its utilisation."""
    with Replay(tmp_path) as replay:
        replay.show()
        claim = replay.start(7)
        (pid,) = replay.pids[7]
        for seconds, util in stages:
            replay.show(watts=140 + 5 * util, util=util, memory={pid: 30720}, work={pid: util})
            replay.run(seconds)
        return replay.end(claim)


def judged(summary):
    report = report_without_marks(Run([summary]))
    return report, [finding.kind for finding in report.findings], entry_for(summary)


def test_a_busy_job_that_was_suspended_wasted_nothing(tmp_path):
    summary = record(tmp_path, (12, 95), (66, 0), (12, 95))
    assert judged(summary)[1] == ["holding"]
    summary.learn(SlurmFacts(state="COMPLETED", elapsed_s=24, suspended_s=66))
    report, kinds, entry = judged(summary)
    assert (kinds, report.suspended_s) == ([], 66)
    assert report.gpus[0].util_mean_pct == pytest.approx(95, abs=5)
    assert [report.gpu_hours * 3600, entry["gpu_s"]] == pytest.approx([24, 24], abs=1)
    assert entry["wasted_s"] <= 1


def test_a_hang_beside_the_suspension_is_still_found(tmp_path):
    summary = record(tmp_path, (12, 95), (66, 0), (12, 95), (200, 0))
    summary.learn(SlurmFacts(state="TIMEOUT", elapsed_s=224, suspended_s=66))
    report, kinds, entry = judged(summary)
    assert kinds == ["holding"]
    assert [report.findings[0].duration_s, entry["wasted_s"]] == pytest.approx([200, 200], abs=2)


def test_a_job_that_stops_itself_is_billed_and_judged_once_slurm_has_answered(tmp_path):
    summary = record(tmp_path, (12, 95), (66, 0), (12, 95))
    summary.totals.stopped_s = 66
    _, kinds, entry = judged(summary)
    assert (kinds, entry["gpu_s"]) == ([], pytest.approx(90, abs=1))
    summary.learn(SlurmFacts(state="COMPLETED", elapsed_s=90, suspended_s=0))
    report, kinds, entry = judged(summary)
    assert (kinds, report.suspended_s, entry["gpu_s"]) == (["holding"], 0, pytest.approx(90, abs=1))


def test_a_job_that_is_cancelled_while_suspended_ends_at_its_suspension(tmp_path):
    summary = record(tmp_path, (12, 95), (66, 0))
    summary.totals.stopped_s = 66
    summary.learn(SlurmFacts(state="CANCELLED", elapsed_s=12, suspended_s=0))
    report, kinds, entry = judged(summary)
    assert kinds == []
    assert [report.suspended_s, entry["gpu_s"]] == pytest.approx([66, 12], abs=2)


def test_the_time_that_a_cancelled_job_takes_to_die_is_neither_billed_nor_waste(tmp_path):
    summary = record(tmp_path, (10, 95), (30, 0))
    summary.learn(SlurmFacts(state="CANCELLED", elapsed_s=10, suspended_s=0))
    report, kinds, entry = judged(summary)
    assert (kinds, report.suspended_s) == ([], 0)
    assert report.gpus[0].util_mean_pct > 80
    assert entry["wasted_s"] <= 1.01 < entry["measured_s"] <= entry["gpu_s"] <= 11
