"""`gpuhooks health`: what it prints, --clear, missing GPUs, reboots and a silent driver."""

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.node.health import register


def states(ward):
    health = ward.health()
    return health["state"], [gpu["state"] for gpu in health["gpus"]]


def test_the_first_line_is_a_reason_and_each_ailment_has_its_cure(ward):
    assert ward.run("health")[0] == 0
    ward.sim.sicken(0, "pcie_width")
    status, printed = ward.run("health")
    assert status == 0
    assert printed.out.startswith("Node n1 (simulated): degraded (GPU 0: its PCIe link has 8 of")
    ward.sim.sicken(1, "remap_failed")
    status, printed = ward.run("health")
    first, *_, gpu, cause, cure = printed.out.splitlines()
    assert (status, first) == (1, "Node n1 (simulated): sick (GPU 1: a row remap failed)")
    assert gpu == f"GPU 1: sick ({ward.sim.uuids[1]}, 0000:01:06)"
    assert cause.startswith("  a row remap failed (since 20")
    assert cure == "    cure: replace the GPU"


@pytest.mark.parametrize(
    ("ill", "news"),
    [
        (("ecc", 2), ("ecc", 1)),
        (("remap_failed",), ("remapped_rows", 9)),
        (("recovery_action", 1), ("recovery_action", 2)),
        (("nvlinks_down", 1), ("nvlinks_down", 2)),
        (("remap_failed",), ("xid", 64)),
    ],
)
def test_clearing_sticks_until_something_new_happens(ward, ill, news):
    ward.sim.sicken(1, *ill)
    assert ward.found("--clear", 1) == ward.found() == {}
    assert [event["event"] for event in ward.events()] == ["gpu_sick", "gpu_cleared"]
    ward.sim.sicken(1, *news)
    assert states(ward) == ("sick", ["healthy", "sick"])


def test_a_cleared_fault_that_goes_and_comes_back_is_new(ward):
    for _ in range(2):
        ward.sim.sicken(1, "fabric_state", 1)
        assert ward.found() == {1: {"fabric": "sick"}}
        assert ward.found("--clear", "all") == {}
        ward.sim.sicken(1, "fabric_state", 3)
        assert ward.found() == {}


def test_clear_takes_an_index_a_uuid_or_an_address_and_touches_no_other_gpu(ward):
    for name in ("1", ward.sim.uuids[1].upper(), "00000000:01:06.0"):
        ward.sim.raise_xid(0, 95)
        ward.sim.raise_xid(1, 95)
        assert list(ward.found("--clear", name)) == [0]
    for name in ("2", "-1", "", "GPU-", "0,7"):
        status, printed = ward.run("health", f"--clear={name}")
        assert (status, "give 0, 1, a UUID or all" in printed.err) == (2, True)
    assert list(ward.found()) == [0]


@pytest.mark.parametrize("ill", ["lost", "missing"])
def test_a_gpu_that_is_gone_cannot_be_cleared(ward, ill):
    ward.sim.sicken(1, ill)
    found = ward.health("--clear", 1)
    assert found["state"] == "sick"
    assert "GPU 1 can't be cleared" in found["problems"][0]


def test_only_what_a_reboot_does_not_cure_outlasts_it_and_so_does_its_clearing(ward):
    ward.sim.sicken(0, "remap_failed")
    ward.sim.raise_xid(1, 95)
    ward.found()
    ward.reboot()
    (chart,) = register.load(ward.layout).sick
    assert (chart.uuid, chart.index, chart.pci) == (ward.sim.uuids[0], 0, "0000:00:06")
    assert ward.found("--clear", 0) == {}
    ward.reboot()
    assert ward.found() == {}


def test_a_gpu_that_was_swapped_for_another_takes_its_ailments_with_it(ward):
    ward.sim.sicken(1, "remap_failed")
    ward.found()
    with register.editing(ward.layout) as book:
        book.gpus[0].uuid = "GPU-that-was-taken-out"
    ward.sim.cure(1, "replace")
    ward.reboot()
    assert ward.found() == {}


