"""Realistic jobs, each with the findings that it must get. It must get no other."""

import pytest

from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import quiet, suspension
from gpuhooks.records.ledger import entry_for
from support.shapes import Shape, Stage, as_of_0_1, play

CLEAR = "clear"  # no finding, and an all-clear
SILENT = "silent"  # no finding, and no all-clear either


def train(seconds, util=95):
    return Stage(seconds, util, cpus=4, busiest=1)


def on_cpu(seconds, cpus=1, mib=30720):
    return Stage(seconds, cpus=cpus, busiest=1, mib=mib)


def wait(seconds, mib=30720):
    return Stage(seconds, mib=mib)


def four(util, mib=30720):
    return Shape([Stage(600, util, cpus=4, busiest=1, mib=mib)], 60, gpus=4)


def mig(model):
    return Shape([Stage(600)], 60, model=f"{model}:3g.40gb", slice_work="matmul")


VIDEO = Stage(600, 4, cpus=1, busiest=1, mib=900, more={"video_util": 90})

# A finding is its kind, with a "?" if it is only a note, and words that it must have.
HEALTHY = {
    "steady training": (Shape([on_cpu(60, mib=0), train(1200)], 60), CLEAR),
    "four ranks": (four((95, 92, 97, 90)), CLEAR),
    "checkpoints": (Shape([train(1080), wait(120)] * 2 + [train(360)], 120), CLEAR),
    "frequent checkpoints": (Shape([train(150), on_cpu(30)] * 4, 30), SILENT),
    "evaluation at low use": (Shape([train(480), train(120, 20)] * 2, 120), CLEAR),
    "four minutes of start-up": (Shape([on_cpu(240), train(120)], 30), SILENT),
    "a large model loads for ten minutes": (Shape([on_cpu(600), train(6000)], 600), CLEAR),
    "a short job": (Shape([on_cpu(15, mib=0), train(10), on_cpu(10)], 5), SILENT),
    "results are saved at the end": (Shape([train(900), on_cpu(60)], 60), CLEAR),
    "video transcoding": (Shape([VIDEO], 60), CLEAR),
    "a shard at low use": (Shape([Stage(600, 8, mib=2000)], 60, job={"shards": "1"}), SILENT),
    "a tenth of a GPU under MPS": (
        Shape([Stage(600, 100, mib=2000, more={"sm": 9})], 60, job={"mps_pct": 10}),
        CLEAR,
    ),
    "a MIG slice": (mig("h100"), CLEAR),
    "a MIG slice, whose work the driver can't tell": (mig("a100"), SILENT),
    "suspended for an hour": (
        Shape([train(1200), wait(3600), train(1200)], 600, suspended_s=3600),
        CLEAR,
    ),
    "gang-scheduled": (Shape([train(30), wait(30)] * 6, 30, suspended_s=180), CLEAR),
    "still starting": (Shape([on_cpu(120)], 30, state=None), {"holding?": "no work was done"}),
}
WASTEFUL = {
    "10 s of work in every 60": (
        Shape([train(10), wait(50)] * 4),
        {"holding": "paused again and again, holding memory (83 % of the time|find what it waits"},
    ),
    "8 s of work in every 40": (
        Shape([train(8), wait(32)] * 3 + [wait(8)], 8),
        {"holding": "paused again and again|find what it waits for"},
    ),
    "pauses in which all the CPUs work": (
        Shape([train(20), on_cpu(40, cpus=2)] * 4, 20, cpus=2),
        {"holding": "paused again|ask for more CPUs"},
    ),
    "pauses in which one process works": (
        Shape([train(120), on_cpu(60)] * 6, 60),
        {"holding": "33 % of the time|while the GPU computes"},
    ),
    "four GPUs at 3 %, holding 72 GB": (
        Shape([Stage(600, 3, mib=72000)], 60, gpus=4),
        {"low-use": "n1:0, n1:1, n1:2, n1:3: did little work (3 % busy"},
    ),
    "input from a slow disk": (Shape([Stage(600, 20, cpus=0.5)], 60), {"low-use": "20 % busy"}),
    "a small model": (Shape([Stage(600, 15, mib=2000)], 60), {"oversized": "smaller GPU"}),
    "six loaders on one core": (
        Shape([Stage(300, 20, cpus=1, busiest=0.17, mib=2000)], 30, cpus=1),
        {"cpu-bound": "its one CPU full|ask for more CPUs"},
    ),
    "six loaders on a core that another job has too": (
        Shape([Stage(300, 20, cpus=0.5, busiest=0.08)], 30, cpus=1, queued=6),
        {"cpu-bound": "queued for a CPU|ask for more CPUs"},
    ),
    "six loaders bound to one core of sixteen": (
        Shape([Stage(300, 20, cpus=1, busiest=0.17)], 30, cpus=16, queued=6),
        {"cpu-bound": "queued for a CPU|check the binding"},
    ),
    "one loader, and CPUs to spare": (
        Shape([Stage(300, 20, cpus=1.2, busiest=1)], 30, cpus=16),
        {"cpu-bound": "about 1 of its 16 CPUs busy, so more would not help"},
    ),
    "starved for seconds at a time": (
        Shape([Stage(5, 90, 2, 0.3), Stage(5, 0, 2, 0.3), Stage(5, 30, 2, 0.3)] * 4, 5, cpus=2),
        {"cpu-bound": "all its 2 CPUs full"},
    ),
    "65 s of CPU work at the end": (
        Shape([train(65), on_cpu(65)], 13),
        {"holding?": "went quiet|its CPUs went on working"},
    ),
    "an hour of CPU work at the end": (
        Shape([train(3600), on_cpu(3600, mib=0)], 600),
        {"idle": "went quiet|in a job without a GPU"},
    ),
    "a hang until the time limit": (
        Shape([train(1800), wait(3600)], 600, state="TIMEOUT"),
        {"holding": "went quiet|look for a hang"},
    ),
    "a rank spins until it is cancelled": (
        Shape([train(1800), on_cpu(3600)], 600, state="CANCELLED"),
        {"holding": "went quiet|spins as it waits"},
    ),
    "a forgotten notebook": (
        Shape([train(600), wait(7200)], 600, state=None),
        {"holding": "forgotten session"},
    ),
    "data is prepared for 40 minutes": (
        Shape([on_cpu(2400, 8, mib=0), train(3600)], 600),
        {"idle": "waited long for its first work|prepare data"},
    ),
    "a program built without CUDA": (
        Shape([on_cpu(600, 8, mib=0)], 60),
        {"idle": "no work was seen|check that the program computes on the GPU"},
    ),
    "one GPU of four": (
        four((95, 0, 0, 0), (30720, 0, 0, 0)),
        {"idle": "n1:1, n1:2, n1:3: next to no work, as the job used only 1 of 4 GPUs"},
    ),
    "one GPU of four, with a context on each": (
        Shape([Stage(10, 5, mib=500), Stage(100, (95, 0, 0, 0), mib=500)], gpus=4),
        {"holding": "used only 1 of 4 GPUs|start a task on each"},
    ),
    "one GPU of four has a lighter role": (
        four((95, 95, 95, 20), (60000, 60000, 60000, 4000)),
        {"uneven?": "n1:3: was about 20 % busy|lighter role"},
    ),
    "one GPU of four has next to no role": (four((95, 95, 95, 3)), {"uneven": "under a tenth"}),
    "one rank has most of the work": (four((100, 55, 55, 55)), {"straggler": "n1:0: |unevenly"}),
    "a kernel of one thread": (
        Shape([Stage(600, 99, more={"sm": 0.8})], 60),
        {"shallow": "nearly empty"},
    ),
}  # fmt: skip
SHAPES = {**HEALTHY, **WASTEFUL}
# A record before 0.4 has neither the video engines' use nor the CPUs' use over time.
OLD = {
    "six loaders on a core that another job has too": {"low-use"},
    "six loaders bound to one core of sixteen": {"low-use"},
    "video transcoding": {"oversized"},
    "65 s of CPU work at the end": {"holding"},
    "starved for seconds at a time": set(),
}


