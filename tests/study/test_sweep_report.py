"""gpuhooks sweep report, of a sweep's records and of someone's own table."""

import csv
import io
import shutil
from pathlib import Path

import pytest

from gpuhooks.records import sweep
from gpuhooks.records.gpu_totals import ForeignProcess
from gpuhooks.records.summary import Note
from gpuhooks.records.sweep import Point, Sweep, Trial
from gpuhooks.study.sweep.intervals import student_t
from support.study import FIXTURES, START, cli, cli_json, write_marks, write_node

CLEAN = "clock_mhz,time_s,energy_j\n600,20.5,1500\n900,13,1200.5\n1200,10.5,1300\n1500,10,2000\n"
ROWS = [(600, 20.5, 1500), (900, 13, 1200.5), (1200, 10.5, 1300), (1500, 10, 2000)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(text, encoding="utf-8"):
    Path("t.csv").write_bytes(text.encode(encoding))
    return "sweep", "report", "t.csv"


def figures(study):
    return [(s["clock_mhz"], s["time_s"], s["energy_j"]) for s in study["settings"]]


def best(study):
    return [study[k]["clock_mhz"] for k in ("least_energy", "best_edp", "best_within_slowdown")]


def test_the_three_optima_and_the_rest_of_the_node():
    study = cli_json(*table(CLEAN))
    assert (best(study), study["warnings"]) == ([900, 1200, 1200], [])
    assert (
        "900 MHz   40.0 % less energy and 30.0 % more time than at 1500"
        in cli(*table(CLEAN)).stdout
    )
    assert best(cli_json(*table(CLEAN), "--max-slowdown=4.9%")) == [900, 1200, 1500]
    dearer = cli_json(*table(CLEAN), "--node-watts=2000W")
    assert (dearer["least_energy"]["energy_j"], dearer["least_energy"]["on_edge"]) == (22000, True)
    assert "on the edge of the range, at the highest clock" in dearer["warnings"][0]


def test_confidence_intervals():
    quantiles = [student_t(freedom) for freedom in (1, 2, 5, 30)]
    assert quantiles == pytest.approx([12.706, 4.303, 2.571, 2.042], abs=0.001)
    rows = "1,900,9,100\n2,900,10,110\n3,900,11,120\n1,1200,8,130\n"
    study = cli_json(*table("run,clock,time_s,energy_j\n" + rows))
    slow, fast = study["settings"]
    assert (slow["time_ci_s"], slow["energy_ci_j"]) == pytest.approx((2.484, 24.84), rel=0.001)
    assert (slow["runs"], fast["energy_ci_j"]) == (3, None)
    assert "overlaps that of 1200 MHz" in study["warnings"][-1]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (
            "Résultats\n\n" + CLEAN.replace(",", ";").replace(".", ",") + ";;\nTotal;54;6000\n",
            "cp1252",
        ),
        (CLEAN.replace("1200.5", '"1,200.5"').replace("1500,10", "1.5 GHz,00:00:10"), "ascii"),
        (CLEAN + "# again\nclock_mhz,time_s,energy_j\n", "ascii"),
        (
            "Energy (kJ),Runtime [ms],SM Clock,mem_clock\n"
            + "".join(f"{j / 1000},{s * 1000},{mhz},5\n" for mhz, s, j in ROWS),
            "ascii",
        ),
        (
            "freq,time,energy,avgPower\nGHz,ms,,W\n"
            + "".join(f"{mhz / 1000},{s * 1000},,{j / s}\n" for mhz, s, j in ROWS),
            "ascii",
        ),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text, encoding):
    assert figures(cli_json(*table(text, encoding))) == [pytest.approx(row) for row in ROWS]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "it is empty"),
        ("clock,time,energy\n", [], "a header, but no rows"),
        ("clock,t,energy\n1,2,3\n", [], "line 1 has no column for the time"),
        ("clock,time,total_time,energy\n1,2,3,4\n", [], "choose with --column time=NAME"),
        (CLEAN.replace("13,", "soon,"), [], "line 3: 'soon' under time_s is not a number"),
        (CLEAN.replace("13,", "-13,"), [], "line 3: '-13' under time_s is negative"),
        (CLEAN.replace("13,", "13 W,"), [], "a unit that does not fit the time"),
        (CLEAN.replace("20.5", "20,5"), [], "line 2 has 4 cells"),
        ("clock;time;energy\n1.410;2;3\n", [], "say which with --decimal"),
        (CLEAN, ["--where=clock_mhz=1"], "choose from 600, 900"),
        (CLEAN, ["--csv=t.csv"], "is the input"),
        (CLEAN, ["--plot=x.gif"], ".pdf, .png or .svg"),
        (CLEAN, ["--max-slowdown=-1"], "such as 5%"),
    ],
)
def test_what_is_wrong_is_named(text, options, message):
    (line,) = cli(*table(text), *options, status=2).stderr.splitlines()
    assert message in line


