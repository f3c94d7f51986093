"""gpuhooks usage: hours, waste and energy"""

import csv
import io
import json
import re
import sys
import time

import pytest

from gpuhooks.node.filing import ledger
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import INCOMPLETE
from gpuhooks.system.layout import Layout
from support.ledgers import DAY, gpu_of, picked
from support.paths import CHECKOUT, DATA

FORMAT_1 = DATA / "ledger-1"
NAME = '=SUM(1)\udcff"\x1b[2J'


@pytest.fixture
def month(close):
    for node in ("n1", "n2"):
        close(1, [gpu_of(node, 0), gpu_of(node, 1, wasted=0.25)], node=node)
    close(2, [gpu_of("n1", 0, wasted=1, watts=100)], 3, user="u2", account="maths", name=NAME)
    close(3, [gpu_of("n1", 2, wasted=0.5, watts=50, mig_share=0.25)], 5, user="u2")
    close(4, [gpu_of("n2", 0, measured=0, watts=None)], 9, "n2", user="u3", state=INCOMPLETE)
    close(5, [gpu_of("n1", 0)], 31)


def test_shares_are_weighted_and_unmeasured_is_not_wasted(month, cli):
    result = cli("usage --since 30d --by user --sort wasted --json")
    assert picked(result, "user", "jobs", "gpu_hours", "wasted_gpu_hours", "energy_kwh") == [
        ("u2", 2, 1.25, 1.125, 0.15),
        ("u1", 1, 4, 0.5, 2),
        ("u3", 1, 1, None, None),
    ]
    assert dict(list(result["total"].items())[:14]) == pytest.approx({
        "jobs": 4, "gpu_hours": 6.25, "measured_gpu_hours": 5.25, "wasted_gpu_hours": 1.625,
        "wasted_pct": 100 * 1.625 / 5.25, "energy_kwh": 2.15, "unmetered_gpu_hours": 1,
        "cost": 0.5375, "co2_kg": 0.43, "incomplete_records": 1, "simulated": False,
            "energy_partial": True, "estimated_gpu_hours": 0, "estimated_kwh": 0,
    })  # fmt: skip
    lines = cli("usage -n 2").splitlines()
    assert [" ".join(lines[at].split()) for at in (1, 4)] == [
        "User Jobs GPU-hours Unused Wasted Wasted % GPU % GPU mem % CPU % Mem % kWh Cost EUR "
        "CO2 kg",
        "Total 4 6.25 1.62 1.62 31 - - - - 2.15+ 0.537+ 0.430+",
    ]
    assert "first 2 rows" in lines[5]
    assert "16 % of the GPU-hours were not measured" in lines[6]


def test_groups_filters_and_periods(month, cli):
    def hours(options, key):
        return picked(cli(f"usage --json {options}"), key, "gpu_hours")

    assert hours("--by node", "node") == [("n1", 3.25), ("n2", 3)]
    assert hours("--by account --sort name", "account") == [("maths", 1), ("physics", 5.25)]
    assert hours("--by partition --node n[2-9]", "partition") == [("gpu", 3)]
    assert hours("--by job --user u2,u3 --account physics", "job_id") == [("4", 1), ("3", 0.25)]
    assert hours("--by job --since 40d --until 8d --sort name", "job_id") == [("4", 1), ("5", 1)]
    assert "no such job" in cli("usage --user u1';--")


def test_a_jobs_name_stays_text_and_cannot_hide_its_line(month, cli):
    (row,) = csv.DictReader(io.StringIO(cli("usage --by job --account maths --csv")))
    assert row["name"] == '\\x3dSUM(1)\\xff"\\x1b[2J'
    assert (row["job_id"], row["gpu_hours"], row["simulated"]) == ("2", "1.0", "false")


def test_with_no_config_it_reads_this_host_and_knows_no_price(month, cli):
    total = cli("usage --json", configured=False)["total"]
    assert (total["gpu_hours"], total["cost"], total["co2_kg"]) == (6.25, None, None)
    assert "Only this host's jobs" in cli("usage", configured=False)


