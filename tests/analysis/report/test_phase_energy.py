"""Phases of the real H100's recording, against its counter at ten readings a second."""

import functools
import itertools
import os
import random
import re
import statistics
from pathlib import Path

import pytest

from gpuhooks.analysis.report import phase_energy
from gpuhooks.analysis.report.job import build_report
from gpuhooks.analysis.report.power_shape import interpolate
from gpuhooks.analysis.report.run import Run
from gpuhooks.hardware.readings import Reading
from gpuhooks.node.capture import tally
from gpuhooks.node.control import drop
from gpuhooks.records import energy, marks, rows, store
from gpuhooks.records.gpu_totals import GpuTotals
from gpuhooks.records.summary import COMPLETE, RUNNING, GpuRecord, Summary
from gpuhooks.records.thinning import Thinner
from gpuhooks.records.totals import Totals
from gpuhooks.system import files
from support.depth import IS_LONG
from support.replay import Replay, trace
from support.study import START, cli, cli_json, write_node

TRIALS = 60 if IS_LONG else 8


class Recording:
    """What the driver answers at any moment. The counter moves only with each row."""

    def __init__(self, recorded):
        self.rows = recorded
        self.times = [float(r["unix_time"]) - float(recorded[0]["unix_time"]) for r in recorded]
        self.counters = [int(row["energy_mj"]) for row in recorded]
        self.length_s = self.times[-1]

    def row(self, time):
        return self.rows[int(interpolate(self.times, range(len(self.times)), time))]

    def counter_mj(self, time):
        return int(self.row(time)["energy_mj"])

    def true_j(self, start, end):
        low, high = (interpolate(self.times, self.counters, time) for time in (start, end))
        return (high - low) / 1000

    def phases(self):
        named = itertools.groupby(zip(self.times, self.rows), lambda pair: pair[1]["phase"])
        spans = [(its[0][0], its[-1][0]) for its in (list(its) for _, its in named)]
        return [(start, end) for start, end in spans if end - start > 5]


@functools.cache
def h100():
    return Recording(trace())


def record(folder, recording, first_s, interval_s=1, column="power_mw", lost=(0, 0), **options):
    """A node's record, with the counter in a row every minute. Return its summary."""
    name, ahead_s = options.get("node", "n1"), options.get("ahead_s", 0)
    gpu, seen = GpuRecord("GPU-1", "GPU", 0, power_default_w=700), GpuTotals()
    seen.power_is_mean = column == "power_mw"
    has_counter = options.get("has_counter", True)
    if has_counter:
        gpu.energy_start_mj, gpu.energy_end_mj = recording.counters[0], recording.counters[-1]
    summary = Summary(1, "7", 0, name, 0, 0, "root", START + ahead_s, 0, interval_s=interval_s)
    summary.gpus, summary.state, summary.duration_s = [gpu], COMPLETE, recording.length_s
    folder.mkdir()
    lines, ticks = [rows.FORMAT_LINE, ",".join(rows.COLUMNS[rows.SAMPLES]) + "\n"], []
    for tick in range(int((recording.length_s - first_s) / interval_s) + 1):
        time = round(first_s + tick * interval_s, 3)
        if lost[0] < time < lost[1]:
            continue
        row = recording.row(time)
        values = {"power_w": int(row[column]) / 1000, "util_pct": int(row["gpu_util"])}
        reading = Reading({**values, "sm_clock_mhz": int(row["sm_mhz"])})
        if has_counter and tick % round(60 / interval_s) == 0:
            reading.energy_mj = int(row["energy_mj"])
        tally.add_reading(seen, gpu, reading, time, interval_s, None)
        ticks.append((time, reading.values, None))
        if tick % options.get("stride", 1) == 0 or reading.energy_mj:
            cells = rows.sample_cells(gpu.uuid, reading.values, reading.energy_mj)
            lines.append(f"{START + ahead_s + time:.3f},{time},{cells}\n")
    tally.add_values(seen, ticks, interval_s)
    if options.get("has_rows", True):
        (folder / rows.SAMPLES).write_text("".join(lines))
    energy.add_totals(summary, Totals(1, recording.length_s, {gpu.uuid: seen}))
    return summary


