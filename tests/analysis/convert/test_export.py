"""gpuhooks export: jobs' rows in four formats."""

import contextlib
import csv
import gzip
import io
import json
import sqlite3
import sys

import pytest

from gpuhooks.analysis.convert.table import FROM_DMON
from gpuhooks.records import rows
from support.synthetic import START, reading, write_node

NAME = '=HYPERLINK("x"),é'
TWO_NODES = {"nodelist": "n[1-2]", "node_count": 2}


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spool = tmp_path / "root/var/spool/gpuhooks"
    for node in ("n1", "n2"):
        write_node(spool, 7, node, name=NAME, slow=1 if node == "n2" else None, **TWO_NODES)
    return spool


def parsed(text):
    return list(csv.DictReader(io.StringIO(text)))


def query(sql, path="all.db"):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchall()


def test_every_format_has_the_same_rows_and_unknown_stays_unknown(cli):
    import duckdb  # not at collection: it crashes on the matrix's emulated CPU

    expected = [
        (node, index, START + second, reading(second / 20, (node, index) == ("n2", 1))["power_w"])
        for node in ("n1", "n2")
        for second in range(20)
        for index in (0, 1)
    ]
    found = parsed(cli("export", 7, 7).out)
    numbers = [
        (r["node"], *(float(r[c]) for c in ("nvml_index", "time", "power_w"))) for r in found
    ]
    assert numbers == expected
    assert {(r["job_name"], r["mem_temp_c"]) for r in found} == {(rf"\x3d{NAME[1:]}", "")}

    cli("export", 7, "-o", "all.db")
    cli("export", 7, "-o", "it's [1].parquet")
    select = "SELECT node, nvml_index, time, power_w, job_name, mem_temp_c, simulated FROM "
    with open("it's [1].parquet", "rb") as file:
        from_parquet = duckdb.sql(f"{select} read_parquet('/dev/fd/{file.fileno()}')").fetchall()
    assert query(select + "samples") == from_parquet == [(*row, NAME, None, 1) for row in expected]


def test_dmon_and_back_loses_nothing_that_dmon_has(cli):
    columns = ("time", "nvml_index", "simulated", *list(FROM_DMON.values())[:12])

    def kept(text):
        return [[row[c] and round(float(row[c])) for c in columns] for row in parsed(text)]

    assert cli("export", 7, "--format=dmon", "-o", "%j-%N.out").err == ""
    for node in ("n1", "n2"):
        back = cli("import", f"7-{node}.out", "--format=csv")
        assert (kept(back.out), back.err) == (kept(cli("export", 7, "--nodes", node).out), "")

    assert "numbered 2 higher" in cli("export", 7, "-o", "both.dmon").err
    gpus = json.loads(cli("import", "both.dmon", "--json").out)["gpus"]
    recorded = json.loads(cli("report", 7, "--json").out)["gpus"]
    assert [gpu["nvml_index"] for gpu in gpus] == [0, 1, 2, 3]
    assert [g["energy_j"] for g in gpus] == pytest.approx([g["energy_j"] for g in recorded], 1e-3)


def test_runs_gather_in_one_database_and_none_is_there_twice(cli, spool, tmp_path):
    write_node(spool, 8, "n1", seconds=5)
    into = ("-o", "all.db", "--table", 'my "runs"')
    counts = 'SELECT job_id, count(*) FROM "my ""runs""" GROUP BY 1'
    cli("export", 7, *into)
    assert "--append" in cli("export", 8, *into, status=2).err
    assert "80 rows of the same runs" in cli("export", 7, 8, *into, "--append").err
    assert query(counts) == [("7", 80), ("8", 10)]

    write_node(spool, 8, "n1", seconds=3, start=START + 10**7)  # the id came round
    (tmp_path / "old.txt").write_text("# gpu pwr bar1\n0 100 5\n")
    cli("export", 8, *into, "--append")
    cli("import", "old.txt", *into, "--append")
    assert query(counts) == [(None, 1), ("7", 80), ("8", 16)]
    assert query('SELECT source, power_w FROM "my ""runs""" WHERE bar1') == [("old.txt", 100)]


def test_arrays_attempts_processes_and_missing_nodes(cli, spool):
    for job, task, attempt in ((21, 1, 0), (21, 1, 1), (20, 2, 0)):
        ids = {"array_job_id": "20", "array_task_id": str(task), "attempt": attempt}
        folder = write_node(spool, job, "n1", 1, 1, START + attempt, **ids, **TWO_NODES)

    def runs(*arguments):
        return [(r["array_task_id"], r["attempt"]) for r in parsed(cli("export", *arguments).out)]

    assert runs(20) == [("1", "0"), ("1", "1"), ("2", "0")]
    assert runs("20_1", "--attempt=1") == [("1", "1")]
    (folder / rows.PROCESSES).write_text(f"time,pid,name\n{START},5,@sum\n")
    out, err = cli("export", "20_2", "--processes")
    assert [(row["pid"], row["name"]) for row in parsed(out)] == [("5", r"\x40sum")]
    assert "job 20 has no record of n2" in err


def test_a_damaged_record_leaves_earlier_output_as_it_was(cli, spool, tmp_path):
    folder = write_node(spool, 8, "n1")
    (folder / "samples.csv.gz").write_bytes(gzip.compress(b"time,power_w\n9,1\n10,=1+1\n"))
    for name in ("all.csv", "all.db", "all.parquet"):
        cli("export", 7, "-o", name)
        before, more = (tmp_path / name).read_bytes(), ["--append"] * name.endswith("db")
        assert "damaged in row 2" in cli("export", 7, 8, "-o", name, *more, status=1).err
        assert (tmp_path / name).read_bytes() == before
    cli("export", 8, "-o", "new.db", status=1)
    assert {path.name for path in tmp_path.iterdir()} == {
        "root",
        "all.csv",
        "all.db",
        "all.parquet",
    }


@pytest.mark.parametrize(
    ("arguments", "status", "why"),
    [
        ("9", 1, "no record of job 9"),
        ("7 --attempt 3", 1, "no record of attempt 3"),
        ("7 --nodes n9", 2, "only of n[1-2]"),
        ("7 --format sqlite", 2, "add -o FILE"),
        ("7 -o x.xlsx", 2, "add --format"),
        ("7 -o x.csv --append", 2, "are for --format sqlite"),
        ("7 -o none/x.csv", 2, "can't write none/x.csv: No such file"),
        ("7 -o notes.db --append", 1, "notes.db: file is not a database"),
        ("7 --format dmon --processes", 2, "no place for processes"),
        ("7 -o x.parquet", 1, "Parquet needs duckdb"),
    ],
)
def test_a_mistake_is_one_line(cli, tmp_path, monkeypatch, arguments, status, why):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    (tmp_path / "notes.db").write_text("Not to be lost.\n" * 10)
    out, err = cli("export", *arguments.split(), status=status)
    assert (out, why in err, err.count("\n")) == ("", True, 1)
    assert (tmp_path / "notes.db").read_text() == "Not to be lost.\n" * 10