def test_a_records_last_line_counts_and_damage_costs_no_other(close, cli, tmp_path):
    summary = close(1, [gpu_of("n1", 0)], 1.5, state=INCOMPLETE, slurm=None)
    summary.duration_s += DAY
    ledger.add(Layout(str(tmp_path / "root"), "n1"), summary)
    close(1, [gpu_of("n1", 0)], 1.4, attempt=1)
    for path in list(tmp_path.glob("ledger/n1/*")):
        text = path.read_bytes().replace(b"\n", b"\r\n")
        path.write_bytes(b"\xef\xbb\xbf" + text)
    path.write_bytes(b'{"format":1,"job_id":"9\n\0\xff\n\n' + text + b'{"format":1,"gpus":[{')
    result = cli("usage --json")
    assert (result["total"]["gpu_hours"], result["damaged_lines"]) == (26, 3)
    assert cli("usage --until 1d --json")["total"]["gpu_hours"] == 1

    lines = [json.loads(line) for line in text.splitlines()]
    path.write_text("".join(json.dumps(x, sort_keys=True, separators=",:") + "\n" for x in lines))
    assert cli(f"usage --json --ledger {tmp_path}/ledger")["total"]["gpu_hours"] == 26

    path.write_text('{"format":2}\n')
    assert "need a newer gpuhooks" in cli("usage", 1)


@pytest.mark.parametrize(
    ("saved", "hours", "damaged"),
    [
        (lambda data: data.decode().encode("utf-16"), 2, 0),
        (lambda data: b"\0" * 8 + b"\n" + data, 2, 1),
        (lambda data: data.replace(b'"u1"', b'"u\xff"', 1), 1, 1),
    ],
    ids=["saved by PowerShell", "zeroed by a crash", "a byte that is not text"],
)
def test_a_days_file_loses_only_its_damaged_lines(close, cli, tmp_path, saved, hours, damaged):
    for job in (1, 2):
        close(job, [gpu_of("n1", 0)])
    for path in tmp_path.glob("ledger/n1/*"):
        path.write_bytes(saved(path.read_bytes()))
    result = cli(f"usage --json --ledger {tmp_path}/ledger")
    assert (result["total"]["gpu_hours"], result["damaged_lines"]) == (hours, damaged)


def test_a_line_is_read_whole_whatever_its_name_and_the_order_of_its_keys(close, cli, tmp_path):
    names = ["plain", "run[3]", ',"gpus":[', "last"]
    at_noon = time.time() % DAY / DAY + 0.5  # so that they share a file
    for job, name in enumerate(names):
        close(job, [gpu_of("n1", 0)], at_noon, name=name)
    (path,) = tmp_path.glob("ledger/n1/*")
    first, rest = path.read_text().split("\n", 1)
    path.write_text(f"{json.dumps(json.loads(first), sort_keys=True, separators=',:')}\n{rest}")
    result = cli(f"usage --by job --sort name --json --ledger {tmp_path}/ledger")
    assert [(row["name"], row["gpu_hours"]) for row in result["rows"]] == [(n, 1) for n in names]


def test_mistakes_get_one_line(cli, close, monkeypatch):
    assert "there is no ledger at" in cli("usage", 1)
    close(1, [gpu_of("n1", 0)], 40)
    for line, status, said in (
        ("usage --since 30", 2, "give an age such as 30d"),
        ("usage --since 2026-13-01", 2, "give an age such as 30d"),
        ("usage --since 1d --until 2d", 2, "is not after"),
        ("usage --since 2999-01-01", 2, "is in the future"),
        ("usage --by users", 2, "choose from user, account"),
        ("usage --node n[1-", 2, "n[1-"),
        ("usage -n -1", 2, "can't be negative"),
        ("usage --running", 1, "needs paths.archive"),
        ("usage --running --ledger x", 2, "has no running jobs"),
        ("usage --mine --ledger x", 2, "use --user"),
        ("usage --mine --user u1", 1, "other users' jobs"),
        ("usage --html /no/such/folder/x.html", 2, "can't write /no/such"),
        ("node n[1-", 2, "bad host list"),
        ("node n[1-9999999]", 2, "more than 1,000,000"),
        ("node ,", 2, "it is empty"),
        ("node", 1, "no GPU job ended on any node"),
        ("node n9", 1, "has no node n9"),
        ("node n1", 1, "try an earlier --since"),
    ):
        (message,) = cli(line, status).splitlines()
        assert said in message
    monkeypatch.setitem(sys.modules, "duckdb", None)
    for line in ("usage", "node n1"):
        assert "needs duckdb: install the package slurm-gpu-hooks-analysis" in cli(line, 1)


