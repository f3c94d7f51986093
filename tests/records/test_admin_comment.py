"""The summary as an AdminComment: what reportseff and our report make of it, whoever wrote it."""

import base64
import gzip
import json
import random

import pytest
from reportseff.job import Job

from gpuhooks.analysis.report.accounted import Accounted, job_report
from gpuhooks.analysis.report.page import page
from gpuhooks.records import admin_comment
from gpuhooks.records.admin_comment import GpuFigures, JobFigures, NodeFigures, Undecodable
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import Summary
from support.paths import CHECKOUT

GIB = 2**30
HOST = {"cpus": 4, "cpu_s": 200.0, "given_cpu_s": 400.0}
HOST |= {"memory_limit_mib": 1000, "memory_peak_mib": 250}


def gpu(minor=0, **figures):
    usual = {"util_pct": 50.0, "memory_peak_mib": 100, "memory_total_mib": 1000, "energy_j": 7.0}
    return GpuFigures(minor=minor, **usual | figures)


def value_of(**nodes):
    return admin_comment.encode(JobFigures(elapsed_s=100).adding(nodes, list(nodes)))


def packed(data):
    text = data if isinstance(data, bytes) else json.dumps(data).encode()
    return "JS1:" + base64.b64encode(gzip.compress(text)).decode()


def by_reportseff(value):
    job = Job("7", "7", None)
    job.update({"JobID": "7", "State": "COMPLETED", "Elapsed": "00:01:40", "AdminComment": value})
    return [job.get_entry(key) for key in ("GPUEff", "GPUMem", "CPUEff", "MemEff")]


def report_of(value, node_count=1):
    job = Summary(1, "7", 0, "", 0, 0, "someone", 1e9, 0, node_count=node_count)
    job.learn(SlurmFacts(state="COMPLETED", exit_code=0, elapsed_s=100))
    return job_report(Accounted(job, admin_comment.decode(value)))


def test_what_is_unknown_drags_no_mean_down_and_breaks_no_reader():
    known = NodeFigures([gpu(), gpu(1, util_pct=None), gpu(2, util_pct=0.0, withheld=True)], **HOST)
    unsampled = NodeFigures([GpuFigures(minor=0)])
    assert by_reportseff(value_of(a=known, b=unsampled)) == [50, 10, 50, 25]
    assert by_reportseff(value_of(a=known, b=NodeFigures([gpu()]))) == [50, 10, "---", "---"]
    assert by_reportseff(value_of(b=unsampled)) == ["---"] * 4
    report = report_of(value_of(a=known, b=unsampled))
    assert (report.efficiency.gpu_util_pct, report.efficiency.cpu_pct) == (50, 50)
    assert (report.energy_j, report.energy_partial) == (21, True)


def test_a_very_wide_job_fits_and_counts_each_nodes_energy_once():
    draw = random.Random(1).uniform
    names = [f"gpu{at:04}" for at in range(600)]

    def node():
        figures = [(round(draw(0, 100), 1), int(draw(0, 8e4)), int(draw(0, 1e8))) for _ in range(8)]
        gpus = [
            gpu(at, util_pct=pct, memory_peak_mib=mib, memory_total_mib=81559, energy_j=joules)
            for at, (pct, mib, joules) in enumerate(figures)
        ]
        return NodeFigures(gpus, **HOST)

    parts = {name: node() for name in names}
    first = JobFigures(elapsed_s=100).adding({name: parts[name] for name in names[1:]}, names)
    assert (first.missing_nodes, first.energy_partial) == (names[:1], True)
    stored = admin_comment.decode(admin_comment.encode(first))
    value = admin_comment.encode(stored.adding(parts, names))
    assert 60_000 < len(value) <= admin_comment.MAX_BYTES
    report = report_of(value)
    assert report.energy_j == sum(g.energy_j for part in parts.values() for g in part.gpus)
    assert (report.energy_partial, report.missing_nodes) == (False, [])
    assert f"room for the figures of {len(report.nodes)} of 600 nodes" in report.findings[0].message
    assert by_reportseff(value)[0] == pytest.approx(report.efficiency.gpu_util_pct, abs=0.1)


def test_a_summary_of_jobstats_is_read_and_is_never_taken_for_ours():
    node = {"cpus": 4, "total_time": 100.0, "total_memory": 8 * GIB, "used_memory": 2 * GIB}
    node |= {"gpu_total_memory": {"3": 80 * GIB}, "gpu_used_memory": {"3": 20 * GIB}}
    node["gpu_utilization"] = {"3": 61.5}
    value = packed({"gpus": 2, "total_time": 100, "nodes": {"n\x1b[2J": node}})
    report = report_of(value, node_count=2)
    used = report.efficiency
    figures = [used.gpu_util_pct, used.gpu_memory_pct, used.cpu_pct, used.memory_pct]
    assert figures == by_reportseff(value) == [61.5, 25, 25, 25]
    assert (report.energy_j, report.complete, admin_comment.ours(value)) == (None, False, None)
    text = "\n".join(page(report))
    assert ("Jobstats wrote" in text, "only 1 of the job's 2" in text) == (True, True)
    assert "\x1b[2J" not in text
    assert [*map(admin_comment.decode, ("", "Ticket 7", "JS1:Short", "JS1:None"))] == [None] * 4


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (packed(b" " * 40_000_000), "unpacks to over"),
        (value_of(a=NodeFigures([gpu()]))[:-24], "cut"),
        (value_of(a=NodeFigures([gpu(util_pct=700)])), "util_pct is impossible"),
        (value_of(a=NodeFigures([gpu(energy_j=-1)])), "energy_j is impossible"),
        (packed(b"[" * 100_000), "recursion|Expecting"),
        (packed([]), "not a JSON object"),
        (packed({"nodes": 3}), "no nodes"),
        (packed({"nodes": {"a": {"cpus": 10**400}}}), "too large"),
        (packed({"gpuhooks": {"nodes": {"a": {"cpus": "4"}}}}), "wrong type"),
        (packed({"gpuhooks": {"format": 2}}), "newer gpuhooks"),
        ("JS1:é", "ASCII"),
    ],
    ids=range(11),
)
def test_a_damaged_value_is_refused_with_its_cause_and_is_not_ours_to_replace(value, cause):
    with pytest.raises(Undecodable, match=cause):
        admin_comment.decode(value)
    assert admin_comment.ours(value) is None


def test_format_1_opens():
    report = report_of((CHECKOUT / "tests/data/admin-comment-1.txt").read_text().strip())
    assert (report.nodes, report.simulated, report.complete) == (["n1", "n2"], True, True)
    assert report.energy_j == pytest.approx(sum(gpu.energy_j for gpu in report.gpus))
    assert report.efficiency.gpu_util_pct > 0
