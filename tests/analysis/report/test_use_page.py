"""The head of a report: the bars, where the time went, why it was slow, and what it cost."""

import json
import time

import pytest

from gpuhooks.analysis.report import brief, page, use_page
from gpuhooks.analysis.report.formatting import joules
from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import store
from gpuhooks.records.summary import Applied, InForce, Setting
from gpuhooks.records.totals import FoldedProcesses
from support.replay import Replay
from support.synthetic import START, asked, host_totals, write_node

HOUR = 3600


@pytest.fixture
def spool(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return tmp_path / "root/var/spool/gpuhooks"


@pytest.fixture
def report(cli):
    return lambda *arguments: json.loads(cli("report", *arguments, "--json").out)


@pytest.fixture
def replay(tmp_path):
    with Replay(tmp_path, "2xh100") as replay:
        yield replay


def text_of(summary):
    """The page as one line."""
    return " ".join(" ".join(page.page(report_without_marks(Run([summary])))).split())


def test_the_report_opens_with_its_bars(spool, cli, report):
    write_node(spool, 7, "n1", HOUR, 4, rows=False, unused=(2, 3), slurm=asked(HOUR))
    assert cli("report", 7).out.splitlines()[3:8] == [
        "GPU use      ██████░░░░░░░░░░    37 %  mean of 4 GPUs, 0 to 75 %",
        "GPU memory   ██████░░░░░░░░░░    37 %  peak 58.6 GiB of 79.6 GiB on the fullest",
        "CPU use      ██░░░░░░░░░░░░░░     9 %  1.5 of 16 CPUs",
        "Host memory  ██░░░░░░░░░░░░░░    12 %  peak 29.3 GiB of 250.0 GiB",
        "Time         █░░░░░░░░░░░░░░░     4 %  1:00:00 of 24:00:00",
    ]
    found = report(7)
    assert found["age_s"] is None
    assert found["efficiency"] == {
        "cpus": 16, "cpu_s": 5400, "cpu_pct": 9.4, "memory_limit_mib": 256_000,
        "memory_peak_mib": 30_000, "gpu_util_pct": pytest.approx(37.2, abs=0.3),
        "gpu_memory_pct": 36.8, "quiet_pct": 50, "time_limit_s": 86400, "memory_pct": 11.7,
        "elapsed_s": HOUR, "time_pct": 4.2,
    }  # fmt: skip


@pytest.mark.parametrize("columns", [80, 40])
def test_the_page_fits_a_terminal_that_has_only_ascii(spool, monkeypatch, columns):
    folder = write_node(spool, 7, "n1", HOUR, 4, rows=False, unused=(2, 3), slurm=asked(HOUR))
    for module in ("system.text", "analysis.report.formatting", "analysis.report.use_page"):
        monkeypatch.setattr(f"gpuhooks.{module}.terminal_width", lambda: columns)
    monkeypatch.setenv("NO_COLOR", "1")
    lines = page.page(report_without_marks(Run([store.load(str(folder))])), unicode=False)
    assert "######.........." in "".join(lines)
    assert [line for line in lines if len(line) > columns or not line.isascii()] == []


def test_what_was_not_measured_is_unknown_and_a_part_says_that_it_is_one(spool, cli, report):
    two = {"rows": False, "nodelist": "n[1-2]", "node_count": 2}
    write_node(spool, 7, "n1", HOUR, host=None, slurm=asked(HOUR), rows=False)
    write_node(spool, 8, "n1", HOUR, slurm=asked(HOUR, 2), **two)
    write_node(spool, 8, "n2", HOUR, host=None, **two)
    assert [report(7)["efficiency"][key] for key in ("cpu_pct", "memory_peak_mib")] == [None] * 2
    assert "CPU use                       unknown  of 16 CPUs" in cli("report", 7).out
    assert "  9 %  1.5 of 16 CPUs, on 1 of 2 nodes" in cli("report", 8).out
    assert "12 % peak 29.3 GiB of 250.0 GiB, on 1 of 2 nodes" in " ".join(
        cli("report", 8).out.split()
    )


def test_a_full_node_and_a_kill_for_memory_are_not_hidden_by_a_low_bar(spool, cli):
    two = {"rows": False, "nodelist": "n[1-2]", "node_count": 2}
    write_node(spool, 7, "n1", HOUR, slurm=asked(HOUR, 2), **two)
    write_node(spool, 7, "n2", HOUR, host=host_totals(HOUR, memory=lambda _: 250_000), **two)
    write_node(spool, 8, "n1", HOUR, slurm=asked(HOUR, state="OUT_OF_MEMORY"), rows=False)
    assert "12 to 98 % by node" in " ".join(cli("report", 7).out.split())
    assert "seen 29.3 GiB of 250.0 GiB; it ran out" in cli("report", 8).out


def test_a_running_jobs_figures_give_their_age(spool, cli, report):
    write_node(spool, 7, "n1", 9, rows=False, state="running", start=time.time() - 150)
    assert 141 <= report(7)["age_s"] < 200
    assert cli("report", 7).out.splitlines()[2].startswith("These figures are 0:0")
    assert "ago)" in cli("jobs").out


def test_the_time_is_split_and_activity_is_that_of_the_work(replay):
    claim = replay.start(7, gpus=(0, 1), interval_s=10)
    for seconds, util in ((30, 0), (50, 90), (20, 0), (50, 90), (50, 0)):
        replay.show(util=util, sm=util * 2 / 3)
        replay.run(seconds, 10)
    report = report_without_marks(Run([replay.end(claim)]))
    assert " ".join(" ".join(use_page.time_lines(report)).split()) == (
        "GPU time start-up 15.0 s (8 %), work 50.0 s (25 %), pauses 10.0 s (5 %), "
        "tail 25.0 s (12 %), on unused GPUs 0:01:40 (50 %)"
    )
    assert (report.efficiency.quiet_pct, report.speed.sm_active_pct) == pytest.approx(
        (75, 60), abs=4
    )


def slow_job(replay, mhz, reasons="0x0", limit_w=700, **in_force):
    claim = replay.start(7)
    with replay.sim.changing(0) as state:
        state.power_limit_mw = limit_w * 1000
    replay.show(watts=290, util=100, sm_mhz=mhz, event_reasons=reasons)
    replay.run(6)
    summary = replay.end(claim)
    gpu = summary.gpus[0]
    gpu.sm_clock_max_mhz, gpu.power_default_w = 1980, 700
    gpu.timeline = [InForce(0, "job", **in_force)]
    return summary


@pytest.mark.parametrize(
    ("how", "why"),
    [
        (
            {"mhz": 345, "clock_mhz": 345, "sources": {"clock": "job"}},
            "345 MHz, of a top 1,980 MHz Power limit 700 W Slowed The clock was held to 345 MHz "
            "(17 % of its top) as the job asked",
        ),
        ({"mhz": 345, "clock_mhz": 345, "sources": {"clock": "baseline"}}, "the site's baseline"),
        ({"mhz": 345}, "low under load, and gpuhooks had not set it so"),
        ({"mhz": 900, "reasons": "0x20"}, "The clock was lowered by heat"),
        (
            {"mhz": 900, "reasons": "0x4", "limit_w": 300, "power_w": 300},
            "300 W, of a usual 700 W, reached in 100 % of the work Slowed The power limit was "
            "lowered to 300 W as the job asked, and held the clock down",
        ),
        ({"mhz": 900, "reasons": "0x4", "limit_w": 300}, "lowered to 300 W by a BMC or an admin"),
    ],
)
def test_a_slow_job_is_told_why_and_never_that_it_is_usual(replay, how, why):
    text = text_of(slow_job(replay, **how))
    assert why in text
    assert "as is usual" not in text


def test_a_job_at_full_load_and_one_whose_lock_did_not_hold_were_not_slowed(replay):
    summary = slow_job(replay, 1700, "0x4")
    assert "Slowed" not in text_of(summary)
    summary.gpus[0].timeline = []  # as in a record of 0.1
    summary.gpus[0].settings["clock"] = Setting("345", "comment", Applied(345, 345))
    assert "Slowed" not in text_of(summary)


def test_processes_are_grouped_by_name_and_all_lists_each(spool, cli, report):
    names = ["python3"] * 3 + ["pt_data_worker"] * 64
    folder = write_node(spool, 7, "n1", 20, 2, rows=False, processes=names, state="running")
    totals = store.load_summary(str(folder)).totals
    totals.folded["pt_data_worker"] = FoldedProcesses(1024, 100, 950)
    store.save_totals(str(folder), totals, store.files.Readers(0))
    assert [
        line.split() for line in cli("report", 7).out.split("Process ")[1].splitlines()[1:4]
    ] == [
        ["python3", "2", "2", "60,000", "-", "20.0", "900"],
        ["pt_data_worker", "1,088", "-", "-", "-", "740.0", "950"],
        ["python3", "1", "-", "-", "-", "10.0", "900"],
    ]
    assert cli("report", 7, "--all").out.count("pt_data_worker") == 65
    assert len(report(7)["processes"]) == 67


def test_a_new_tariff_leaves_an_earlier_job_alone(spool, tmp_path, cli, report):
    (config := tmp_path / "gpuhooks.yaml").write_text(
        "version: 1\nusage:\n  currency: EUR\n  co2_g_per_kwh: {2026-02-01: 200}\n"
        "  price_per_kwh: {2026-02-01: 0.25, 2026-04-01: 1}\n"
    )
    for job, days in ((7, 0), (8, 60), (9, -60)):
        write_node(spool, job, "n1", HOUR, rows=False, start=START + days * 86400)
    kwh = report(7)["energy_j"] / 3.6e6
    listed = json.loads(cli("jobs", "--json", "--config", config).out)
    no_host = {"host_amount": None, "host_co2_kg": None}
    assert [found["cost"] for found in sorted(listed, key=lambda found: found["job_id"])] == [
        pytest.approx({"amount": kwh / 4, "currency": "EUR", "co2_kg": kwh / 5, **no_host}),
        pytest.approx({"amount": kwh, "currency": "EUR", "co2_kg": kwh / 5, **no_host}),
        None,
    ]
    assert "0.25 EUR and 202 g of CO2" in cli("report", 7, "--config", config).out
    assert "Cost" not in cli("report", 7).out


@pytest.mark.parametrize(("idle_s", "busy_s"), [(0.1, 0.6), (3, 0.7), (20, 2), (0.1, 60)])
def test_the_output_gives_an_energy_only_if_the_report_will_agree(
    replay, monkeypatch, idle_s, busy_s
):
    step_s = 1 if max(idle_s, busy_s) > 3 else 0.1
    claim = replay.start(7)
    for seconds, watts in ((idle_s, 70), (busy_s, 650)):
        replay.show(watts=watts, util=100 * (watts > 70))
        replay.run(seconds, step_s)
    monkeypatch.setattr(brief, "boot_time", lambda: replay.now)
    first, *_ = brief.end_of_job_lines(claim.record, True, None)
    energy_j = replay.end(claim).gpus[0].energy.joules
    if busy_s == 60:
        assert first.endswith(f"about {joules(energy_j)}")
    else:
        assert " J" not in first
        assert "kJ" not in first


@pytest.mark.parametrize(
    ("changes", "is_named"),
    [({}, False), ({"paths": {}}, True), ({"accounting": {"sacct": True}}, True)],
)
def test_the_output_names_the_report_only_where_a_login_node_has_it(node, changes, is_named):
    if "paths" in changes:
        changes = {"paths": {**node.config.get("paths", {}), "archive": str(node.folder / "far")}}
    node.configure(summary="always", **changes)
    node.prolog(7)
    node.wait_for_rows(7, 4)
    said = node.task_epilog(7)
    assert said.startswith("gpuhooks: 1 simulated GPU on n1")
    assert said.endswith("for the whole job: gpuhooks report 7\n") == is_named
    assert ("gpuhooks report" in said) == is_named


def test_each_model_has_its_own_clock_and_limit_and_a_shared_limit_says_so(spool):
    summary = store.load(str(write_node(spool, 7, "n1", HOUR, 4, rows=False)))
    for at, gpu in enumerate(summary.gpus):
        watts, seen = 392 if at < 2 else 490, summary.totals.gpus[gpu.uuid]
        gpu.settings["power"] = Setting("70%", "comment", Applied(watts=watts))
        gpu.power_default_w, gpu.timeline, seen.limits = watts / 0.7, [], []
        gpu.sm_clock_max_mhz, seen.throttled = 1980, {"power cap": seen.samples * (at >= 2)}
        if at < 2:
            gpu.name, gpu.sm_clock_max_mhz = "MI250X", 1700
            gpu.power_group = [each.uuid for each in summary.gpus[:2]]
    text = text_of(summary)
    assert "2 of 4 GPUs ran at the power cap for 100 % of the time, held down to 490 W" in text
    assert "MI250X: 392 W for 2 GPUs together, of a usual 560 W; " in text
    assert ("top 1,700" in text, "top 1,980" in text, "1,840" in text) == (True, True, False)
    assert "2 MI250X" in text.partition("Restored")[2]


@pytest.mark.parametrize(("source", "is_straggler"), [("default", True), ("ceiling", False)])
def test_a_gpu_under_a_ceiling_of_its_own_is_no_straggler(spool, source, is_straggler):
    summary = store.load(str(write_node(spool, 7, "n1", HOUR, 4, rows=False, slow=2)))
    summary.gpus[2].timeline = [InForce(0, source, power_w=300, sources={"power": source})]
    assert ("straggler" in text_of(summary)) == is_straggler