def test_format_1_opens(cli):
    where = f"--ledger {FORMAT_1} --since 2026-02-01 --json"
    figures = picked(cli(f"usage --by job {where}"), "job_id", "gpu_hours", "wasted_pct", "cost")
    assert figures == [("4242", 2, 25, 0.25), ("4243", 1, None, None)]
    (gpu, _) = cli(f"node n1 {where}", 1)["gpus"]
    assert (gpu["loaded_clock_mhz"], gpu["faults"], gpu["failed_restores"]) == (1320, 1, 1)


def test_the_manuals_commands_run(close, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    close(1, [gpu_of("n17", 0)], node="n17")
    text = (CHECKOUT / "docs/admins/usage.md").read_text()
    commands = re.findall(r"(?m)^gpuhooks ([^#\n]*)", text)
    assert len(commands) == 11
    assert all(cli(command.replace("'", "")) for command in commands)


def test_jobs_that_had_one_id_count_apart_and_a_jobs_nodes_and_attempts_together(cli, close):
    close(7, [gpu_of("n1", 0)], 20)
    close(7, [gpu_of("n1", 0)], 19, attempt=1)
    for node in ("n1", "n2"):  # the id has come round
        close(7, [gpu_of(node, 0)], 10, node, node_count=2)
    close(7, [gpu_of("n2", 1)], 10, "n2", cluster="other")
    assert cli("usage --json")["total"]["jobs"] == 3
    assert picked(cli("usage --by job --json"), "gpu_hours") == [(2,), (2,), (1,)]
    assert picked(cli("usage --by cluster --json"), "cluster", "jobs") == [("lab", 2), ("other", 1)]
    assert cli("usage --cluster other --json")["total"]["gpu_hours"] == 1


def test_suspended_time_is_neither_billed_nor_wasted_on_any_node(cli, close):
    told = SlurmFacts(state="COMPLETED", elapsed_s=900, suspended_s=2700)
    close(7, [gpu_of("n1", 0, wasted=0.8)], node_count=2, slurm=told)
    close(7, [gpu_of("n2", 0, wasted=0.8)], node="n2", node_count=2, slurm=None)
    for node in ("n1", "n2"):
        figures = picked(
            cli(f"usage --node {node} --json"), "gpu_hours", "wasted_gpu_hours", "wasted_pct"
        )
        assert figures == [pytest.approx((0.25, 0.05, 20))]


def test_a_total_says_what_it_lacks_however_little(cli, close):
    for job in range(30):
        close(job, [gpu_of("n1", index) for index in range(4)])
    assert not cli("usage --json")["total"]["energy_partial"]
    close(40, [gpu_of("n1", 0, watts=None), gpu_of("n1", 1, shareable=True)], user="u2")
    assert picked(cli("usage --json"), "energy_partial", "estimated_gpu_hours") == [
        (False, 0),
        (True, 1),
    ]
    page = cli("usage")
    assert "The energy of under 1 % of the GPU-hours is unknown" in page
    assert "not confirmed under 1 % of the GPU-hours" in page
    close(41, [gpu_of("n1", 0)], user="u3", slurm=None)
    assert cli("usage --user u3 --json")["total"]["estimated_gpu_hours"] == 1


def test_energy_from_power_samples_is_called_an_estimate(cli, close):
    gpus = [gpu_of("n1", 0), gpu_of("n1", 1)]
    gpus[1][0].energy.method = "integrated"
    close(1, gpus)
    assert picked(cli("usage --json"), "energy_kwh", "estimated_kwh") == [(1, 0.5)]
    assert "50 % of the energy is estimated" in cli("usage")
