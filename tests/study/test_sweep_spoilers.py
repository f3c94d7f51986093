"""Runs that would fool a sweep: those that it leaves out, and those that it warns of."""

import random
import shutil
from pathlib import Path

import pytest

from gpuhooks.records import sweep
from gpuhooks.records.gpu_totals import Limit, Stat
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import BASELINE, HAND, JOB, Applied, InForce, Setting
from gpuhooks.records.sweep import WARM_UP, Point, Sweep, Trial
from gpuhooks.study.sweep.intervals import change_interval
from support.depth import IS_LONG
from support.study import FIXTURES, START, cli, cli_json, completed, write_node

REPORT = ("sweep", "report", ".")
DEFAULT = Point(unlocked=True)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def study_of(*runs):
    """Each is a setting, its watts for ten seconds, and what else its record has."""
    trials = []
    for job, (point, watts, fields) in enumerate(runs, 1):
        point = point if isinstance(point, Point) else Point(point)
        fields = {"late_s": 200 * job, "clock": point.clock_mhz or 1410, **fields}
        trials.append(Trial(point, fields.pop("repeat", job), str(job), START, sweep.DONE))
        write_node(job, [watts] * (fields.pop("seconds", 10) + 1), **fields)
    sweep.save(".", Sweep(sweep.FORMAT, ["job.sh"], None, "slurm", [], 1, trials))
    return cli_json(*REPORT)


def doubts(study):
    return [text for text in study["warnings"] if "edge" not in text and "overlaps" not in text]


def locked(*clocks, by=JOB):
    entries = [InForce(at, by, mhz, mhz, sources={"clock": by}) for at, mhz in enumerate(clocks)]
    return {"of_gpu": {"timeline": entries}}


def limited(watts, capped):
    seen = {"limits": [Limit(0, watts)], "throttled": {"power cap": capped}}
    return {"of_gpu": {"power_default_w": 400}, "seen": seen}


SPOILED = {
    "ended by Slurm: TIMEOUT": {"slurm": completed(state="TIMEOUT")},
    "it was requeued, and no later": {"slurm": SlurmFacts(state="REQUEUED")},
    "it was requeued": {"attempt": 1},
    "a step failed": {"slurm": completed(steps_failed=True)},
    "it was suspended for 4": {"slurm": completed(suspended_s=4)},
    "Slurm has not said how it ended": {"slurm": None},
    "Slurm has not said": {"slurm": SlurmFacts(name="job.sh")},
    "throttled: n1:0: heat in 1 of 11 samples": {"seen": {"throttled": {"heat": 1}}},
    "throttled: n1:0: hardware slowdown in 2": {"seen": {"throttled": {"hardware slowdown": 2}}},
    "shared: n1:0": {"seen": {"part": Stat(10, 11, 1)}},
    "shared: n1:0: another job": {"of_gpu": {"jobs_at_start": 2}},
    "its power limit was held down to 250 W": limited(250, capped=3),
    "gpu-clock became 1200 MHz": {"clock": 1200},
    "gpu-clock was overruled by an admin": locked(600, by=HAND),
    "a clock was changed while it ran": locked(600, 900),
}
SOUND = [
    limited(400, capped=11),
    limited(250, capped=0),
    locked(900),
    {"seen": {"throttled": {"hardware slowdown": 1}}},
    {"clock": 885},
    {"slurm": None, "name": "job.sh"},  # as 0.1 and 0.2 wrote it
]


def test_no_spoiled_run_is_the_best_however_little_it_drew():
    study = study_of(
        *((600, 10, fields) for fields in SPOILED.values()),
        *((900, 100, fields) for fields in SOUND),
    )
    assert [len(run["reasons"]) for run in study["spoiled"]] == [1] * len(SPOILED)
    assert [run["reasons"][0][: len(why)] for run, why in zip(study["spoiled"], SPOILED)] == [
        *SPOILED
    ]
    assert (study["least_energy"]["clock_mhz"], study["runs"]) == (900, len(SOUND))
    assert [run["used"] for run in study["each_run"]].count(False) == len(SPOILED)
    assert "before version 0.3 don't say if a step failed: 1 run" in study["warnings"][-1]
    assert "add --retry" in cli(*REPORT).stdout


