"""The driver hangs, lies, loses a GPU, reloads or is not there."""

import json
import os
from pathlib import Path

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from support.site import kinds, said, until

pytestmark = pytest.mark.slow
REQUEST = "gpu-clock=1320 gpu-power=300"
SET = {"clock": [1320, 1320], "power": 300}
GPU_IS_LOST, DRIVER_NOT_LOADED, UNKNOWN = 15, 9, 999


def hang(node, call, minor=None, deadline="3s"):
    """It lasts until the test lifts it, so a hook that returns has given up on it."""
    node.configure(deadline=deadline)
    node.sim().set_faults(Fault(call, "hang", None if minor is None else node.index(minor)))


def restores(node, job):
    gpus = node.report(job)["gpus"]
    return [{setting["restore"] for setting in gpu["settings"].values()} for gpu in gpus]


def dirty(node):
    status = json.loads(node.cli("status", "--json", check=False).stdout)
    return [gpu["uuid"] for gpu in status["gpus"] if gpu["dirty"]]


def test_a_setter_that_completes_after_its_job_has_ended_is_undone(node):
    hang(node, "*SetGpuLockedClocks", 0)
    node.prolog(7, "0,1", REQUEST)
    assert "did not answer in time" in node.task_prolog(7, "0,1", status=1)
    assert node.changed() == {}
    node.prolog(8, "2", REQUEST)
    node.epilog(7, "0,1")
    assert dirty(node) == [node.uuid(0)]
    assert restores(node, 7) == [{"pending"}, {"done"}]

    node.sim().set_faults()
    until(lambda: restores(node, 7) == [{"done"}, {"done"}], "the late call to be undone")
    assert (node.index(0), "nvmlDeviceSetGpuLockedClocks") in node.sim().writes()
    assert node.changed() == {2: SET}
    node.epilog(8, "2")
    node.assert_at_rest()
    assert "gpu_abandoned" in node.logged()


def test_a_reset_that_hangs_spares_the_other_gpus_and_yields_to_the_next_job(node):
    node.configure(deadline="5s")
    node.prolog(7, "0,1", REQUEST)
    hang(node, "*ResetGpuLockedClocks", 0)
    assert "could not put back" in node.epilog(7, "0,1")
    assert node.changed() == {0: SET}
    with node.start("prolog", node.variables(8, "0", "gpu-clock=900")) as prolog:
        until(lambda: list(Path(node.layout().claims).glob("8.*/claim.json")), "the next claim")
        node.sim().set_faults()
        assert prolog.wait() == 0
    assert node.task_prolog(8).startswith("export")
    assert node.changed() == {0: {"clock": [900, 900]}}
    node.epilog(8)
    node.assert_at_rest()


@pytest.mark.parametrize("call", ["nvmlInit*", "*GetCount*", "*GetHandleByIndex*"])
@pytest.mark.long(but=1)
def test_a_driver_that_hangs_as_a_whole(node, call):
    hang(node, call)
    with node.start("prolog", node.variables(8, "1")) as observed:
        node.prolog(7, "0", REQUEST)
        assert observed.wait() == 0
    assert "did not answer" in node.task_prolog(7, status=1)
    assert "nothing is changed" in node.task_prolog(8, "1")
    node.epilog(7)
    node.epilog(8, "1")
    node.assert_at_rest()
    assert "did not answer" in said(node.report(8), "fault")


def test_a_gpu_that_hangs_holds_up_neither_the_hooks_nor_the_samples_of_others(node):
    node.configure(deadline="5s")
    node.prolog(7, "0,1", REQUEST)
    hang(node, "*", 0)
    node.prolog(8, "2", REQUEST)
    assert node.changed() == {0: SET, 1: SET, 2: SET}
    node.wait_for_rows(7, 14)  # for long enough to be a gap
    assert {row["gpu"] for row in node.rows(7)[-3:]} == {node.uuid(1)}
    node.epilog(7, "0,1")
    assert node.changed() == {0: SET, 2: SET}
    node.epilog(8, "2")
    node.sim().set_faults()
    node.assert_at_rest()
    assert "no samples for" in said(node.report(7), "gap")