def mark(folder, spans, counter_mj=None):
    """Each span is a phase of its own."""
    made = [
        marks.Mark(1, kind, time, 1, str(number))
        for number, span in enumerate(spans)
        for kind, time in zip((marks.START, marks.STOP), span)
    ]
    for each in made if counter_mj else ():
        each.counters_mj = {"GPU-1": counter_mj(each.elapsed_s)}
    marks.append(str(folder), made, files.Readers(os.getuid()))


def report_of(folder, *nodes):
    folders = {node.node: str(folder / node.node) for node in nodes}
    return build_report(Run(list(nodes), folders))


def trials(folder, is_marking=False, offset_s=0.01, **options):
    """For each phase: its error in truth and as stated, both as parts of its energy.

    On another node, the marks come from one that has no GPU, and whose clock differs.
    """
    recording, found = h100(), []
    for seed in range(TRIALS):
        chance = random.Random(seed)
        # Marks fall where the work changes, and anywhere else.
        spans = [
            (a + chance.uniform(-0.1, 0.1), b + chance.uniform(0, 0.2))
            for a, b in recording.phases()
        ]
        for _ in range(24):
            start = chance.uniform(0, recording.length_s - 5)
            spans.append((start, min(recording.length_s, start + chance.uniform(5, 30))))
        (its := folder / str(seed)).mkdir()
        first_s = chance.uniform(0, min(1, options.get("interval_s", 1)))
        if is_marking:
            nodes = [record(its / "n1", recording, first_s, **options)]
            mark(its / "n1", spans, recording.counter_mj)
        else:
            ahead_s = chance.uniform(-offset_s, offset_s)
            other = record(its / "n2", recording, first_s, node="n2", ahead_s=ahead_s, **options)
            head = Summary(1, "7", 0, "n1", 0, 0, "root", START, 0, state=COMPLETE)
            head.duration_s, nodes = recording.length_s, [head, other]
            (its / "n1").mkdir()
            mark(its / "n1", spans)
        for phase in sorted(report_of(its, *nodes).phases, key=lambda phase: int(phase.name)):
            true_j = recording.true_j(*spans[int(phase.name)])
            assert phase.energy_estimate == (phase.energy_error_j > 0.02 * phase.energy_j + 0.001)
            if is_marking:
                start, end = map(recording.counter_mj, spans[int(phase.name)])
                assert phase.energy_j == pytest.approx((end - start) / 1000, rel=0.001)
            found.append((abs(phase.energy_j - true_j) / true_j, phase.energy_error_j / true_j))
    return found


def judge(found):
    """How often the stated error covers the truth, and its usual size."""
    covered = statistics.fmean(real <= stated for real, stated in found)
    return covered, statistics.median(stated for _, stated in found)


@pytest.mark.parametrize("options", [{}, {"stride": 16}, {"has_rows": False}], ids=str)
def test_on_the_marking_node_a_phase_of_five_seconds_is_the_counters(tmp_path, options):
    found = trials(tmp_path, is_marking=True, **options)
    covered, usual = judge(found)
    assert covered >= 0.95
    assert usual < 0.02
    # The recording's own six, also against a counter that would move without pause.
    assert max(real for at, (real, _) in enumerate(found) if at % 30 < 6) < 0.025


@pytest.mark.parametrize(
    ("options", "usual_limit"),
    [
        ({}, 0.025),
        ({"interval_s": 0.2}, 0.025),
        ({"column": "power_instant_mw"}, 0.25),  # as an A100 gives it
        ({"interval_s": 5}, 0.6),
        ({"offset_s": 2}, 0.1),
        ({"stride": 4}, 0.6),
        ({"lost": (30, 55)}, 0.15),
        ({"has_counter": False}, 0.08),
        ({"has_rows": False}, 0.6),
    ],
    ids=str,
)
def test_on_another_node_the_stated_error_covers_the_truth(tmp_path, options, usual_limit):
    covered, usual = judge(trials(tmp_path, **options))
    assert covered >= 0.95
    assert usual < usual_limit


