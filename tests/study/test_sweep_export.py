"""gpuhooks export of a sweep's folder, read back as a researcher would."""

import contextlib
import csv
import io
import sqlite3
from pathlib import Path

import pytest

from gpuhooks.records import marks, sweep
from gpuhooks.records.sweep import Point, Sweep, Trial
from gpuhooks.system import schema
from support.study import START, cli, cli_json, write_marks, write_node

INNER = "=step, 'é'"


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    """Job 1 warms up, 2 to 5 count, 6 failed, 7 was replaced by 5, and 8 is still queued."""
    monkeypatch.chdir(tmp_path)
    runs = [(1200, 0), (900, 1), (1200, 1), (900, 2), (1200, 2), (900, 3)]
    trials = [Trial(Point(mhz), n, str(job), START) for job, (mhz, n) in enumerate(runs, 1)]
    trials[4].earlier_job_ids = ["7"]
    for job, (mhz, _) in enumerate([*runs, (1200, 2)], 1):
        ending = {"exit_code": 3} if job == 6 else {}
        folder = write_node(job, [mhz / 10 + job] * 11, clock=mhz, **ending)
        spans = [(2, "start", "solve"), (4, "start", INNER), (6, "stop", INNER)]
        write_marks(folder, *spans, (8, "stop", "solve"))
        with open(folder / marks.FILE, "a") as file:
            file.write('{"format": 1, "kind": "metric", "elapsed_s": 9, "pid": 9, ')
            file.write('"name": null, "metrics": {"images": 500}}\n')
    Path("s").mkdir()
    trials.append(Trial(Point(1200), 3, "8", START))
    sweep.save("s", Sweep(1, ["job.sh"], None, "slurm", [], 1, trials))


def query(sql):
    with contextlib.closing(sqlite3.connect("s.db")) as database:
        return database.execute(sql).fetchall()


def test_one_database_gives_the_reports_figures_again():
    assert "still to end, and are left out: 1" in cli("export", "s", "-o", "s.db").stderr
    means = "SELECT set_clock_mhz, count(*), avg(time_s), avg(energy_j) FROM {} GROUP BY 1"
    for rows, options in (
        ("runs WHERE used", []),
        ("phases WHERE used AND phase = 'solve'", ["--phase=solve"]),
    ):
        settings = cli_json("sweep", "report", "s", *options)["settings"]
        told = [(s["clock_mhz"], s["runs"], s["time_s"], s["energy_j"]) for s in settings]
        assert query(means.format(rows)) == [pytest.approx(row) for row in told]
    assert query("SELECT avg(energy_j) FROM runs WHERE used GROUP BY setting") == [(1240,), (930,)]
    assert query(
        "SELECT job_id, repeat, warm_up, spoiled, why_spoiled FROM runs WHERE NOT used"
    ) == [
        ("1", 0, 1, 0, None),
        ("6", 3, 0, 1, "exit code 3"),
        ("7", 2, 0, 1, "replaced by job 5"),
    ]
    assert query("SELECT phase, metric, value, per_joule FROM metrics WHERE job_id = '2'") == [
        (None, "images", 500, pytest.approx(500 / 920))
    ]
    of_job = "SELECT DISTINCT sweep, run, setting, repeat, used FROM samples WHERE job_id = '4'"
    assert query(of_job) == [("s", "900MHz-2", "900 MHz", 2, 1)]
    outside, outer, inner = (None, None), ("solve", "solve"), (INNER, f"solve > {INNER}")
    assert query("SELECT phase, all_phases FROM samples WHERE job_id = '4' ORDER BY time") == (
        [outside] * 2 + [outer] * 2 + [inner] * 2 + [outer] * 2 + [outside] * 3
    )


