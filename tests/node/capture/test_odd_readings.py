"""What a report and the ledger make of a driver's odd answers, from the launchers on."""

import json
import os
import time

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.system.deadline import boot_time
from support.odd import zombie
from support.processes import Processes, own_job_ids
from support.site import kinds, said, until

# Every process on the machine is in view, so no other test's job may have these ids.
JOB, NEIGHBOUR = own_job_ids(2)
NOT_FOUND, NO_DATA = 6, 21


@pytest.fixture
def processes(node):
    node.configure(capture={"interval": "0.1s"})
    with Processes(node) as processes:
        yield processes


def change(node, minor=0, **values):
    with node.sim().changing(node.index(minor)) as state:
        vars(state).update(values)


def warnings(report):
    return {found["kind"] for found in report["findings"] if found["severity"] == "warning"}


def ledger_line(node, job=JOB):
    def find():
        days = node.folder.glob("var/lib/gpuhooks/n1/ledger/*.jsonl")
        lines = [line for day in days for line in day.read_text().split("\n")[:-1]]
        return [entry for entry in map(json.loads, lines) if entry["job_id"] == str(job)]

    return until(find, "the ledger's line")[-1]


def test_a_wild_utilisation_among_good_ones_costs_only_itself(node):
    change(node, pinned={"gpu_util": "50", "sm_active": "50"})
    node.sim().set_faults(Fault("*GetUtilizationRates", "wild", every=3))
    node.prolog(JOB)
    node.wait_for_rows(JOB, 4)
    node.epilog(JOB)
    report = node.report(JOB)
    assert {row["util_pct"] for row in node.rows(JOB)} == {"50", ""}
    assert (report["gpus"][0]["util_mean_pct"], warnings(report)) == (50, set())


def test_memory_from_before_the_job_is_named_and_is_not_the_jobs(node, processes):
    with zombie() as dead:
        pids = [dead, processes.outside().pid, 2**22 - 1]  # the last has left no trace
        for minor, pid in enumerate(pids):
            load = Load(pid, "hold", 30000, time.monotonic(), outlives=True)
            node.sim().save_load(node.index(minor), load)
        time.sleep(0.02)  # start times are in hundredths of a second
        node.prolog(JOB, "0,1,2")
        node.wait_for_rows(JOB, 12)
        node.epilog(JOB, "0,1,2")
    report = node.report(JOB)
    named = {f["pid"]: f["memory_mib"] for f in report["findings"] if f["kind"] == "foreign"}
    assert named == dict.fromkeys(pids, 30000)
    assert f"PID {dead} (true, a zombie)" in said(report, "foreign")
    assert warnings(report) == {"foreign", "idle"}
    assert [gpu["memory_peak_mib"] for gpu in report["gpus"]] == [8, 8, 8]


def test_the_limit_in_force_is_shown_also_when_it_changes_and_is_no_drift(node):
    node.configure(capture={"interval": "0.1s"})
    change(node, enforced_limit_mw=450_000)
    node.prolog(JOB, "0,1", "gpu-power=600")
    node.wait_for_rows(JOB, 2)
    change(node, minor=1, enforced_limit_mw=300_000)
    node.wait_for_rows(JOB, 16)
    node.epilog(JOB, "0,1")
    report, text = node.report(JOB), node.cli("report", JOB).stdout
    limits = [[limit["power_w"] for limit in gpu["power_limits"]] for gpu in report["gpus"]]
    assert limits == [[450], [600, 300]]
    assert [gpu["power_held_w"] for gpu in report["gpus"]] == [450, 300]
    assert "600 W, held to 450 W" in text
    assert "was 300 W for part of the job" in text
    assert not kinds(report) & {"drift", "fault"}


@pytest.mark.parametrize("model", ["h100", "v100"])
def test_the_samples_replace_a_counter_that_crawls_or_leaps(node, model):
    node.configure(simulate=f"4x{model}", capture={"interval": "0.1s"})
    change(node, counter_rate=0.016)
    node.prolog(JOB, "0,1,2")
    node.wait_for_rows(JOB, 30)
    change(node, minor=1, energy_mj=10**9)
    node.epilog(JOB, "0,1,2")
    report, line = node.report(JOB), ledger_line(node)
    joules = node.sim().cards[0].model.idle_w * report["duration_s"]
    crawls, leaps, _ = report["gpus"]
    assert [gpu["energy_method"] for gpu in report["gpus"]] == ["integrated"] * 2 + ["counter"]
    assert [crawls["energy_j"], leaps["energy_j"]] == pytest.approx([joules] * 2, rel=0.01)
    assert line["energy_j"] == pytest.approx(report["energy_j"], abs=0.01)
    assert [len(gpu.get("faults", ())) for gpu in line["gpus"]] == [1, 1, 0]
    assert "differ by 9" in said(report, "fault")
    assert "more than the GPU can draw" in said(report, "fault")
    assert "partly estimated" in node.cli("report", JOB).stdout