def test_a_slow_reading_is_not_lost_to_a_long_interval(node):
    node.sim().set_faults(Fault("*GetUtilizationRates", "delay", seconds=1.3))
    node.prolog(7, "0", "gpu-sample=60s")
    node.wait_for_rows(7)
    assert node.rows(7)[0]["util_pct"] == "0"


def test_without_persistence_mode_the_counter_still_serves(node):
    with node.sim().changing(node.index(0)) as state:
        state.persistence = 0
    node.prolog(7)
    node.wait_for_rows(7, 2)
    node.epilog(7)
    report = node.report(7)
    assert (report["gpus"][0]["energy_method"], said(report, "fault")) == ("counter", "")
    assert report["gpus"][0]["power_mean_w"] == pytest.approx(80, rel=0.2)


@pytest.mark.parametrize("code", [GPU_IS_LOST, UNKNOWN])
@pytest.mark.long(but=1)
def test_a_lost_gpu(node, code):
    node.configure(health={"drain": False})
    node.prolog(7, "0,1", REQUEST)
    node.wait_for_rows(7, 6)
    node.sim().set_faults(Fault("*", "error", node.index(1), code))
    node.wait_for_rows(7, 3)
    node.prolog(8, "2", REQUEST)
    node.epilog(7, "0,1")
    assert node.changed() == {1: SET, 2: SET}
    report = node.report(7)
    assert restores(node, 7) == [{"done"}, {"failed"}]
    assert [gpu["energy_method"] for gpu in report["gpus"]] == ["counter", "integrated"]
    assert 0 < report["gpus"][1]["energy_j"] < report["gpus"][0]["energy_j"]
    assert "could not be put back" in said(report, "fault")
    assert node.cli("recover", check=False).returncode == 1

    node.sim().set_faults()
    node.prolog(9, "1")
    assert node.changed() == {2: SET}
    assert restores(node, 7) == [{"done"}, {"done"}]


def test_each_setting_is_restored_by_itself_and_failing_the_epilog_is_the_admins_choice(node):
    node.prolog(7, "0", REQUEST)
    node.prolog(8, "1", REQUEST)
    node.prolog(9, "2", "gpu-power=300")
    node.sim().set_faults(Fault("*ResetGpuLockedClocks", "error"))
    node.epilog(7)
    node.configure(drain_unrestored=True)
    assert node.uuid(1) in node.epilog(8, "1", status=1)
    node.epilog(9, "2")
    assert node.changed() == {0: {"clock": [1320, 1320]}, 1: {"clock": [1320, 1320]}}
    settings = node.report(7)["gpus"][0]["settings"]
    assert (settings["clock"]["restore"], settings["power"]["restore"]) == ("failed", "done")
    node.sim().set_faults()
    assert "clean again" in node.cli("recover").stdout
    node.assert_at_rest()
    assert "gpu_not_restored" in node.logged()


def test_a_failure_on_one_gpu_rolls_back_the_others(node):
    node.sim().set_faults(Fault("*SetPowerManagementLimit", "error", node.index(1), code=3))
    node.prolog(7, "0,1", REQUEST)
    assert "gpu-power=300 is refused" in node.task_prolog(7, "0,1", status=1)
    assert node.changed() == {}
    node.prolog(8, "1,2", f"{REQUEST} gpu-optional")
    assert "gpu-power=300 is not applied" in node.task_prolog(8, "1,2")
    assert node.changed() == {1: {"clock": [1320, 1320]}, 2: SET}


def test_no_driver(node):
    node.sim().set_faults(Fault("nvmlInit*", "error", code=DRIVER_NOT_LOADED))
    node.prolog(7, "0", REQUEST)
    assert "no usable NVIDIA driver" in node.task_prolog(7, status=1)
    node.epilog(7)
    node.assert_at_rest()
    assert node.report(7)["energy_j"] is None