@pytest.mark.parametrize("gres", ["Name=gpu File=/dev/nvidia[0-1]", "AutoDetect=nvml"])
def test_a_gpu_that_was_never_seen_is_missing_if_slurm_counts_on_it(ward_of, gres):
    ward = ward_of()
    ward.set_gres(2, gres)
    ward.sim.sicken(0, "missing")
    (reason,) = ward.health()["gpus"][-1]["reasons"]
    assert reason["cause"].startswith("the driver shows 1 of the 2 GPUs that Slurm has")
    ward.set_gres(1, gres.replace("[0-1]", "1"))
    assert ward.found() == {}


def test_without_slurms_word_a_gpu_is_missing_if_the_node_had_it(ward):
    (ward.folder / "slurm.conf").unlink()
    ward.sim.sicken(0, "missing")
    assert {gpu["uuid"]: gpu["state"] for gpu in ward.health()["gpus"]} == dict(
        zip(ward.sim.uuids, ("sick", "healthy"))
    )
    assert ward.found("--clear", ward.sim.uuids[0]) == ward.found() == {}


@pytest.mark.parametrize(
    ("gpus", "count", "gres"),
    [
        ("a100:1g.5gb+3g.20gb+3g.20gb", 3, "AutoDetect=nvml"),
        ("h100", 3, "Name=gpu File=/dev/nvidia0\nName=gpu File=/dev/dri/renderD[128-129]"),
        ("h100", 4, "Name=gpu Count=4"),
        ("h100", 1, "Name=gpu File=/dev/nvidia[0-3]"),
        ("h100,display", 1, "Name=gpu File=/dev/nvidia0"),
    ],
)
def test_slices_and_other_vendors_gpus_are_not_missing(ward_of, gpus, count, gres):
    ward = ward_of(gpus)
    ward.set_gres(count, gres)
    assert ward.found() == {}


@pytest.mark.parametrize(
    "fault",
    [
        *(Fault("nvmlInit*", "error", code=code) for code in (9, 12, 18)),
        Fault("*GetCount*", "wild", value=0),
    ],
)
def test_a_driver_that_is_absent_or_loading_is_unknown(ward, fault):
    ward.sim.set_faults(fault)
    assert states(ward) == ("unknown", ["unknown", "unknown"])
    assert "driver" in ward.run("health")[1].err


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Fault("nvmlInit*", "hang"), ["unknown", "sick"]),
        (Fault("*RemappedRows", "hang", gpu=0), ["unknown", "sick"]),
        (Fault("*RemappedRows", "hang", gpu=1), ["healthy", "sick"]),
    ],
)
def test_a_driver_that_hangs_is_unknown_in_time_and_cures_nothing(ward, fault, expected):
    ward.sim.sicken(1, "remap_failed")
    ward.found()
    ward.configure(deadline="2s")
    ward.sim.set_faults(fault)
    assert states(ward) == ("sick", expected)
    ward.sim.set_faults()


def test_a_torn_register_is_begun_afresh(ward):
    ward.sim.sicken(1, "remap_failed")
    ward.found()
    for path in (ward.folder / "root").rglob("*"):
        if path.is_file() and "health" in str(path.relative_to(ward.folder)):
            path.write_text('{"gpus": [')
    assert ward.found() == {1: {"remap_failed": "sick"}}


@pytest.mark.parametrize(
    ("argv", "status", "said"),
    [
        ("sicken", 0, "remap_failed=1"),
        ("sicken gout --gpu 0", 2, "lists the ills"),
        ("sicken xid=-1 --gpu 0", 2, "needs a whole number"),
        ("sicken xid", 2, "needs --gpu N, from 0 to 1"),
        ("reset --gpu 2", 2, "needs --gpu N, from 0 to 1"),
        ("reset 1", 2, "name a GPU with --gpu"),
        ("reset --gpu 1", 1, "only a reboot"),
    ],
)
def test_the_simulators_knobs_say_what_is_wrong(ward, argv, status, said):
    ward.sim.sicken(1, "lost")
    code, printed = ward.run("simulate", *argv.split())
    assert (code, said in printed.out + printed.err) == (status, True)