def kinds(report):
    return {found.kind + "?" * (found.severity == "note"): found for found in report.findings}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_gets_its_findings_and_no_other(tmp_path, name):
    shape, expected = SHAPES[name]
    summary = play(shape, tmp_path)
    report = report_without_marks(Run([summary]))
    found, must = kinds(report), {} if expected in (CLEAR, SILENT) else expected
    assert (set(found), report.all_clear) == (set(must), expected == CLEAR)
    for kind, words in must.items():
        said = f"{found[kind].message} {found[kind].advice}"
        assert [part for part in words.split("|") if part not in said] == [], said
        assert shape.state != "COMPLETED" or "hang" not in said

    old = report_without_marks(Run([as_of_0_1(summary)]))
    assert set(kinds(old)) == OLD.get(name, set(must))
    assert expected == CLEAR or not old.all_clear

    for seen in suspension.as_billed(summary, summary.slurm).totals.gpus.values():
        parts = vars(quiet.split(seen)).values()
        assert (sum(parts), min(parts) >= 0) == (pytest.approx(seen.measured_s), True)


def test_the_finding_the_report_and_the_ledger_count_the_same_quiet_time(tmp_path):
    stages = [wait(20), *[train(10, 50), wait(50)] * 3, train(10, 50), wait(30)]
    summary = play(Shape(stages), tmp_path)
    (seen,), (gpu,) = summary.totals.gpus.values(), summary.gpus
    report = report_without_marks(Run([summary]))
    assert [found.duration_s for found in report.findings] == [200]
    assert entry_for(summary)["wasted_s"] == 200
    assert report.efficiency.quiet_pct == pytest.approx(100 * 200 / 240, abs=0.1)
    assert quiet.split(seen) == quiet.TimeSplit(20, 40, 150, 30)
    assert quiet.unused_s(gpu, seen, 1) == pytest.approx(220, abs=1)
    drawn = [0 if stage.util else 100 for stage in stages for _ in range(stage.seconds // 10)]
    for its in (summary, as_of_0_1(summary)):
        assert quiet.series(*its.totals.gpus.values()).means() == [None, *drawn]


@pytest.mark.parametrize(
    ("stage", "weight", "unused_s"),
    [(Stage(100, 3), 1, 97), (Stage(100, 10), 0.25, 15), (Stage(100, 60), 0.25, 0), (VIDEO, 1, 60)],
)
def test_unused_time_is_what_the_job_left_of_its_part(tmp_path, stage, weight, unused_s):
    summary = play(Shape([stage], stage.seconds / 4), tmp_path)
    unused = quiet.unused_s(*summary.gpus, *summary.totals.gpus.values(), weight)
    assert unused == pytest.approx(unused_s)


def test_a_job_that_was_mostly_unseen_gets_no_all_clear(tmp_path):
    summary = play(Shape([train(300)], 60), tmp_path)
    assert report_without_marks(Run([summary])).all_clear
    summary.duration_s = summary.slurm.elapsed_s = 3000
    report = report_without_marks(Run([summary]))
    assert (set(kinds(report)), report.all_clear) == ({"gap?"}, False)


def test_the_gpus_of_all_the_nodes_are_counted_together(tmp_path):
    first = play(Shape([train(300)], 100, gpus=2), tmp_path / "first")
    second = play(Shape([wait(300, mib=0)], 100, gpus=2), tmp_path / "second")
    second.node, second.slurm = "n2", None
    (found,) = report_without_marks(Run([first, second])).findings
    assert (found.gpus, "used only 2 of 4 GPUs" in found.message) == (["n2:0", "n2:1"], True)
