"""The host's energy from stored records to reports, usage and sweeps. Never regenerate the data."""

import csv
import io
import os
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from gpuhooks.analysis.report import accounted
from gpuhooks.node.filing import ledger
from gpuhooks.node.filing.sacct.figures import figures_of, part_of
from gpuhooks.records import admin_comment, store, sweep
from gpuhooks.records.sweep import Point, Sweep, Trial
from gpuhooks.records.totals import HostTotals, MeterTotals
from gpuhooks.slurm.job_rows import JobRow
from gpuhooks.system import files, schema
from gpuhooks.system.layout import Layout
from support.paths import DATA
from support.study import START, cli, cli_json, completed, write_marks, write_node

TWO_NODES = {"nodelist": "n[1-2]", "node_count": 2}
STORED_J = (200 * 21 + 400 * 79) / 4  # It has 16 of 64 CPUs.


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("site.yaml").write_text(
        "version: 1\nusage: {price_per_kwh: 3600, currency: EUR, co2_g_per_kwh: 3600000}\n"
    )


def stored():
    """For 100 s: 200 W in the first 21, and then 400 W."""
    return schema.loads(MeterTotals, (DATA / "host-energy-1/meter.json").read_text())


def steady(watts, seconds):
    return MeterTotals("cray", "node", True, 16, watts * seconds, 0, seconds, *[watts] * 4)


def record(job, meter, watts=(300,) * 101, **fields):
    summary = store.load(str(folder := write_node(job, list(watts), **fields)))
    summary.totals.meter, summary.totals.host = meter, HostTotals(cpus=16)
    store.save(str(folder), summary, files.Readers(os.getuid()))
    return folder


def test_a_report_has_both_and_its_old_keys_keep_their_meaning():
    marked = (0, "start", "read"), (21, "stop", "read"), (21, "start", "solve")
    write_marks(record(7, stored()), *marked, (100, "stop", "solve"))
    report = cli_json("report", 7, "--config=site.yaml")
    assert (report["energy_j"], report["host_energy_j"]) == (30_000, STORED_J)
    assert report["cost"] == pytest.approx(
        {"currency": "EUR", "amount": 30, "co2_kg": 30, "host_amount": 8.95, "host_co2_kg": 8.95}
    )
    for phase, true_j in zip(report["phases"], (21 * 50, 79 * 100)):
        assert abs(phase["host_energy_j"] - true_j) < min(50, phase["host_energy_error_j"])
    cli("report", 7, "--config=site.yaml", "--html=job.html")
    for text in (cli("report", 7, "--config=site.yaml").stdout, Path("job.html").read_text()):
        assert "Host energy: 8,950 J (2.49 Wh), of CPUs and memory only, by RAPL" in text
        assert "GPUs and host together: 39.0 kJ" in text
        assert "8.95 EUR and 8.9 kg of CO2 for the host" in text
        assert "~7,855" in text


def test_a_total_that_lacks_a_node_says_so():
    record(7, stored(), **TWO_NODES)
    assert "lacks the nodes whose figures are not here" in cli("report", 7).stdout
    record(7, None, node="n2", **TWO_NODES)
    report = cli_json("report", 7)
    assert (report["host_energy_j"], report["host_energy_partial"]) == (STORED_J, True)
    assert "The host energy lacks n2 (no meter)" in cli("report", 7).stdout


def test_a_module_that_only_its_counter_gave_away_is_not_counted_twice():
    summary = store.load(str(folder := record(7, stored())))
    summary.gpus[0].energy.covers = "module"
    store.save(str(folder), summary, files.Readers(os.getuid()))
    assert cli_json("report", 7)["host_energy_j"] is None


def test_the_summary_in_sacct_has_it():
    summary = store.load(str(record(7, stored())))
    row = JobRow("7", "c", 0, "COMPLETED", "x", None, 1, 1, 101, 60, 100, 2, 1, "", False)
    figures = admin_comment.JobFigures().adding({"n1": figures_of(part_of(summary), row, None)}, [])
    found = admin_comment.decode(admin_comment.encode(figures))
    report = accounted.job_report(accounted.Accounted(summary, found))
    assert (report.host_energy_j, report.host_energy_source) == (STORED_J, "rapl")


