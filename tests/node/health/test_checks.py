"""Each check fails on its fault and passes once that is cured, and each false alarm stays quiet."""

import pynvml
import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.policy.health import CHECKS

SICK, DEGRADED = "sick", "degraded"
NEWER_CALLS = {"unrepairable_memory": "UnrepairableMemoryFlag_v1", "repair_pending": "RepairStatus"}
FAULTS = [
    ("h100", "lost", "lost", SICK, "reboot"),
    ("h100", "lost=16", "lost", SICK, "reset"),
    ("h100", "missing", "missing", SICK, "reboot"),
    ("h100", "recovery_action=1", "recovery_action", SICK, "reset"),
    ("h100", "recovery_action=2", "recovery_action", SICK, "reboot"),
    ("h100", "recovery_action=3", "peer_traffic", DEGRADED, "reset"),
    ("h100", "recovery_action=4", "recovery_action", SICK, "reset"),
    ("h100", "remap_failed", "remap_failed", SICK, "replace"),
    ("h100", "remap_pending", "remap_pending", DEGRADED, "reset"),
    ("h100", "remapped_rows=512", "remap_count", DEGRADED, "replace"),
    ("v100", "retired_single_bit=60 retired_double_bit=3", "retired_pages", SICK, "replace"),
    ("v100", "retired_double_bit=16", "retired_double_bit", DEGRADED, "replace"),
    ("v100", "retirement_pending", "retirement_pending", DEGRADED, "reset"),
    ("v100", "ecc", "ecc", SICK, "reset"),
    ("h100", "xid=94 ecc", "ecc_contained", DEGRADED, "reset"),
    ("h100", "ecc_corrected", "ecc_corrected", DEGRADED, "reset"),
    ("h100", "sram_threshold", "sram_threshold", SICK, "replace"),
    ("h100", "unrepairable_memory", "unrepairable_memory", SICK, "replace"),
    ("h100", "repair_pending", "repair_pending", DEGRADED, "reset"),
    ("h100", "nvlinks_down=1", "nvlink_down", SICK, "reset"),
    ("a100", "nvlinks_down=12", "nvlink_down", SICK, "reset"),
    ("h100", "nvlink_errors=1", "nvlink_errors", DEGRADED, "reset"),
    ("h100", "nvlink_crc_errors", "nvlink_errors", DEGRADED, "reset"),
    ("h100", "fabric_state=1", "fabric", SICK, "reboot"),
    ("h100", "fabric_status=999", "fabric", SICK, "reboot"),
    ("h100", "fabric_mask=16", "fabric", SICK, "reboot"),
    ("h100", "fabric_mask=1", "fabric_limited", DEGRADED, "reboot"),
    ("h100", "pcie_width=8", "pcie_width", DEGRADED, "replace"),
    ("h100", "pcie_replays", "pcie_replays", DEGRADED, "reset"),
    ("h100", "slowdown=72", "slowdown", DEGRADED, "replace"),
    ("h100", "slowdown=136", "slowdown", DEGRADED, "replace"),
]


def sicken(ward, ills, gpu=1):
    assert ward.run("simulate", "sicken", *ills.split(), "--gpu", gpu)[0] == 0


@pytest.mark.parametrize(("model", "ills", "check", "level", "cure"), FAULTS)
def test_a_fault_shows_on_its_gpu_until_it_is_cured(ward_of, model, ills, check, level, cure):
    if check in NEWER_CALLS and not hasattr(pynvml, f"nvmlDeviceGet{NEWER_CALLS[check]}"):
        pytest.skip("this nvidia-ml-py lacks the call")
    ward = ward_of(f"2x{model}")
    assert ward.found() == {}
    ward.let_pass(61)
    sicken(ward, ills)
    assert ward.found() == ward.found() == {1: {check: level}}
    assert ward.run("simulate", cure, "--gpu", 1)[0] == 0
    assert ward.found() == {}
    logged = [(event["event"], event["check"], event["gpu"]) for event in ward.events()]
    assert logged == [(name, check, ward.sim.uuids[1]) for name in (f"gpu_{level}", "gpu_cured")]


def test_every_check_has_a_fault_above_or_a_test_of_its_own():
    assert set(CHECKS) - {fault[2] for fault in FAULTS} == {
        "nvlink_inactive", "old_xid", "unrestored",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("gpus", "ills"),
    [
        pytest.param("a100_pcie", "", id="no NVLink bridge"),
        pytest.param("a100_pcie", "nvlinks_down=8", id="one bridge of three"),
        pytest.param("a100", "nvlinks_down=12", id="a virtual machine with one GPU"),
        pytest.param("gh200", "", id="a module by itself, with the OS's pages in its memory"),
        pytest.param("a100:1g.5gb+3g.20gb", "", id="MIG hides links and remapped rows"),
        pytest.param("h100", "recovery_action=5", id="IMEX is not ready"),
        pytest.param("h100", "fabric_state=2 nvlinks_down=9", id="the fabric is starting"),
        pytest.param("h100", "fabric_mask=426", id="the fabric's flags all say false"),
        pytest.param("h100", "", id="an idle GPU has a low PCIe generation"),
        pytest.param("h100", "slowdown=8", id="a clock is changing"),
        pytest.param("h100", "slowdown=37", id="idle, the power cap and the driver's own cooling"),
        pytest.param("h100", "ecc=3 ecc_aggregate=7", id="old ECC counts"),
        pytest.param("h100", "remapped_rows=511 nvlink_errors pcie_replays", id="other old counts"),
        pytest.param("v100", "retired_single_bit=47 retired_double_bit=15", id="just under"),
        pytest.param("display", "", id="most calls are not supported"),
    ],
)
def test_a_false_alarm_stays_quiet(ward_of, gpus, ills):
    ward = ward_of(gpus)
    if ills:
        sicken(ward, ills, gpu=0)
    assert ward.found() == {}
    ward.let_pass(120)
    assert ward.found() == {}
    assert ward.events() == []


