"""One job's figures in its report, in the ledger, in sacct and in `top`."""

import time

import psutil
import pytest

from gpuhooks.analysis.report import accounted
from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.run import Run
from gpuhooks.analysis.top.jobs import view_of
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.node.filing.sacct.figures import figures_of, part_of
from gpuhooks.records import admin_comment, ledger, snapshot, store
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.slurm.admin_comments import Commented, as_summary
from gpuhooks.slurm.job_rows import JobRow
from support.replay import Replay
from support.site import until


def suspended(node):
    claim = node.start(7)
    (pid,) = node.pids[7]
    node.show(util=80, memory={pid: 900})
    node.run(20)
    for process in (sleep := psutil.Process(pid), sleep.parent()):
        process.suspend()
        until(lambda process=process: process.status() == "stopped", "it to stop")
    node.show(memory={pid: 900})
    node.run(20)
    return claim, SlurmFacts(suspended_s=20), 80


def shards(node):
    claim, _ = node.start(7), node.start(8)
    (ours,), (theirs,) = node.pids.values()
    node.show(util=70, memory={ours: 900, theirs: 500}, work={ours: 20, theirs: 50})
    node.run(40)
    return claim, SlurmFacts(gpu_shares={node.sim.uuids[0]: 0.25}), 20


def under_mps(node):
    """The driver names no client's work."""
    claim, _ = node.start(7, mps_pct=50), node.start(8, mps_pct=50)
    (ours,), (theirs,) = node.pids.values()
    node.show(memory={ours: 900, theirs: 500})
    node.run(10)
    node.show(util=70, memory={ours: 900, theirs: 500})
    node.run(30)
    return claim, SlurmFacts(), None


def slices(node):
    """It has one seventh of a GPU, which rests, and three of another."""
    claim = node.start(7, gpus=(1, 2), migs=[1])
    node.sim.save_load(2, Load(node.pids[7][0], "matmul", 1000, time.monotonic(), mig=1))
    for index in (1, 2):
        node.pin(index, {"power_mw": "300000", "energy_mj": "0"})
    node.run(40)
    return claim, SlurmFacts(), 72


def hidden(node):
    claim = node.start(7, gpus=(0, 3))
    node.summaries[claim.id].gpus[1].withheld = True
    store.save(claim.record, node.summaries[claim.id], claim.readers)
    node.show(util=60, memory={node.pids[7][0]: 900})
    node.run(40)
    return claim, SlurmFacts(), 60


def from_sacct(summary):
    facts = summary.slurm
    row = JobRow(
        "7", "c", 0, facts.state, "x", None, 1, 1, 41, 60, facts.elapsed_s, 2, 1, "", False
    )
    row.suspended_s = facts.suspended_s
    figures = admin_comment.JobFigures(elapsed_s=facts.elapsed_s)
    figures = figures.adding({"n1": figures_of(part_of(summary), row, facts)}, ["n1"])
    figures = admin_comment.decode(admin_comment.encode(figures))
    job = as_summary(Commented(row, "someone", "", "", ""), figures)
    return accounted.job_report(accounted.Accounted(job, figures))


@pytest.mark.parametrize("shape", [suspended, shards, under_mps, slices, hidden])
def test_all_four_give_a_job_the_same_use(tmp_path, shape):
    with Replay(tmp_path, "h100,h100:1g.10gb,h100:3g.40gb,h100") as node:
        claim, facts, util_pct = shape(node)
        summary = node.end(claim)
    running = store.load(claim.record)
    running.slurm = SlurmFacts(gpu_shares=facts.gpu_shares)
    (in_top,) = view_of([snapshot.job_on_node(running, "r", 0)]).jobs
    facts.state, facts.suspended_s = "COMPLETED", facts.suspended_s or 0
    facts.elapsed_s, summary.slurm = 40 - facts.suspended_s, facts
    report, line = report_without_marks(Run([summary])), ledger.entry_for(summary)
    in_sacct = from_sacct(summary)

    uses = [each.efficiency.gpu_util_pct for each in (report, in_sacct)]
    uses += [line.get("util_pct"), in_top.mean_gpu_util_pct]
    assert uses == pytest.approx([util_pct] * 4, abs=3)
    assert in_top.gpu_util_pct == pytest.approx(0 if facts.suspended_s else util_pct, abs=3)
    assert in_top.unused_gpu_hours * 3600 == pytest.approx(line["unused_s"], abs=1.5)
    for pct in (in_sacct.efficiency.gpu_memory_pct, line["gpu_memory_pct"], in_top.gpu_memory_pct):
        assert pct == pytest.approx(report.efficiency.gpu_memory_pct, abs=0.1)
    assert [in_sacct.gpu_hours, line["gpu_s"] / 3600] == pytest.approx([report.gpu_hours] * 2)
    assert in_sacct.energy_j == report.energy_j