def test_an_exact_counter_stays_though_every_sample_falls_on_a_peak(node):
    node.configure(simulate="4xv100", capture={"interval": "1s"})
    # The sampler's ticks are on the whole seconds of this clock.
    in_step = time.monotonic() - boot_time() % 1 - 0.1
    node.sim().save_load(node.index(0), Load(os.getpid(), "periodic", 100, in_step))
    node.prolog(JOB)
    node.wait_for_rows(JOB, 3)
    node.epilog(JOB)
    report = node.report(JOB)
    (gpu,) = report["gpus"]
    assert (gpu["energy_method"], said(report, "fault")) == ("counter", "")
    assert gpu["energy_j"] < gpu["power_peak_w"] * report["duration_s"] * 0.8


def test_a_gh200_has_no_fault_says_what_its_energy_covers_and_its_pages_are_not_held(node):
    node.configure(simulate="4xgh200", capture={"interval": "0.1s"})
    node.prolog(JOB)
    node.wait_for_rows(JOB, 6)
    node.epilog(JOB)
    report = node.report(JOB)
    (gpu,) = report["gpus"]
    assert (gpu["energy_method"], gpu["energy_covers"]) == ("counter", "module")
    assert gpu["energy_j"] > 1.5 * gpu["energy_integrated_j"]
    assert (gpu["power_mean_w"], warnings(report)) == (90, {"idle"})
    assert "of the whole module (GPU and CPU)" in node.cli("report", JOB).stdout
    assert "faults" not in ledger_line(node)["gpus"][0]


@pytest.mark.root
@pytest.mark.parametrize("code", [0, NOT_FOUND])
def test_a_busy_process_with_no_samples_and_no_gpm_data_is_unknown(node, processes, code):
    node.sim().set_faults(
        Fault("*GetProcessUtilization", "error", code=code),
        Fault("nvmlGpmMetricsGet", "error", code=NO_DATA),
    )
    node.prolog(JOB)
    process = processes.in_job(JOB)
    for kind in ("hold", "matmul"):  # At rest, no sample is the true answer.
        processes.put_on(process, node.index(0), kind, 30000)
        node.wait_for_rows(JOB, 4)
    process.kill()
    node.epilog(JOB)
    report = node.report(JOB)
    assert [(p["gpus"], p["gpu_util_mean_pct"]) for p in report["processes"]] == [
        ([node.uuid(0)], None)
    ]
    assert (report["gpus"][0]["sm_active_mean_pct"], warnings(report)) == (None, set())


@pytest.mark.root
def test_fifteen_short_programs_with_the_same_memory_are_all_seen(node, processes):
    node.prolog(JOB)
    programs = [processes.in_job(JOB) for _ in range(15)]
    for before, program in zip([None, *programs], programs):
        # No tick sees the GPU between two of them.
        change(node, pinned={"processes": f"{program.pid}:500", "sm_active": "90"})
        if before:
            before.kill()
        node.wait_for_rows(JOB, 2)
    change(node, pinned=None)
    node.epilog(JOB)
    report = node.report(JOB)
    assert {p["pid"] for p in report["processes"] if p["gpus"]} == {p.pid for p in programs}
    assert "can't be seen" not in said(report, "gap")
    assert warnings(report) == set()


def test_xids_go_by_whose_doing_they_are(node):
    raised = [(32, 69, 94, 106), (95, 43, 45), (106, 63, 45), (31, 43)]
    node.prolog(JOB, "0,1,2,3")
    node.wait_for_rows(JOB, 4)
    for minor, xids in enumerate(raised):
        for xid in xids:
            node.sim().raise_xid(node.index(minor), xid)
    node.epilog(JOB, "0,1,2,3")
    report = node.report(JOB)
    found = [f for f in report["findings"] if "xid" in f]
    assert [(f["kind"], f["xid"], "admins" in f["advice"]) for f in found] == [
        ("fault", 95, True), ("xid", 32, False), ("xid", 69, False), ("xid", 94, False),
        ("xid", 31, False),
    ]  # fmt: skip
    assert found[0]["message"].endswith("which led to Xid 43 and 45")
    assert [tuple(gpu["xids"]) for gpu in report["gpus"]] == raised
    assert [len(gpu.get("faults", ())) for gpu in ledger_line(node)["gpus"]] == [0, 1, 0, 0]


def test_on_a_shared_gpu_nobody_is_blamed_for_a_programs_xid(node):
    node.share_gpus()
    for job in (JOB, NEIGHBOUR):
        node.prolog(job)
        node.wait_for_rows(job)
    node.sim().raise_xid(node.index(0), 31)
    for job in (JOB, NEIGHBOUR):
        node.epilog(job)
        (found,) = (f for f in node.report(job)["findings"] if "xid" in f)
        assert (found["kind"], found["severity"]) == ("xid", "note")
        assert "does not say who caused it" in found["message"]


def test_a_clock_that_stays_below_its_lock_is_drift_and_a_dip_is_not(node):
    node.configure(capture={"interval": "0.1s"})
    steady = {"sm_mhz": "1980", "event_reasons": "0x0"}
    change(node, pinned=steady)
    change(node, minor=1, pinned={**steady, "sm_mhz": "1200"})
    node.prolog(JOB, "0,1", "gpu-clock=1980")
    for row in ({**steady, "sm_mhz": "1335"}, steady):
        change(node, pinned=row)
        node.wait_for_rows(JOB, 4)
    node.wait_for_rows(JOB, 28)
    node.epilog(JOB, "0,1")
    (found,) = (f for f in node.report(JOB)["findings"] if f["kind"] == "drift")
    assert found["gpus"] == [f"n1:{node.index(1)}"]