def test_options_settle_what_a_table_leaves_open():
    command = table("f;t;energy_j\n1.410;2;300\n")
    study = cli_json(
        *command, "--column=clock=f", "--column=time=T", "--decimal=,", "--unit=time=s"
    )
    assert figures(study) == [(1410, 2, 300)]


def test_experiments_in_one_table_are_kept_apart():
    rows = "=a,100,20,90\n=A,200,10,190\nb,100,30,100\nb,200,10,150\nb,300,n/a,150\n"
    command = table("model,power_limit,time_per_epoch,average_power\n" + rows)
    command += ("--unit=time=s",)
    studies = cli_json(*command)["experiments"]
    found = {s["group"]["model"]: s["least_energy"]["power_limit_w"] for s in studies}
    assert found == {"=a": 100, "b": 200}
    assert "line 6 (300 W): it has no time_per_epoch" in cli(*command).stdout
    assert cli_json(*command, "--where=model=b")["least_energy"]["energy_j"] == 1500
    assert cli_json(*command, "--by=")["settings"][0]["runs"] == 2
    assert not cli(*command, "--csv").stdout.splitlines()[1].startswith("=")


def test_its_own_csv_reads_back():
    text = cli(*table(CLEAN), "--csv").stdout
    assert [row["best"] for row in csv.DictReader(io.StringIO(text))][:2] == ["", "least_energy"]
    assert figures(cli_json(*table(text))) == ROWS


def test_a_figure_of_clocks_and_limits_keeps_names_as_text():
    rows = (f"$\\x$,{mhz},{cap},{s},{j + cap}\n" for mhz, s, j in ROWS for cap in (200, 300))
    cli(*table("app,clock,cap_w,time_s,energy_j\n" + "".join(rows)), "--by=app", "--plot=f.svg")
    drawn = Path("f.svg").read_text()
    assert all(text in drawn for text in ("app=$\\x$", "GPU clock (MHz)", "900 MHz, 200 W"))


def test_spoiled_runs_are_named_and_left_out():
    spoiled = {
        "fault: n1: Xid 79": {"notes": [Note(START, "fault", "Xid 79")]},
        "foreign: ": {"seen": {"strangers": [ForeignProcess(6, 1, 0, "miner", samples=9)]}},
        "drift: ": {"seen": {"drifted": {"clock": 9}}},
        "missing node: no record from n2": {"nodelist": "n[1-2]", "node_count": 2},
        "exit code 3": {"exit_code": 3},
        "gpu-clock was not applied": {"applied": False},
    }
    trials = [Trial(Point(600), job + 1, str(job), START) for job in range(len(spoiled))]
    for trial, fields in zip(trials, spoiled.values()):
        write_node(trial.job_id, [10] * 11, clock=600, **fields)
    for job, mhz, watts in ((20, 900, 100), (21, 1200, 200)):
        trials.append(Trial(Point(mhz), 1, str(job), START))
        xorg = ForeignProcess(5, 1, 0, "Xorg", memory_peak_mib=4, samples=11, util_peak_pct=0)
        folder = write_node(job, [watts] * 11, clock=mhz - 15, seen={"strangers": [xorg]})
        write_node(job, [1] * 11, late_s=10**7)  # the id came round again
    write_marks(folder, (2, "start", "solve"), (6, "stop", "solve"))
    sweep.save(".", Sweep(1, ["job.sh"], None, "slurm", [], 1, trials))

    study = cli_json("sweep", "report", ".")
    assert figures(study) == [(600, None, None), (900, 10, 1000), (1200, 10, 2000)]
    assert study["least_energy"]["observed_clock_mhz"] == 885
    assert len(study["spoiled"]) == len(spoiled)
    for run, reason in zip(study["spoiled"], spoiled):
        assert run["reasons"][0].startswith(reason)
    assert cli_json("sweep", "report", ".", "--keep-spoiled")["least_energy"]["runs"] == 6
    phase = cli_json("sweep", "report", ".", "--phase=solve")
    assert figures(phase)[1:] == [(900, None, None), (1200, 4, 800)]
    assert "its phases: solve" in cli("sweep", "report", ".", "--phase=slove", status=1).stdout


def test_format_1_and_a_sweep_under_way():
    shutil.copy(FIXTURES / sweep.FILE, ".")
    assert "its record is missing" in cli("sweep", "report", ".", status=1).stdout
    write_node(7, [100] * 11)
    study = cli_json("sweep", "report", ".")
    assert (figures(study), study["waiting"]) == ([(1005, 10, 1000), (1410, None, None)], 1)