def test_every_format_has_every_table():
    import duckdb  # not at collection: it crashes on the matrix's emulated CPU

    for name in ("s.db", "%t.csv", "%t.parquet", "%t.txt"):
        cli("export", "s", "-o", name)
    for table, count in (("samples", 77), ("runs", 7), ("phases", 14), ("metrics", 7)):
        rows = query(f"SELECT * FROM {table}")
        assert duckdb.sql(f"FROM '{table}.parquet'").fetchall() == rows
        as_csv = list(csv.reader(io.StringIO(Path(f"{table}.csv").read_text())))
        as_text = [line.split() for line in Path(f"{table}.txt").read_text().splitlines()]
        assert len(as_csv) - 1 == len([r for r in as_text if r[0][0] != "#"]) == len(rows) == count
        assert table == "samples" or {len(row) for row in as_text[1:]} == {len(rows[0])}
    cli("export", "s/sweep.json", "--phases", "-o", "one.csv")
    phases = csv.DictReader(io.StringIO(Path("one.csv").read_text()))
    assert {row["phase"] for row in phases} == {"solve", rf"\x3d{INNER[1:]}"}
    assert "%r" not in cli("export", "s", "-o", "%r-%j.dmon").stderr
    assert cli_json("import", "900MHz-2-4.dmon")["gpus"][0]["power_mean_w"] == 94


def test_a_database_is_written_whole_and_holds_no_run_twice():
    counts = "SELECT " + ", ".join(f"(SELECT count(*) FROM {t})" for t in ("samples", "phases"))
    cli("export", "s", "--runs", "-o", "s.db")
    assert "table runs already" in cli("export", "s", "-o", "s.db", status=2).stderr
    assert query("SELECT name FROM sqlite_master WHERE type = 'table'") == [("runs",)]
    for _ in range(2):
        cli("export", "s", "./s", "-o", "s.db", "--append")
        assert query(counts) == [(77, 14)]

    # Another sweep takes the folder's name, and an id that has come round.
    write_node(2, [50] * 3, clock=900, late_s=10**7)
    again = Trial(Point(900), 1, "2", START + 10**7)
    sweep.save("s", Sweep(1, ["job.sh"], None, "slurm", [], 1, [again]))
    cli("export", "s", "-o", "s.db", "--append")
    assert query("SELECT energy_j FROM runs WHERE job_id = '2'") == [(920,), (100,)]
    cli("export", "s", "-o", "s.db", "--table=b")
    assert query("SELECT count(*) FROM b_samples") == [(3,)]


def test_the_samples_of_a_requeued_job_have_every_attempt_with_its_own_phases():
    write_marks(write_node(2, [92] * 5, 900, late_s=60, attempt=1), (0, "start", "again"))
    cli("export", "s", "-o", "s.db")
    of_attempts = "SELECT attempt, count(*), min(phase), max(used) FROM samples WHERE job_id = '2'"
    assert query(f"{of_attempts} GROUP BY 1") == [(0, 11, INNER, 0), (1, 5, "again", 0)]
    assert query("SELECT attempt, spoiled FROM runs WHERE job_id = '2'") == [(1, 1)]


def test_a_sample_among_folded_marks_has_no_phase_of_its_own():
    folder = write_node(8, [92] * 9, 1200)
    write_marks(
        folder, (0, "start", "all"), (6, "start", "a"), (7, "stop", "a"), (8, "stop", "all")
    )
    fold = marks.Mark(1, marks.FOLD, 1, 0, "a", fold=marks.Fold(5, spans=20, open_s=2))
    with open(folder / marks.FILE, "a") as file:
        file.write(schema.dumps(fold))
    cli("export", "s", "-o", "s.db")
    outer, unknown = ("all", "all"), (None, "all > ?")
    assert query("SELECT phase, all_phases FROM samples WHERE job_id = '8' ORDER BY time") == (
        [outer] + [unknown] * 4 + [outer, ("a", "all > a"), outer, (None, None)]
    )
    assert query("SELECT times, time_s FROM phases WHERE job_id = '8' AND phase = 'a'") == [(21, 3)]


def test_a_folder_that_is_named_after_a_job_does_not_hide_it():
    Path("2").mkdir()
    cli("export", 2, "-o", "s.db")
    assert query("SELECT job_id, count(*) FROM samples GROUP BY 1") == [("2", 11)]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("s 2", "2 is no sweep's folder"),
        ("2 --runs", "--runs is for a sweep's folder"),
        ("s --attempt 0", "are for jobs"),
        ("s -o %N.db", "%N is only for"),
        ("s --format csv -o s/sweep.json", "is the input"),
        (".", "has no sweep.json"),
    ],
)
def test_a_mistake_is_one_line(arguments, why):
    (line,) = cli("export", *arguments.split(), status=2).stderr.splitlines()
    assert why in line
