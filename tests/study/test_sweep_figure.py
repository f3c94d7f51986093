"""What `sweep report` makes for a paper: the figure, its caption and the CSV."""

import csv
import io
import shlex
from pathlib import Path

import pytest

from gpuhooks.records import sweep
from gpuhooks.records.sweep import Point, Sweep, Trial
from support.study import START, cli, cli_json, write_node

# The clock asked for, the clock seen, the seconds, and the watts of each repeat.
RUNS = [(600, 600, 40, (50, 52)), (900, 907, 20, (60, 62)), (1410, 1365, 10, (200, 204))]
POWER = "power_limit_w,time_s,energy_j\n200,30,900\n400,20,1000\n"


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trials = [Trial(Point(900), 3, "1", START), Trial(Point(1410), 0, "2", START)]
    write_node(1, [10] * 3, clock=900, exit_code=1)
    write_node(2, [300] * 12, clock=1365)
    for asked, seen, seconds, repeats in RUNS:
        for repeat, watts in enumerate(repeats, 1):
            trials.append(Trial(Point(asked), repeat, str(len(trials) + 1), START))
            write_node(len(trials), [watts] * (seconds + 1), clock=seen, simulated=True)
    Path("s").mkdir()
    sweep.save("s", Sweep(1, ["job.sh"], None, "slurm", [], 1, trials))
    Path("power.csv").write_text(POWER)


@pytest.fixture
def drawn(monkeypatch):
    """The figures that matplotlib has been asked to save."""
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (figures.append(f), save(f, *a, **k)))
    return figures


def points(panel, wanted):
    return [tuple(xy) for line in panel.lines if wanted(line) for xy in line.get_xydata()]


def front(panel):
    return points(panel, lambda line: line.get_linewidth() == 3)


def test_the_figure_shows_the_reports_figures(drawn):
    study = cli_json("sweep", "report", "s", "--plot=f.pdf")
    assert b"/Type3" not in Path("f.pdf").read_bytes()
    energy, _, against_time = drawn[0].axes
    dots = points(against_time, lambda line: line.get_marker() == ".")
    assert sorted(dots) == sorted((s, s * w) for _, _, s, repeats in RUNS for w in repeats)
    assert front(against_time) == [(10, 2020), (20, 1220)]
    bars = [tuple(bar[:, 1]) for bar in energy.collections[0].get_segments()]
    means = [(s["energy_j"], s["energy_ci_j"]) for s in study["settings"]]
    assert bars == [pytest.approx((mean - margin, mean + margin)) for mean, margin in means]
    assert points(energy, lambda line: isinstance(line.get_marker(), tuple)) == [(1410, 2020)]
    (percent,) = energy.child_axes
    assert percent.get_ylim() == pytest.approx([100 * (j / 2020 - 1) for j in energy.get_ylim()])
    # The run that died at once is far below the others, and takes no room from them.
    assert points(energy, lambda line: line.get_marker() == "x") == [(900, 20)]
    assert energy.get_ylim()[0] > 20
    caption = " ".join(drawn[0].texts[0].get_text().split())
    assert caption.startswith(
        "1 \u00d7 SIMULATED A100 on 1 node a run; 6 runs at 3 settings (2 each). "
        "Left out: 1 spoiled run, 1 warm-up run. Marked *: 1410 MHz ran at 1365. "
        "The whole job is measured. Energy is that of the simulated GPU boards, without CPUs"
    )


def test_sweeps_of_different_kinds_are_overlaid(drawn):
    command = ("sweep", "report", "s", "power.csv", "--plot=f.svg")
    found = cli_json(*command, "--relative", "--label=$a$", "--label=b", "--caption=f.txt")
    assert [each["source"] for each in found["experiments"]] == ["s", "power.csv"]
    panels = drawn[0].axes
    assert [panel.get_xlabel() for panel in panels[2:4]] == ["GPU clock (MHz)", "Power limit (W)"]
    expected = [(0, 0), (100, 100 * (1220 / 2020 - 1)), (0, 0), (50, -10)]
    assert front(panels[-1]) == [pytest.approx(point) for point in expected]
    assert [text.get_text() for text in drawn[0].texts] == ["SIMULATED GPUs"]
    first, second, _ = Path("f.txt").read_text().splitlines()
    assert first.startswith("$a$: 1 \u00d7 SIMULATED A100")
    assert "Energy is as its source gives it" in second


def test_the_csv_keeps_its_columns_and_can_be_made_again():
    text = cli("sweep", "report", "s", "--node-watts=100W", "--max-slowdown=150", "--csv").stdout
    assert text.startswith(
        "clock_mhz,runs,spoiled_runs,observed_clock_mhz,time_s,time_ci_s,energy_j,energy_ci_j,"
        "power_mean_w,edp_js,time_change_pct,energy_change_pct,best,simulated,estimate,"
    )
    rows = list(csv.DictReader(io.StringIO(text)))
    made = {(row["option_node_watts"], row["option_max_slowdown_pct"]) for row in rows}
    assert (len(rows), made) == (3, {("100", "150")})
    assert cli(*shlex.split(rows[0]["command"])[1:], "--csv").stdout == text
    Path("saved.csv").write_text(text)
    again = cli_json("sweep", "report", "saved.csv")
    assert [setting["energy_j"] for setting in again["settings"]] == [6040, 3220, 3020]
    assert again["simulated"]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("s --relative", "add --plot FILE"),
        ("s power.csv --plot f.png --label a", "--label for each of the 2"),
        ("s ./s --plot f.png", "one source is named twice"),
        ("s --plot f.png --caption f.png", "one output file is named twice"),
        ("s power.csv --csv power.csv", "is the input"),
        ("s power.csv --phase solve", "--phase is for a sweep's folder"),
        ("many.csv --by app --plot f.png", "not 7: add --where 'app=a'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_drawn(arguments, why):
    rows = "".join(f"{app},{mhz},1,1\n" for app in "abcdefg" for mhz in (600, 900))
    Path("many.csv").write_text(f"app,clock_mhz,time_s,energy_j\n{rows}")
    assert why in cli("sweep", "report", *arguments.split(), status=2).stderr
    assert not Path("f.png").exists()
