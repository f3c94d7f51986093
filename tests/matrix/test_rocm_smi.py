"""AMD's own library reads the simulator's files, and must agree with our backend.

`tests/matrix/run rocm-smi` installs the library and runs this. Plain files accept any write, so
this checks layouts, units and the order of writes, and not what the driver refuses.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuhooks.hardware.amd.backend import AmdBackend
from gpuhooks.hardware.amd.sysfs import KFD, Sysfs
from gpuhooks.hardware.device import AMDGPU_DEVICES, Simulation
from gpuhooks.hardware.simulator.amdgpu import SimulatedSysfs
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.system.deadline import Deadline

LIBRARY = os.environ.get("GPUHOOKS_TEST_ROCM_SMI")
pytestmark = pytest.mark.skipif(not LIBRARY, reason="run `tests/matrix/run rocm-smi`")
# The library's setters refuse a virtual machine, and its locks go in /dev/shm.
ENTER = """
mount --bind "$0/sys" /sys && mount --bind "$0/cpuinfo" /proc/cpuinfo &&
mount --bind "$0/dev" /dev && exec strace -qq -y -s 80 -e trace=write,writev -o "$0/writes" "$@"
"""


def copy(sysfs, path, to):
    if (names := sysfs.names(path)) or path.endswith("/proc"):
        to.mkdir(parents=True)
        for name in names:
            copy(sysfs, f"{path}/{name}", to / name)
    else:
        to.write_bytes(sysfs.read(path))


def link(root, path, target):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).symlink_to(os.path.relpath(target, (root / path).parent))


def lay_out(sysfs, root):
    """The simulator's files at one moment, and the links by which the library finds them."""
    node = sysfs.node
    copy(sysfs, KFD, root / KFD[1:])
    copy(sysfs, "/sys/module/amdgpu", root / "sys/module/amdgpu")
    (root / "sys/module/amdgpu/initstate").write_text("live\n")
    for folder in (root / KFD[1:] / "topology/nodes").iterdir():
        for name in ("io_links", "p2p_links"):
            (folder / name).mkdir()
    for folder in ("dev/dri", "dev/shm"):
        (root / folder).mkdir(parents=True)
    (root / "dev/kfd").touch()
    (root / "cpuinfo").write_text(Path("/proc/cpuinfo").read_text().replace("hypervisor", ""))
    for index, minor in enumerate(node.minors):
        address = node.address(index)
        device = root / "sys/devices/pci0000:00" / address
        copy(sysfs, f"{AMDGPU_DEVICES}/{address}", device)
        link(root, f"{AMDGPU_DEVICES[1:]}/{address}", device)
        link(root, f"sys/class/hwmon/hwmon{index}", device / f"hwmon/hwmon{index}")
        for name in (f"card{minor - 128}", f"renderD{minor}"):
            link(device, f"drm/{name}/device", device)
            link(root, f"sys/class/drm/{name}", device / "drm" / name)
            (root / "dev/dri" / name).touch()


def ask_rocm_smi(root):
    """What it has read, and what it has written to which file."""
    script = Path(__file__).with_name("rocm_smi_reads.py")
    command = ["unshare", "--mount", "sh", "-c", ENTER, root, sys.executable, script, LIBRARY]
    done = subprocess.run([*command, "250", "600", "1200"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    writes = re.findall(r'</sys/[^>]*/(\w+)>, [^"]*"([^"]*)"', (root / "writes").read_text())
    return json.loads(done.stdout), [(name, text.removesuffix("\\n")) for name, text in writes]


@pytest.mark.parametrize("spec", ["4xmi250x", "4xmi210", "4xmi300x"])
def test_rocm_smi_reads_what_we_do_and_writes_what_we_do(tmp_path, spec):
    simulation = Simulation(str(tmp_path / "simulator"), "n1", spec, minors=[2, 0, 3, 1])
    sysfs, root = SimulatedSysfs(simulation), tmp_path / "root"
    sysfs.node.save_load(1, Load(os.getpid(), "matmul", 5000, time.monotonic() - 5))
    lay_out(sysfs, root)
    still = AmdBackend(None, Sysfs(str(root)))
    gpus = still.inventory(Deadline(10)).gpus
    ours = {gpu.uuid: still.device(gpu.uuid).telemetry().read(0).values for gpu in gpus}
    energy_mj = {gpu.uuid: still.device(gpu.uuid).energy_mj() for gpu in gpus}

    theirs, their_writes = ask_rocm_smi(root)
    assert len(theirs) == len(gpus) == 4
    for gpu, its in zip(gpus, theirs):
        assert f"{its['bdf'] >> 32:08X}:{its['bdf'] >> 8 & 0xFF:02X}:00.0" == gpu.pci_bus_id
        assert (f"GPU-{its['unique_id']:016x}", its["minor"]) == (gpu.runtime_uuid, gpu.minor)
        assert f"0x{its['device_id']:04X}1002" == gpu.device_id
        assert its["memory_total"] == gpu.memory_mib * 2**20
        assert its["memory_used"] == ours[gpu.uuid]["memory_used_mib"] * 2**20
        assert its["busy_pct"] == ours[gpu.uuid]["util_pct"]
        group = gpu.power_group or [gpu.uuid]
        if gpu.uuid != group[0]:
            assert its["energy_uj"] == its["cap_uw"] == 0
            continue
        assert its["cap_uw"] == gpu.power_default_w * 1e6
        watts = sum(ours[uuid]["power_w"] for uuid in group)
        assert its["power_uw"] / 1e6 == pytest.approx(watts, abs=0.11)
        # It rounds the counter's unit of 2**-16 J to 15.3 microjoules.
        expected_uj = sum(map(energy_mj.get, group)) * 1000 * 15.3e-6 * 2**16
        assert its["energy_uj"] == pytest.approx(expected_uj, rel=1e-5)

    controls = AmdBackend(simulation, sysfs).device(gpus[0].uuid).controls()
    controls["power_limit"].write([250])
    controls["clock_range"].write([600, 1200])
    controls["clock_range"].write([])
    our_writes = (write.split("=") for _, write in sysfs.node.writes())
    assert [(name, re.sub(r"_(?=\d)", " ", text)) for name, text in our_writes] == their_writes