def made_up(*parts):
    """A recording of an H100 that draws each part's watts for its seconds."""
    watts = [level for seconds, level in parts for _ in range(round(10 * seconds))]
    sums = [0, *itertools.accumulate(watts)]
    return Recording([
        {
            "unix_time": at / 10, "energy_mj": 100 * total, "sm_mhz": 1980,
            "power_mw": 1000 * statistics.fmean(watts[max(0, at - 10) : at or 1]),
            "gpu_util": 100 * (watts[max(0, at - 1)] > 200),
        }
        for at, total in enumerate(sums)
    ])  # fmt: skip


@pytest.mark.parametrize("has_readings", [True, False])
def test_a_short_pause_and_short_work(tmp_path, has_readings):
    """Without readings, this is another node, or a record of 0.3."""
    recording = made_up((10, 700), (2.3, 137), (10, 700), (10, 137), (5, 700), (10, 137))
    for tenth in range(10):
        (folder := tmp_path / str(tenth)).mkdir()
        node = record(folder / "n1", recording, tenth / 10 + 0.001)
        spans = [(10.001, 12.301), (32.301, 37.301)]
        mark(folder / "n1", spans, recording.counter_mj if has_readings else None)
        pause, work = report_of(folder, node).phases
        assert (pause.energy_j, work.energy_j) == pytest.approx((2.3 * 137, 5 * 700), rel=0.01)
        assert pause.energy_estimate  # The counter may give it 0.1 s of the work before it.
        assert 0 < work.energy_error_j <= (0.02 if has_readings else 0.08) * 3500


def test_a_record_of_the_first_version_does_not_say_that_the_power_lags(tmp_path):
    node = record(tmp_path / "n1", made_up((10, 137), (5, 700), (10, 137)), 0.501)
    node.gpus[0].name, node.totals.gpus["GPU-1"].power_is_mean = "NVIDIA H100 80GB HBM3", False
    mark(tmp_path / "n1", [(10, 15)])
    assert report_of(tmp_path, node).phases[0].energy_j == pytest.approx(3500, rel=0.01)


@pytest.mark.parametrize(
    "wrong_mj",
    [lambda mj: 0, lambda mj: mj + 5 * 10**6, lambda mj: 2**62, lambda mj: h100().counter_mj(20)],
    ids=["zero", "too much", "huge", "stuck"],
)
def test_readings_that_the_record_rules_out_change_nothing(tmp_path, wrong_mj):
    node = record(tmp_path / "n1", h100(), 0.3)
    mark(tmp_path / "n1", [(30, 38)], lambda time: wrong_mj(h100().counter_mj(time)))
    report = report_of(tmp_path, node)
    assert report.phases[0].energy_j == pytest.approx(h100().true_j(30, 38), rel=0.025)
    assert "that its record rules out" in report.mark_problems[0]
    assert report.energy_j == pytest.approx(33_073, abs=1)


def test_a_phase_that_has_just_ended_is_ahead_of_the_totals_and_the_rows(tmp_path):
    node = record(tmp_path / "n1", Recording(h100().rows[:280]), 0.3)
    node.state, node.gpus[0].energy_end_mj = RUNNING, None
    energy.add_totals(node, None)
    mark(tmp_path / "n1", [(27, 33)], h100().counter_mj)
    (phase,) = report_of(tmp_path, node).phases
    assert phase.energy_j == pytest.approx(h100().true_j(27, 33), rel=0.02)
    assert not phase.energy_estimate