def test_usage_has_both_and_leaves_a_suspended_jobs_cpus_to_another(tmp_path):
    layout = Layout(str(tmp_path), "n1")
    paused = completed(elapsed_s=50, suspended_s=50)
    folders = [
        record(7, stored(), slurm=paused, **TWO_NODES),
        record(7, stored(), node="n2", slurm=None, **TWO_NODES),
        record(8, None),
    ]
    for folder in folders:
        ledger.add(layout, store.load(str(folder)))
    shutil.copytree(layout.ledger, "ledger/n1")
    day = time.strftime("%Y-%m-%d", time.gmtime(1772370000))
    shutil.copy(DATA / "host-energy-1/ledger.jsonl", f"ledger/n1/{day}.jsonl")
    usage = ("usage", "--ledger=ledger", "--config=site.yaml", "--since=2023-01-01", "--by=job")
    found = cli_json(*usage, "--sort=name")
    figures = [(row["host_cost"], row["host_energy_partial"]) for row in found["rows"]]
    assert figures == [(pytest.approx(8.95), False), (None, False), (pytest.approx(360), True)]
    assert cli_json("report", 7)["host_energy_j"] == STORED_J
    assert (found["total"]["cost"], found["total"]["host_cost_partial"]) == (1890, True)
    text = cli(*usage).stdout
    assert "Host kWh" in text
    assert "2 % is from meters of the CPUs and memory only" in text
    assert "all or part of the host's energy is unknown (+)" in text


def test_a_sweep_can_count_the_measured_hosts():
    """The GPU alone is best at the low clock. A third run has no meter."""
    record(1, steady(500, 20), [100] * 21, clock=705)
    record(2, steady(500, 10), [300] * 11, clock=1410, late_s=100)
    record(3, None, [300] * 11, clock=1410, late_s=200)
    trials = [
        Trial(Point(mhz), n, str(n), START, sweep.DONE)
        for n, mhz in enumerate((705, 1410, 1410), 1)
    ]
    os.mkdir("s")
    sweep.save("s", Sweep(sweep.FORMAT, ["job.sh"], None, "slurm", [], 1, trials))
    plain, measured = ("sweep", "report", "s"), "--node-watts=measured"
    assert cli_json(*plain)["least_energy"]["clock_mhz"] == 705
    assert "add --node-watts measured" in cli(*plain).stdout

    study = cli_json(*plain, measured, "--keep-spoiled")
    best = study["least_energy"]
    assert (best["clock_mhz"], best["runs"], best["energy_j"]) == (1410, 1, 8000)
    assert study["spoiled"][0]["reasons"] == ["its host's energy is not known for all of it"]
    assert (
        "measured energy (the rest of the node, by Cray's counters)" in cli(*plain, measured).stdout
    )

    Path("both.csv").write_text(text := cli(*plain, measured, "--csv").stdout)
    rows = [
        (r["energy_j"], r["host_energy_j"], r["option_node_watts"])
        for r in csv.DictReader(io.StringIO(text))
    ]
    assert rows == [("12000", "10000", "measured"), ("8000", "5000", "measured")]
    assert cli_json("sweep", "report", "both.csv")["least_energy"]["energy_j"] == 8000
    assert "already" in cli("sweep", "report", "both.csv", measured, status=2).stderr

    cli("export", "s", "-o", "s.db")
    query = "SELECT host_energy_j FROM runs ORDER BY job_id"
    assert sqlite3.connect("s.db").execute(query).fetchall() == [(10_000,), (5000,), (None,)]


def test_a_table_of_ones_own_needs_a_column_for_the_host():
    command = ("sweep", "report", "t.csv", "--node-watts=measured")
    Path("t.csv").write_text("clock_mhz,time_s,energy_j\n705,20,2000\n")
    assert "needs the column host_energy_j" in cli(*command, status=2).stderr
    Path("t.csv").write_text("clock_mhz,time_s,energy_j,Host energy (J)\n705,20,2000,3 kJ\n")
    assert cli_json(*command)["least_energy"]["energy_j"] == 5000
