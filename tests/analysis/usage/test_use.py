"""gpuhooks usage: how well the GPUs were used, its groups, and dated factors"""

import csv
import io
import json
import os
import shutil
import time
from pathlib import Path

import pytest

from gpuhooks.analysis.tariff import Tariff
from gpuhooks.policy.config_file import parse_config
from gpuhooks.records import store
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import InForce
from gpuhooks.system import schema
from gpuhooks.system.errors import InputError
from support.ledgers import DAY, HOUR, gpu_of, host_of, picked, summary_of
from support.paths import DATA

USE = ("gpu_util_pct", "gpu_memory_pct", "cpu_pct", "memory_pct")
APRIL = 1774981800  # 2026-04-01 begins in India, while it is March in the ledger's own time


@pytest.fixture
def in_india(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        yield
    time.tzset()


def ago(moment):
    return (time.time() - moment) / DAY


def test_four_gpus_at_3_pct_come_first_and_means_go_by_what_was_given(close, cli):
    held = [gpu_of("n1", at, busy=3, peak_mib=72_000) for at in range(4)]
    close(1, held, host=host_of(30, 3, 300_000, 30_000), user="holder")
    lazy = gpu_of("n1", 0, busy=100, wasted=0.5, peak_mib=12_000)
    close(2, [lazy], host=host_of(10, 9, 100_000, 90_000), user="pauser")
    close(3, [gpu_of("n1", 0, measured=0)], user="unseen")

    result = cli("usage --sort unused --json")
    assert picked(result, "user", "unused_gpu_hours", "wasted_gpu_hours", *USE) == [
        ("holder", 3.88, 0, 3, 90, 10, 10),
        ("pauser", 0.5, 0.5, 50, 15, 90, 90),
        ("unseen", None, None, None, None, None, None),
    ]
    assert [result["total"][name] for name in (*USE, "unused_pct")] == [12.4, 75, 30, 30, 87.6]


def test_lines_of_earlier_releases_are_unknown_and_not_zero(close, cli, tmp_path):
    close(1, [gpu_of("n2", 0, busy=80, name="A100", profiles={})], node="n2")
    shutil.copytree(DATA / "ledger-1/n1", tmp_path / "ledger/n1")
    (tmp_path / "ledger/n1").chmod(0o755)
    result = cli("usage --since 2026-02-01 --by model,clock,profile --sort unused --json")
    assert picked(result, "model", "clock", "profile", "unused_gpu_hours", "gpu_util_pct") == [
        ("NVIDIA H100 80GB HBM3", "1320 + unlocked", None, None, None),  # half an hour was quiet
        ("A100", "unlocked", "(none)", 0.2, 80),
        ("NVIDIA H100 80GB HBM3", "unlocked", None, None, None),
    ]
    total = result["total"]
    assert [total[k] for k in ("gpu_util_pct", "unused_pct", "use_unknown_gpu_hours")] == [
        80,
        20,
        2,
    ]
    assert "The use of 50 % of the GPU-hours is unknown" in cli("usage --since 2026-02-01")


def test_an_earlier_lines_clock_is_the_jobs_own_or_else_the_baselines(cli, tmp_path):
    (line, *_) = map(json.loads, (DATA / "ledger-1/n1/2026-03-01.jsonl").read_text().splitlines())
    clocks = {
        "clock 1320 MHz, power 300 W": "1320",
        "clock 900-1320 MHz": "900-1320",
        "clock 1320 MHz, clock 705-705, mem_clock 1593-1593": "705",
        "mem_clock 1593-1593, power 300": "unlocked",
        "clock 1110": "1110",
    }
    (folder := tmp_path / "ledger/n1").mkdir(parents=True)
    lines = (line | {"job_id": str(at), "gpus": [{"limits": its}]} for at, its in enumerate(clocks))
    (folder / "2026-03-01.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = cli("usage --since 2026-02-01 --by job,clock --sort name --json")
    assert [row["clock"] for row in result["rows"]] == list(clocks.values())


def test_a_profile_that_draws_less_for_longer_is_seen_to_cost_more(close, cli):
    def eco(hours, **more):
        timeline = [
            InForce(0, "default"),
            InForce(1, "job", 1320, 1320, sources={"clock": "job"}),
            InForce(hours * HOUR - 5, "default"),
        ]
        return gpu_of("n1", 0, timeline=timeline, profiles={"job clock": "eco"}, **more)

    slowly = {"duration_s": 2.0 * HOUR, "slurm": SlurmFacts(state="COMPLETED", elapsed_s=2 * HOUR)}
    close(1, [gpu_of("n1", 0, profiles={})])
    close(2, [eco(2, watts=600)], **slowly)  # 300 W, for twice as long
    close(3, [eco(2, watts=None)], **slowly)
    result = cli("usage --by name,profile,clock --sort name --json")
    names = ("mean_power_w", "kwh_per_gpu_hour", "gpu_hours_per_job", "kwh_per_job")
    assert picked(result, "profile", "clock", *names) == [
        ("(none)", "unlocked", 500, 0.5, 1, 0.5),
        ("eco", "1320", 300, 0.3, 2, 0.6),
    ]
    assert "W/GPU  GPU-h/job  kWh/job" in cli("usage --by profile --profile eco")


def test_what_the_first_node_was_told_holds_for_the_others(close, cli, in_india):
    told = SlurmFacts(state="TIMEOUT", qos="long", array_job_id="4242", array_task_id="7")
    told.submitted_at, told.started_at = APRIL - 60, APRIL
    told.elapsed_s, told.suspended_s = 1800, 1800
    for node, facts, name in (("n1", told, "train"), ("n2", None, None)):
        gpus, host = [gpu_of(node, 0, busy=80, wasted=0.5)], host_of(8, 2, 1000, 500)
        close(4250, gpus, 1, node, host=host, node_count=2, slurm=facts, name=name)
    for node in ("n1", "n2"):
        (row,) = csv.DictReader(io.StringIO(cli(f"usage --by job,qos --node {node} --csv")))
        figures = [float(row[name]) for name in ("unused_gpu_hours", "gpu_util_pct", "cpu_pct")]
        assert figures == pytest.approx([0.1, 80, 50], rel=1e-3)
        names = ("job_id", "job_id_raw", "name", "qos", "state", "start", "end", "elapsed")
        assert " ".join(row[name] for name in names) == (
            "4242_7 4250 train long TIMEOUT 2026-04-01T00:00:00 2026-04-01T01:00:00 00:30:00"
        )


def test_a_new_tariff_leaves_past_months_alone(close, cli, tmp_path, in_india):
    for job, ended_at in enumerate((APRIL - 40 * DAY, APRIL - 60, APRIL + 60)):
        close(job, [gpu_of("n1", 0, watts=1000)], ago(ended_at))
    (config := tmp_path / "gpuhooks.yaml").write_text(
        f"version: 1\npaths: {{ledger: {tmp_path}/ledger}}\n"
        "usage: {price_per_kwh: {2026-04-01: 0.4, 2026-03-01: 0.25}, co2_g_per_kwh: 200}\n"
    )
    result = cli("usage --since 2026-01-01 --by month --json")
    assert picked(result, "month", "cost", "co2_kg") == [
        ("2026-02", None, 0.2),
        ("2026-03", 0.25, 0.2),
        ("2026-04", 0.4, 0.2),
    ]
    assert (result["price_per_kwh"], result["co2_g_per_kwh"]) == (None, 200)
    assert [result["total"][k] for k in ("cost", "cost_partial", "co2_partial")] == [0.65, 1, 0]
    march = cli("usage --since 2026-03-01 --until 2026-04-01 --by day --json")
    assert (march["price_per_kwh"], picked(march, "day", "cost")) == (0.25, [("2026-03-31", 0.25)])
    assert "before its factor's first date" in cli("usage --since 2026-01-01 --until 2026-03-01")
    tariff = Tariff(**vars(parse_config(str(config)).usage))
    costs = [tariff.charge(at, 3.6e6).cost for at in (APRIL - 40 * DAY, APRIL - 1, APRIL)]
    assert costs == [None, 0.25, 0.4]


@pytest.mark.parametrize(
    ("factor", "said"),
    [
        ("{2026-02-30: 0.25}", "the calendar has no 2026-02-30"),
        ("{01.03.2026: 0.25}", "is not a date"),
        ("{2026-03: 0.25}", "is not a date"),
        ("{2026-03-01: 0.25, 2026-03-01: 0.3}", "duplicate key"),
        ("{2026-03-01: -1}", "is not a number"),
        ("{2026-03-01: }", "there is no value"),
        ("[0.25]", "as in {2026-01-01: 0.25}"),
    ],
)
def test_a_bad_dated_factor_is_refused_with_its_place(factor, said):
    with pytest.raises(InputError, match=r"line 2: usage\.price_per_kwh") as caught:
        parse_config("x", lambda _: f"version: 1\nusage: {{price_per_kwh: {factor}}}".encode())
    assert said in str(caught.value)


def test_a_users_damaged_record_costs_no_other_and_the_better_copy_counts(cli, tmp_path):
    (tmp_path / "gpuhooks.yaml").write_text(
        f"version: 1\npaths: {{archive: {tmp_path}/archive, spool: {tmp_path}/spool}}\n"
    )

    def save(root, job, uid=None, **fields):
        uid = os.getuid() if uid is None else uid
        summary = summary_of(job, [gpu_of("n1", 0)], APRIL, uid=uid, **fields)
        (folder := Path(store.folder_for(str(tmp_path / root), summary))).mkdir(parents=True)
        (folder / store.SUMMARY).write_text(schema.dumps(summary))
        return folder

    save("spool", 1), save("archive", 1, slurm=None), save("archive", 5, uid=os.getuid() + 1)
    save("archive", 2, duration_s=-1.0), save("archive", 3, host=host_of(1, 1e300, 1, 1))
    (save("archive", 4) / store.SUMMARY).write_text("{")
    result = cli("usage --mine --since 2026-01-01 --by job --json")
    assert picked(result, "job_id", "gpu_hours", "state") == [("1", 1, "COMPLETED")]
    assert cli("usage --mine --since 2026-01-01").count("is left out") == 3