@pytest.mark.parametrize(
    ("symbol", "lost"),
    [
        ("*RunningProcesses_v3", set()),
        ("*RunningProcesses*", {"process"}),
        ("*GetCurrentClocksEventReasons", set()),
        ("nvmlGpm*", {"sm_active_pct", "tensor_active_pct", "dram_active_pct"}),
        ("*GetJpgUtilization", {"jpg_pct"}),
        ("*GetMemoryInfo_v2", set()),
    ],
)
@pytest.mark.long(but=2)
def test_a_missing_symbol_loses_only_its_own_values(node, symbol, lost):
    node.sim().set_faults(Fault(symbol, "missing"))
    with node.sim().changing(node.index(0)) as state:
        state.pinned = {"processes": f"{os.getpid()}:100"}
    node.prolog(7, "0", REQUEST)
    node.wait_for_rows(7, 4)
    node.epilog(7)
    rows, report = node.rows(7), node.report(7)
    missing = {column for column in rows[0] if not any(row[column] for row in rows)}
    assert missing | ({"process"} if "foreign" not in kinds(report) else set()) == lost
    assert "fault" not in kinds(report)


def test_a_driver_without_locked_clocks_gets_application_clocks(node):
    node.sim().set_faults(Fault("*GpuLockedClocks", "missing"))
    node.prolog(7, "0", "gpu-clock=1320")
    assert node.changed() == {0: {"application": [2619, 1320]}}
    node.epilog(7)
    node.assert_at_rest()


def test_a_driver_reload_loses_neither_the_settings_nor_the_energy(node):
    with node.sim().changing(node.index(0)) as state:
        state.energy_mj = 10**9
    node.prolog(7, "0", REQUEST)
    node.wait_for_rows(7, 3)
    node.sim().reload_driver()
    until(lambda: node.changed() == {0: SET}, "the settings to be applied again")
    node.wait_for_rows(7, 3)
    node.epilog(7)
    node.assert_at_rest()
    report = node.report(7)
    assert "went backwards" in said(report, "fault")
    assert report["gpus"][0]["energy_method"] == "integrated"
    assert 80 <= report["gpus"][0]["power_mean_w"] <= 115


@pytest.mark.parametrize(("at_end", "finding"), [("5", "went backwards"), ("900000", "differ by")])
@pytest.mark.long(but=1)
def test_a_counter_that_goes_backwards_or_stands_still(node, at_end, finding):
    def pin(millijoules):
        with node.sim().changing(node.index(0)) as state:
            state.pinned = {"energy_mj": millijoules}

    pin("900000")
    node.prolog(7)
    node.wait_for_rows(7, 9)
    pin(at_end)
    node.epilog(7)
    report = node.report(7)
    assert report["energy_j"] == pytest.approx(80 * report["duration_s"], rel=0.01)
    assert finding in said(report, "fault")


def test_a_setter_that_does_nothing_is_caught_by_reading_back(node):
    node.sim().set_faults(Fault("*SetPowerManagementLimit", "ignore"))
    node.prolog(7, "0", REQUEST)
    assert "yet it reads [700.0]" in node.task_prolog(7, status=1)
    node.epilog(7)
    node.assert_at_rest()
    assert "setting_failed" in node.logged()


def test_a_setting_that_cannot_be_read_back_is_undone(node):
    node.sim().set_faults(Fault("*GetPowerManagementLimit", "error", code=3, every=2, times=1))
    node.prolog(7, "0", "gpu-power=300")
    assert "could not be read back" in node.task_prolog(7, status=1)
    node.epilog(7)
    node.assert_at_rest()


def test_a_lock_that_does_nothing_is_caught_by_the_sampler(node):
    node.sim().set_faults(Fault("*SetGpuLockedClocks", "ignore"))
    with node.sim().changing(node.index(0)) as state:
        state.pinned = {"sm_mhz": "1980"}
    node.prolog(7, "0", REQUEST)
    node.wait_for_rows(7, 3)
    node.epilog(7)
    report = node.report(7)
    assert "clock 1320 did not hold" in said(report, "drift")
    assert report["gpus"][0]["sm_clock_mean_mhz"] == 1980
