"""Xids between jobs, which only the kernel log has."""

import os

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.node.health import kernel_log
from gpuhooks.system.deadline import boot_time

XID = "NVRM: Xid (PCI:0000:01:06): 95, pid=7, name=python3, Uncontained: FBHUB"
SICK = {1: {"xid_95": "sick"}}


def test_xids_are_judged_by_their_action(ward):
    grave = (46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158)
    harmless = (8, 11, 13, 31, 32, 43, 45, 63, 68, 69, 80, 92, 94, 137, 154, 163, 171)
    for xid in (*grave, *harmless, 149, 555):
        ward.sim.raise_xid(1, xid)
    unsure = {"xid_149": "degraded", "xid_555": "degraded"}
    assert ward.found() == {1: {f"xid_{xid}": "sick" for xid in grave} | unsure}


def test_one_that_may_be_chance_degrades_only_if_it_comes_again_later(ward):
    for _ in range(3):
        ward.sim.raise_xid(1, 68)
        ward.sim.raise_xid(1, 31)
    assert ward.found() == {}
    ward.let_pass(61)
    ward.sim.raise_xid(1, 68)
    ward.sim.raise_xid(1, 31)
    assert ward.found() == {1: {"xid_68": "degraded"}}


def test_each_line_counts_once(ward):
    ward.sim.raise_xid(1, 95)
    assert ward.found() == SICK
    assert ward.found("--clear", 1) == ward.found() == {}
    ward.sim.raise_xid(1, 95)
    assert ward.found() == SICK


@pytest.mark.parametrize(
    ("text", "priority"),
    [
        (XID, 12),  # written to /dev/kmsg by a process
        (f"NVRM: Xid (PCI:0000:00:06): 31, pid=7, name={XID}", 4),
        (f"audit: name=\n4,9,9,-;{XID}", 4),
        (f"EXT4-fs error: file {XID}", 3),
        ("NVRM: Xid (PCI:[4242]: segfault at 0 ip 0000000000401126", 6),
        ("NVRM: Xid (PCI:0000:77:06): 95, not one of this node's", 4),
        ("NVRM: Xid (PCI:0001:01:06): 95, in another domain", 4),
        ("NVRM: Xid (PCI:::::::): 95, no address", 4),
    ],
)
def test_other_text_does_not_count(ward, text, priority):
    ward.sim.log_kernel(text, priority)
    assert ward.found() == {}


def test_nor_can_it_cure(ward):
    ward.sim.raise_xid(1, 95)
    ward.sim.log_kernel("NVRM: loading NVIDIA UNIX x86_64 Kernel Module", priority=14)
    ward.sim.log_kernel("NVRM: loading N[4242]: segfault at 0")
    ward.sim.cure(0, "reset")
    assert ward.found() == SICK


@pytest.mark.parametrize("looked_between", [False, True])
@pytest.mark.parametrize("cure", ["reset", "reload", "reboot", "counter"])
def test_a_reset_or_reload_cures_what_came_before_it_and_nothing_later(ward, cure, looked_between):
    def restart_counter():
        with ward.sim.changing(1) as state:
            state.energy_mj = 0

    cures = {"reload": ward.sim.reload_driver, "reboot": ward.reboot, "counter": restart_counter}
    cured = cures.get(cure, lambda: ward.sim.cure(1, cure))
    for xid_first, expected in ((True, {}), (False, SICK)):
        with ward.sim.changing(1) as state:
            state.energy_mj += 1e9
        ward.found()
        ward.let_pass(20)
        if xid_first:
            ward.sim.log_kernel(XID, at_s=boot_time() - 10)
            assert not looked_between or ward.found() == SICK
            cured()
        else:
            cured()
            with ward.sim.changing(1) as state:
                state.energy_mj += 800_000  # ten seconds' worth
            ward.sim.log_kernel(XID)
        assert ward.found() == expected


def test_an_xid_from_hours_before_the_first_look_only_degrades(ward_of, monkeypatch):
    ward = ward_of()
    ward.sim.log_kernel(XID, at_s=0)
    monkeypatch.setattr("gpuhooks.node.health.checkup._OLD_S", boot_time() / 2)
    assert ward.found() == {1: {"old_xid": "degraded"}}
    ward.sim.log_kernel(XID, at_s=1)
    assert ward.found()[1]["xid_95"] == "sick"


def test_an_xid_counts_while_the_driver_is_silent_and_finds_its_gpu_later(ward_of):
    ward = ward_of()
    ward.sim.raise_xid(1, 95)
    ward.sim.set_faults(Fault("nvmlInit*", "error", code=9))
    (gpu,) = ward.health()["gpus"]
    assert (gpu["name"], gpu["state"]) == ("GPU at 0000:01:06", "sick")
    ward.sim.set_faults()
    assert ward.found() == SICK


def test_a_gpu_that_fell_off_the_bus_before_the_first_look_is_one_gpu(ward_of):
    ward = ward_of()
    ward.sim.raise_xid(1, 79)
    ward.sim.sicken(1, "lost")
    assert ward.found() == ward.found() == {1: {"xid_79": "sick", "lost": "sick"}}
    ward.sim.sicken(1, "lost", 0)
    assert ward.found() == {}


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "4,812,99999999999,-,caller=T1;",
        "[ 5821.104211] ",
        "<4>[    1.000000] ",
        "[Tue Dec  1 20:00:00 2026] ",
        "Dec  1 20:00:00 n1 kernel: [ 5821.104211] ",
        "2026-12-01T20:00:00.123456+01:00 n1 kernel: ",
    ],
)
def test_a_named_file_is_read_as_dmesg_or_syslog_write_it(ward, prefix):
    log = ward.folder / "kern.log"
    earlier_boot = "NVRM: Xid (PCI:0000:00:06): 79, x", "NVRM: loading NVIDIA UNIX x86_64"
    text = "".join(f"{prefix}{line}\n" for line in (*earlier_boot, XID))
    log.write_bytes(b"\xff\x00\n" + text[:-20].encode())
    ward.configure(kernel_log=str(log))
    assert ward.found() == {}  # its last line is not whole yet
    with open(log, "a") as file:
        file.write(f"{text[-20:]}Dec  1 20:00:00 n1 mallory: {earlier_boot[0]}\n")
    assert ward.found() == SICK
    ward.reboot()
    assert ward.found() == {}
    log.write_text(f"{prefix}{XID}\n" * 9)  # rotated, and longer than the last
    assert ward.found() == SICK


def test_a_simulated_node_never_reads_the_machines_log_and_off_reads_none(ward):
    ward.sim.raise_xid(1, 95)
    ward.configure(kernel_log="off")
    assert ward.found() == {}
    ward.configure(kernel_log="/dev/kmsg")
    assert ward.found() == SICK


def test_the_devices_records_count_once_and_an_overwritten_one_is_passed_over(monkeypatch):
    def look(place):
        answers = iter([
            b"6,1,5,-;usb 1-1: new device\n",
            BrokenPipeError(),
            f"4,7,9,-;{XID}\n SUBSYSTEM=pci\n".encode(),
            BlockingIOError(),
        ])  # fmt: skip

        def read(*_):
            if isinstance(answer := next(answers), OSError):
                raise answer
            return answer

        with monkeypatch.context() as patch:
            patch.setattr(os, "read", read)
            return list(kernel_log._of_device(-1, place, b"NVRM: "))

    place = kernel_log.Place()
    assert (look(place), look(place)) == ([f"4,7,9,-;{XID}".encode()], [])