def test_a_process_its_memory_the_power_cap_and_a_sites_low_clock_stay_quiet(ward):
    ward.sim.save_load(0, Load(1, "matmul", 70_000, 0, outlives=True))
    ward.sim.save_load(1, Load(2, "hold", 66, 0, outlives=True))
    with ward.sim.changing(1) as state:
        state.application_clocks = [2619, 345]
    assert ward.found() == {}


def test_links_that_go_down_because_mig_was_turned_on_stay_quiet(ward_of):
    assert ward_of("a100").found() == {}
    assert ward_of("a100:7g.40gb").found() == {}


def test_a_link_that_was_never_up_only_degrades_and_one_that_was_stays_down_over_a_reboot(ward_of):
    ward = ward_of()
    sicken(ward, "nvlinks_down=2", gpu=0)
    assert ward.found() == {0: {"nvlink_inactive": DEGRADED}}
    sicken(ward, "nvlinks_down=1")
    assert ward.found()[1] == {"nvlink_down": SICK}
    ward.reboot()
    sicken(ward, "nvlinks_down=1")
    assert ward.found() == {1: {"nvlink_down": SICK}}


def test_a_fabric_that_never_finishes_starting_degrades(ward):
    sicken(ward, "fabric_state=2")
    assert ward.found() == {}
    ward.let_pass(601)
    assert ward.found() == {1: {"fabric_limited": DEGRADED}}


def test_a_contained_error_does_not_excuse_a_later_one(ward):
    sicken(ward, "xid=94 ecc")
    assert ward.found() == {1: {"ecc_contained": DEGRADED}}
    ward.let_pass(61)
    sicken(ward, "ecc")
    assert ward.found()[1]["ecc"] == SICK


@pytest.mark.parametrize(
    "fault",
    [
        Fault("*RemappedRows", "wild", value=1, times=1),
        Fault("*RemappedRows", "wild", value=1, every=2, gpu=1),
        Fault("*TotalEccErrors", "wild", value=9, times=1),
        Fault("*FieldValues", "wild", value=1, times=1),
        Fault("*FieldValues", "wild", value=0, times=2),
        Fault("*CurrPcieLinkWidth", "wild", value=4, times=1),
        Fault("*FabricInfoV", "wild", value=1, times=1),
        Fault("*RemappedRows", "error", code=15, times=1),
        Fault("*HandleByIndex*", "error", code=15, times=1),
        Fault("*GetCount*", "wild", value=1, times=1),
        *(
            Fault(call, effect, code=code)
            for call in ("*RemappedRows", "*Ecc*", "*FieldValues", "*Fabric*", "*Pcie*", "*epair*")
            for effect, code in (("wild", 0), ("missing", 0), ("error", 999))
        ),
        Fault("nvmlDeviceGet*", "wild"),
        Fault("nvmlDeviceGet*", "garbled"),
        Fault("*GpuFabricInfo*", "garbled"),
        *(Fault("nvmlDeviceGet*", "error", code=code) for code in (3, 4, 9, 10, 999)),
    ],
    ids=lambda fault: f"{fault.call} {fault.effect} {fault.value} {fault.code} {fault.times}",
)
def test_a_one_off_impossible_or_missing_answer_makes_no_ailment(ward, fault):
    ward.sim.set_faults(fault)
    assert [gpu["reasons"] for gpu in ward.health()["gpus"]] == [[], []]
    ward.sim.set_faults()
    assert ward.found() == {}
    assert ward.events() == []


@pytest.mark.parametrize(
    "fault",
    [
        Fault("*TotalEccErrors", "wild", value=0, times=1),
        Fault("*TotalEnergy*", "wild", value=0, times=1),
        Fault("*RemappedRows", "wild", value=0, times=1),
        Fault("*RemappedRows", "error"),
        Fault("nvmlInit*", "error", code=9),
    ],
    ids=lambda fault: f"{fault.call} {fault.effect}",
)
def test_nor_does_such_an_answer_cure_one(ward, fault):
    sicken(ward, "ecc=2 xid=48 remap_failed", gpu=0)
    ward.found()
    ward.sim.set_faults(fault)
    reasons = ward.health()["gpus"][0]["reasons"]
    assert {reason["check"] for reason in reasons} == {"ecc", "xid_48", "remap_failed"}


def test_a_driver_without_the_fields_is_asked_link_by_link(ward_of):
    ward = ward_of()
    ward.sim.set_faults(Fault("*FieldValues", "missing"), Fault("*EventReasons", "missing"))
    assert ward.found() == {}
    sicken(ward, "nvlinks_down=3 slowdown=128")
    assert ward.found() == {1: {"nvlink_down": SICK, "slowdown": DEGRADED}}


def test_the_site_changes_the_table_also_for_what_is_already_found(ward):
    sicken(ward, "pcie_width xid=109 ecc remap_failed")
    assert set(ward.found()[1]) == {"pcie_width", "xid_109", "ecc", "remap_failed"}
    checks = {"pcie-width": "sick", "ecc": "degraded", "remap_failed": "ignore"}
    ward.configure(checks=checks, xids={109: "ignore", 31: "sick"})
    sicken(ward, "xid=31", gpu=0)
    assert ward.found() == {0: {"xid_31": SICK}, 1: {"pcie_width": SICK, "ecc": DEGRADED}}