def test_an_unlocked_clock_is_the_reference_if_nothing_locked_it():
    study = study_of(
        (DEFAULT, 900, {"repeat": WARM_UP}),
        (DEFAULT, 50, locked(1005, by=BASELINE)),
        *((DEFAULT, watts, {}) for watts in (198, 200, 202)),
        *((1410, watts, {}) for watts in (149, 150, 151)),
    )
    (spoiled,) = study["spoiled"]
    assert spoiled["reasons"] == ["its clock was to be left alone, but was locked to 1005 MHz"]
    reference, least = study["reference"], study["least_energy"]
    assert (reference["setting"], reference["clock_mhz"]) == ("default", None)
    assert (reference["energy_j"], reference["energy_change_low_pct"]) == (2000, None)
    # SciPy's t for three degrees of freedom gives these.
    ends = least["energy_change_low_pct"], least["energy_change_high_pct"]
    assert ends == pytest.approx((-26.638, -23.325), abs=0.001)
    text = cli(*REPORT).stdout
    assert "25.0 % less energy and 0.0 % more time than at default" in text
    assert "95 % intervals: energy -26.6 to -23.3 %, time +0.0 to +0.0 %" in text


@pytest.mark.parametrize(("runs", "scatter"), [(2, 0.02), (3, 0.02), (3, 0.002), (8, 0.1)])
def test_the_interval_of_a_saving_covers_the_true_one(runs, scatter):
    rng, trials = random.Random(1), 20_000 if IS_LONG else 400
    covered = 0
    for _ in range(trials):
        low, high = change_interval(
            [rng.gauss(70, 70 * scatter) for _ in range(runs)],
            [rng.gauss(100, 2) for _ in range(runs)],
        )
        covered += low <= -30 <= high
    assert 0.93 < covered / trials <= (1 if runs == 2 else 0.99)


def on(index):
    return {"of_gpu": {"nvml_index": index}}


@pytest.mark.parametrize(
    ("low", "high", "warning"),
    [
        ([on(2)] * 2, [on(0)] * 2, "are confounded: 690 MHz ran only on n1:2, and 1230 MHz only"),
        ([{}] * 2, [{"node": "n2"}] * 2, "and 1230 MHz only on n2:0"),
        ([on(0), on(0), on(1)], [on(0), on(1), on(1)], "partly confounded: the runs had 2 sets"),
        ([on(0), on(1)], [on(1), on(0)], None),
        ([{"late_s": 0}, {}], [{"late_s": 5}, {}], "2 runs shared a node with another run"),
        ([{"late_s": 0}, {"late_s": 9.9}], [{}, {}], None),
        ([{"late_s": 0}, {"late_s": 5, "exit_code": 1}], [{}], "1 run shared a node"),
        ([{"late_s": 0}, {"late_s": 0, "node": "n2"}], [{}, {"node": "n2"}], None),
        ([{}], [{"of_gpu": {"name": "H100"}}], "different models of GPU: A100; H100"),
        ([limited(400, 0)], [limited(300, 0)], "power limit is not swept, but differed: 300 W; 4"),
    ],
)
def test_what_differs_besides_the_setting_is_a_warning(low, high, warning):
    study = study_of(*((690, 100, its) for its in low), *((1230, 200, its) for its in high))
    assert [warning in text for text in doubts(study)] == ([True] if warning else [])


def test_an_outlier_is_named_and_counted_and_wide_scatter_is_none():
    study = study_of(
        *((690, watts, {}) for watts in (100, 101, 60)),
        *((1230, watts, {}) for watts in (200, 201, 198)),
    )
    assert doubts(study) == [
        "job 3 is an outlier, and is counted: it took 40 % less energy than the median at 690 MHz"
    ]
    assert [run["job_id"] for run in study["each_run"] if run["outlier"] and run["used"]] == ["3"]
    Path("t.csv").write_text("clock_mhz,time_s,energy_j\n9,1,90\n9,1,100\n9,1,120\n5,1,1\n")
    assert doubts(cli_json("sweep", "report", "t.csv")) == []


