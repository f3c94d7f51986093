"""The units under a real systemd. `tests/packages/run FAMILY qemu` runs this in its guest."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support import package_node as node
from support.cluster import Cluster
from support.package_family import family, run
from support.package_node import CONFIG, ENFORCE, SLURM_CONF, hook, report, settings, until

UNITS = ("gpuhooks-recover.service", "gpuhooks-recover.timer", "gpuhooks-prune.timer")
SAMPLER = "gpuhooks-sampler@n1.service"


def shown(unit, name):
    return run("systemctl", "show", "--value", "-p", name, unit).stdout.strip()


def sampler():
    """Its process, which must be the unit's, with the unit's limits."""
    until(lambda: node.processes("sampler") and shown(SAMPLER, "MainPID") != "0", "the sampler")
    (process,) = node.processes("sampler")
    assert shown(SAMPLER, "MainPID") == str(process.pid)
    status = Path(f"/proc/{process.pid}/status").read_text()
    assert "NoNewPrivs:\t1" in status and "Seccomp:\t2" in status
    return process


def units_checked():
    results = json.loads(run("gpuhooks", "doctor", "--json", check=False).stdout)
    return [result["level"] for result in results if result["check"] == "units"]


@pytest.mark.parametrize("unit", [UNITS[0], SAMPLER])
def test_the_sandbox_lets_through_the_kernel_log_and_the_controller(unit):
    """With plain commands in the unit's place, since this kernel's log can have no Xid."""
    family.install(family.package())
    run("sysctl", "kernel.dmesg_restrict=1")
    run("ip", "address", "replace", "127.0.0.2/8", "dev", "lo")  # or Slurm resolves no name
    with Cluster(SLURM_CONF.parent, cgroups=False) as cluster:
        commands = (
            "dd if=/dev/kmsg of=/dev/null bs=8k count=1",
            "test -w /sys/devices/system/cpu/cpu0/uevent",  # as an AMD GPU's files are
            "scontrol update NodeName=n1 State=drain Reason=sandbox",
        )
        (folder := Path(f"/run/systemd/system/{unit}.d")).mkdir()
        (folder / "test.conf").write_text(
            "[Service]\nType=oneshot\nRestart=no\nExecStart=\n"
            + "".join(f"ExecStart={command}\n" for command in commands)
        )
        try:
            run("systemctl", "daemon-reload")
            run("systemctl", "start", unit)
        finally:
            shutil.rmtree(folder)
        assert cluster.node_states()["n1"] == "drained"


def test_the_hardened_units_do_their_work_from_install_to_erase():
    node.make_node()
    family.install(family.package())
    assert set(run("systemctl", "is-enabled", *UNITS, check=False).stdout.split()) == {"disabled"}
    archive, metrics = Path("/home/archive"), Path("/etc/metrics")
    run("install", "-d", "-m", "1777", archive)
    paths = f"paths: {{archive: {archive}, textfile: {metrics}}}\n"
    CONFIG.write_text(f"{ENFORCE}baseline: [{{power: 500}}]\n{paths}retention: {{max_age: 1s}}\n")
    Path("/etc/default/gpuhooks").write_text("SLURMD_NODENAME=n1\n")
    Path("/run/gpuhooks/n1/private").mkdir(0o700)
    Path("/run/gpuhooks/n1/private/deadline").write_text("600")  # emulation is slow

    assert units_checked() == ["warn"]
    run("gpuhooks", "enable", "--yes")
    assert set(run("systemctl", "is-active", *UNITS[1:]).stdout.split()) == {"active"}
    run("systemctl", "start", UNITS[0])  # as at boot
    assert units_checked() == ["ok"]
    assert settings() == dict.fromkeys(range(4), (None, 500))
    assert "slurmd.service" in shown(UNITS[0], "Before")
    assert "nvidia-persistenced.service" in shown(UNITS[0], "After")

    hook("prolog", 7, 1, "gpu-power=300")
    node.wait_for_rows(7)
    first = sampler()
    assert "/usr/local/sbin" in first.environ()["PATH"]
    (copy,) = until(lambda: list(archive.glob("65534/7/*/summary.json")), "the sampler's archiver")
    assert copy.stat().st_uid == 65534

    first.kill()
    until(lambda: shown(SAMPLER, "MainPID") not in ("0", str(first.pid)), "systemd to restart it")
    node.wait_for_rows(7)
    second = sampler()
    family.install(family.package())
    assert sampler().pid != second.pid

    hook("epilog", 7, 1)
    assert report(7)["complete"]
    until(lambda: not node.processes(), "the sampler and the filing step to end")
    assert shown(SAMPLER, "ActiveState") == "inactive"
    run("systemctl", "start", "gpuhooks-prune.service")
    assert list(Path("/var/spool/gpuhooks").rglob("summary.json")) == []
    events = map(json.loads, Path("/var/log/gpuhooks/n1.log").read_text().splitlines())
    assert [event for event in events if event["level"] == "error"] == []

    # What a reboot does to a cap: the unit must start its helper again, from inside its sandbox.
    run("gpuhooks", "cap", "400W", "--for", "1h")
    run("systemctl", "stop", "gpuhooks-expiry-*")
    until(lambda: not node.processes("expiry"), "that helper to end")
    run("systemctl", "start", UNITS[0])
    helper, *_ = until(lambda: node.processes("expiry"), "another")
    assert "gpuhooks-expiry" in Path(f"/proc/{helper.pid}/cgroup").read_text()
    run("gpuhooks", "cap", "--lift")

    hook("prolog", 8, 1, "gpu-power=300")
    node.wait_for_rows(8)
    family.erase()
    assert (settings(), node.processes(), os.listdir(metrics)) == ({}, [], [])
    assert list(Path("/etc/systemd").rglob("gpuhooks*")) == []
    assert run("systemctl", "list-units", "--no-legend", "gpuhooks*").stdout == ""