def test_a_shared_gpu_may_have_had_any_of_the_jobs_energy_in_a_phase(tmp_path):
    """The job works for the first half, and another for the second."""
    node = record(tmp_path / "n1", made_up((40, 500)), 0.3)
    node.gpus[0].energy.scope, node.gpus[0].energy.joules = "share", 10_000
    mark(tmp_path / "n1", [(0, 20), (20, 40)])
    for phase, true_j in zip(report_of(tmp_path, node).phases, (10_000, 0)):
        assert phase.energy_estimate
        assert abs(phase.energy_j - true_j) <= phase.energy_error_j


@pytest.mark.parametrize("has_readings", [True, False])
def test_a_long_jobs_phases_are_those_of_all_its_rows(tmp_path, monkeypatch, has_readings):
    monkeypatch.setattr(phase_energy, "ALL_ROWS", 100)
    recording = made_up((1500, 400), (5, 700), (1500, 137), (300, 600), (700, 300))
    node = record(tmp_path / "n1", recording, 0.301)
    rows.compress(str(tmp_path / "n1"), files.Readers(os.getuid()))
    spans = [(1500.001, 1505.001), (1505.001, 3305.001)]
    mark(tmp_path / "n1", spans, recording.counter_mj if has_readings else None)
    run = Run([node], {"n1": str(tmp_path / "n1")})
    for quick, exact, span in zip(*(build_report(run, e).phases for e in (False, True)), spans):
        assert quick.energy_j == pytest.approx(recording.true_j(*span), rel=0.005)
        assert quick.energy_error_j == pytest.approx(exact.energy_error_j, rel=0.05)
    assert len(list(rows.read(run.folders["n1"], rows.SAMPLES, near=spans[:1]))) < 2000


@pytest.mark.parametrize("most_work", [0, 100], ids=["together", "each from its totals"])
def test_nodes_for_which_there_is_no_time_are_estimated(tmp_path, monkeypatch, most_work):
    """The one that works as the first does is taken to have its phases."""
    monkeypatch.setattr(phase_energy, "MAX_WORK", most_work)
    other = made_up((50, 200), (63.3, 600))
    names = {"n1": h100(), "n2": h100(), "n3": other}
    nodes = [record(tmp_path / name, its, 0.3, node=name) for name, its in names.items()]
    mark(tmp_path / "n2", h100().phases(), h100().counter_mj)
    for phase, span in zip(report_of(tmp_path, *nodes[:2]).phases, h100().phases()):
        assert phase.energy_j == pytest.approx(2 * h100().true_j(*span), rel=0.01)
        assert 0.025 < phase.energy_error_j / phase.energy_j < 0.05
    for phase, span in zip(report_of(tmp_path, *nodes).phases, h100().phases()):
        true_j = 2 * h100().true_j(*span) + other.true_j(*span)
        assert phase.energy_j == pytest.approx(true_j, rel=0.02)
        assert abs(phase.energy_j - true_j) < phase.energy_error_j


@pytest.mark.parametrize("has_counter", [True, False])
@pytest.mark.parametrize("spacing_s", [4, 128])
def test_the_errors_of_phases_hold_once_rows_are_thinned(tmp_path, has_counter, spacing_s):
    """Each spike is kept as a peak, and must not be taken for the power of its whole window."""
    chance, levels = random.Random(spacing_s), []
    for watts in (150, 400, 250, 150):
        for _ in range(12):
            levels += [(chance.uniform(2, 6) * spacing_s, watts), (1.5, 700)]
    recording = made_up(*levels)
    node = record(folder := tmp_path / "n1", recording, 0.3, has_counter=has_counter)
    thinner = Thinner(rows.COLUMNS[rows.SAMPLES], spacing_s)
    lines = (folder / rows.SAMPLES).read_bytes().splitlines(keepends=True)
    (folder / rows.SAMPLES).write_bytes(b"".join([*lines[:2], thinner.add(lines), thinner.flush()]))
    node.totals.row_spacing_s[rows.SAMPLES] = spacing_s
    spans = [sorted(chance.uniform(0, recording.length_s) for _ in "ab") for _ in range(40)]
    mark(folder, spans)
    found = sorted(report_of(tmp_path, node).phases, key=lambda phase: int(phase.name))
    true = [recording.true_j(*span) for span in spans]
    assert sum(abs(p.energy_j - j) <= p.energy_error_j for p, j in zip(found, true)) >= 38
    assert sum(phase.energy_j for phase in found) == pytest.approx(sum(true), rel=0.12)


