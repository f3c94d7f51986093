"""Phases of the real H100's recording, against its counter at ten readings a second."""

import functools
import itertools
import os
import random
import statistics

import pytest

from gpuhooks.analysis.report.job import build_report
from gpuhooks.analysis.report.power_shape import interpolate
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import energy, marks, rows
from gpuhooks.records.gpu_totals import GpuTotals
from gpuhooks.records.summary import COMPLETE, GpuRecord, Summary
from gpuhooks.records.totals import Totals
from gpuhooks.hardware.readings import Reading
from gpuhooks.node.capture import tally
from gpuhooks.system import files
from support.depth import IS_LONG
from support.replay import trace
from support.study import START

TRIALS = int(os.environ.get("TRIALS", 40 if IS_LONG else 8))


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
        spans = [(a + chance.uniform(-0.1, 0.1), b + chance.uniform(0, 0.2)) for a, b in recording.phases()]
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
        for phase in report_of(its, *nodes).phases:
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
    real, stated = (sorted(each) for each in zip(*found))
    print(f"n={len(found)} covered {covered:.1%}; real median {statistics.median(real):.2%} max {real[-1]:.1%}; stated median {statistics.median(stated):.2%} p90 {stated[len(stated)*9//10]:.1%}")  # DEBUG
    return covered, statistics.median(stated for _, stated in found)


@pytest.mark.parametrize("options", [{}, {"stride": 16}, {"has_rows": False}], ids=str)
def test_on_the_marking_node_a_phase_of_five_seconds_is_the_counters(tmp_path, options):
    found = trials(tmp_path, is_marking=True, **options)
    covered, usual = judge(found)
    assert covered >= 0.95
    assert usual < 0.02


@pytest.mark.parametrize(
    ("options", "usual_limit"),
    [
        ({}, 0.04),
        ({"interval_s": 0.2}, 0.04),
        ({"column": "power_instant_mw"}, 0.2),  # as an A100 gives it
        ({"interval_s": 5}, 0.6),
        ({"offset_s": 2}, 0.2),
        ({"stride": 4}, 0.6),
        ({"lost": (30, 55)}, 0.4),
        ({"has_counter": False}, 0.08),
        ({"has_rows": False}, 0.6),
    ],
    ids=str,
)
def test_on_another_node_the_stated_error_covers_the_truth(tmp_path, options, usual_limit):
    covered, usual = judge(trials(tmp_path, **options))
    assert covered >= 0.95
    assert usual < usual_limit