def test_format_2():
    shutil.copy(FIXTURES.with_name("study-2") / sweep.FILE, ".")
    settings = {"mem_clock": Setting("1215", "option", Applied(1215, 1215))}
    for job in (7, 8):
        write_node(job, [100] * 11, late_s=20 * job, of_gpu={"settings": settings})
    study = cli_json(*REPORT)
    found = [(s["setting"], s["mem_clock_mhz"], s["runs"]) for s in study["settings"]]
    assert found == [("705 MHz, 1215 MHz memory", 1215, 0), ("default, 1215 MHz memory", 1215, 1)]
    assert (study["swept"], study["waiting"]) == (["clock_mhz", "mem_clock_mhz"], 1)


def test_a_run_whose_srun_never_started_is_spoiled():
    busy, idle = ({"seen": {"stats": {"util_pct": Stat(pct, 1, pct)}}} for pct in (90, 0))
    study = study_of((600, 50, idle), (600, 150, busy), (900, 100, busy))
    (spoiled,) = study["spoiled"]
    assert spoiled["reasons"] == ["its GPUs did no work, though those of other runs did"]
    assert study["least_energy"]["clock_mhz"] == 900


def worked(clock, seconds, busy_s=None):
    pct = 100 * (busy_s or seconds) / seconds
    stats = {"util_pct": Stat(pct, 1, 100), "sm_clock_mhz": Stat(clock, 1)}
    return clock, 100, {"seconds": seconds, "seen": {"stats": stats}}


@pytest.mark.parametrize(
    ("runs", "short"),
    [
        ([(600, 50), (600, 100), (600, 101), (900, 70), (900, 71), (900, 70)], ["1"]),
        ([(600, 85), (600, 100), (600, 101), (900, 70), (900, 71), (900, 70)], ["1"]),
        ([(600, 100), (600, 101), (900, 70), (900, 35), (1200, 60), (1200, 60)], ["4"]),
        ([(600, 40), (900, 70), (1200, 60)], ["1"]),  # faster than at higher clocks
        ([(600, 100), (900, 70), (1200, 25)], ["3"]),  # faster than its clock can explain
        ([(600, 100), (900, 67), (1200, 50)], []),
        ([(600, 50), (900, 50), (1200, 50)], []),
        ([(600, 100), (600, 100), (600, 190), (900, 70), (900, 70), (900, 70)], []),
        ([(600, 50, 40), (600, 100, 40), (600, 100, 40), (900, 90, 30), (900, 90, 30)], []),
        ([(600, 70), (600, 100), (600, 120), (900, 50), (900, 70), (900, 85)], []),
    ],
)
def test_a_run_that_left_out_one_of_its_steps_is_spoiled(runs, short):
    study = study_of(*(worked(*run) for run in runs))
    assert [run["job_id"] for run in study["spoiled"]] == short
    assert all("left out some of the work" in run["reasons"][0] for run in study["spoiled"])


def test_replaced_runs_are_counted_in_the_text_and_the_caption():
    study_of((600, 50, {}), (900, 100, {}))
    saved = sweep.load(".")
    saved.trials[0].earlier_job_ids = ["31", "32"]
    sweep.save(".", saved)
    said = cli(*REPORT, "--plot=f.svg", "--caption=c.txt").stdout
    assert (cli_json(*REPORT)["replaced"], "replaced, and are left out: 2" in said) == (2, True)
    assert "Left out: 2 replaced runs." in Path("c.txt").read_text()


def test_settings_that_became_one_clock_are_named():
    study = study_of((1000, 99, {"clock": 1005}), (1005, 100, {}), (1410, 200, {}))
    assert [text[:43] for text in doubts(study)] == ["1000 MHz and 1005 MHz became the same clock"]


def test_a_clock_below_an_unlocked_one_is_not_on_the_edge():
    study = study_of((900, 120, {}), (1200, 100, {}), (DEFAULT, 200, {}))
    assert (study["least_energy"]["clock_mhz"], study["warnings"]) == (1200, [])


def test_the_exported_runs_read_back_without_those_that_did_not_count():
    spoiled = {"slurm": completed(state="TIMEOUT")}
    study_of(
        (DEFAULT, 900, {"repeat": WARM_UP}), (600, 1, spoiled), (600, 50, {}), (DEFAULT, 99, {})
    )
    cli("export", "./", "--runs", "-o", "runs.csv")
    study = cli_json("sweep", "report", "runs.csv")
    assert [(s["runs"], s["energy_j"]) for s in study["settings"]] == [(1, 500), (1, 990)]