def test_a_report_in_the_job_can_have_the_totals_saved(tmp_path):
    with Replay(tmp_path) as node:
        claim = node.start(7)
        node.run(41)
        assert store.load_totals(claim.record).elapsed_s < 41
        (asked := Path(node.layout.drop, claim.id, drop.REFRESH)).touch()
        node.run(1)
        assert (store.load_totals(claim.record).elapsed_s, asked.exists()) == (42, False)


def append(folder, *made):
    marks.append(str(folder), made, files.Readers(os.getuid()))


def test_amounts_add_up_and_rates_do_not(tmp_path):
    folder = write_node(7, [100] * 20 + [500] * 131)
    for epoch, rank in itertools.product(range(12), (1, 2)):
        work = {"images/s": 1500, "images": 7500}
        append(folder, marks.Mark(1, "start", 25 + 10 * epoch, rank, "epoch"))
        append(folder, marks.Mark(1, "stop", 34.9 + 10 * epoch, rank, "epoch", work))
    for start, end, gflops in ((30, 31, 6420), (40, 49, 9420)):
        append(folder, marks.Mark(1, "start", start, 1, "solve"))
        append(folder, marks.Mark(1, "stop", end, 1, "solve", {"gflops": gflops}))
    report = cli_json("report", 7)
    epoch, solve = (phase["metrics"] for phase in report["phases"])
    rate = {"value": 1500, "marks": 24, "per_joule": None, "per_watt": 3, "kind": "rate"}
    assert epoch["images/s"] == pytest.approx(rate) == report["metrics"]["images/s"]
    assert (epoch["images"]["value"], epoch["images"]["per_watt"]) == (180_000, None)
    assert epoch["images"]["per_joule"] == pytest.approx(180_000 / (12 * 9.9 * 500))
    assert (solve["gflops"]["value"], solve["gflops"]["per_joule"]) == (9120, None)
    page = cli("report", 7).stdout
    assert re.search(r"gflops +solve +9120 +18.24 per watt\n", page)
    cli("report", 7, "--html", tmp_path / "page.html")
    assert "18.24 per watt" in (tmp_path / "page.html").read_text()


def test_folded_marks_count_as_the_spans_that_they_stand_for():
    """Of every ten seconds, five are the phase. Only n1 has folded, and read its counter."""
    watts, both = ([500] * 5 + [100] * 5) * 12 + [500], {"nodelist": "n[1-2]", "node_count": 2}
    folder = write_node(7, watts, **both)
    fold = marks.Fold(95, 10, 50, {"GPU-1": 23 * 10**6}, {"GPU-1": 50}, {"n": 10, "n/s": 10})
    append(folder, marks.Mark(1, marks.FOLD, 0, 0, "step", {"n": 70, "n/s": 20}, fold=fold))
    append(folder, marks.Mark(1, "start", 100, 1, "step"))
    append(folder, marks.Mark(1, "stop", 105, 1, "step", {"n": 7, "n/s": 13}))
    (alone,) = cli_json("report", 7)["phases"]
    assert (alone["times"], alone["duration_s"], alone["energy_j"]) == (11, 55, 11 * 2300)
    assert [metric["value"] for metric in alone["metrics"].values()] == [77, 3]
    other = write_node(7, watts, node="n2", **both)
    append(other, marks.Mark(1, "start", 90, 1, "step"), marks.Mark(1, "stop", 95, 1, "step"))
    (phase,) = cli_json("report", 7)["phases"]
    assert (phase["times"], phase["duration_s"]) == (11, 55)
    assert abs(phase["energy_j"] - 22 * 2300) < phase["energy_error_j"]
