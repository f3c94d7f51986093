"""The AMD backend, on tables and trees that are built here, and on the simulator's files."""

import errno
import os
import struct
import time

import pytest

from gpuhooks.hardware import errors
from gpuhooks.hardware.amd import metrics
from gpuhooks.hardware.amd.backend import AmdBackend
from gpuhooks.hardware.amd.sysfs import KFD, Sysfs
from gpuhooks.hardware.device import AMDGPU_DEVICES, ClockRange, Simulation
from gpuhooks.hardware.readings import Reason
from gpuhooks.hardware.simulator.amdgpu import SimulatedSysfs
from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.hardware.vendors import count_simulated, vendor_of
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import InputError

# The size, and the offsets of watts, energy and the clock.
LAYOUTS = {
    3: (120, 22, 24, 54), 4: (288, 10, 24, 240), 5: (360, 10, 88, 312), 6: (1664, 10, 16, 264),
    7: (2208, 10, 24, 296), 8: (3872, 10, 24, 296),
}  # fmt: skip
LEVEL, RANGE = "power_dpm_force_performance_level", "pp_od_clk_voltage"


def table(revision, watts=412, joules=1000, mhz=1410):
    if revision == 9:
        entries = [(999, 4, "3I", [1, 2, 3]), (3, 2, "H", [watts]), (33, 4, "I", [mhz])]
        entries.append((7, 6, "Q", [joules << 16]))
        body = b"".join(
            struct.pack(f"<Q{code}", len(values) | number << 10 | kind << 20, *values)
            for number, kind, code, values in entries
        )
        return struct.pack("<HBBi", 8 + len(body), 1, 9, len(entries)) + body
    size, *offsets = LAYOUTS[revision]
    data = bytearray(struct.pack("<HBB", size, 1, revision).ljust(size, b"\xff"))
    for offset, code, value in zip(offsets, "HQH", (watts, joules << 16, mhz)):
        struct.pack_into(f"<{code}", data, offset, value)
    return bytes(data)


class Tree:
    """Plain files, as under /sys."""

    def __init__(self, root):
        self.root, self.nodes = root, 0
        self.put(f"{KFD}/topology/nodes/0/properties", "simd_count 0")

    def put(self, path, content):
        (file := self.root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())

    def add(self, bus, device_id=0x74A1, partitions=1, **files):
        folder = f"{AMDGPU_DEVICES}/0000:{bus:02x}:00.0"
        for name, content in {
            "device": hex(device_id),
            "unique_id": f"{171:016x}",
            **files,
        }.items():
            self.put(f"{folder}/{'hwmon/hwmon4/' * name.startswith('power1')}{name}", content)
        for partition in range(partitions):
            self.nodes += 1
            self.put(
                f"{KFD}/topology/nodes/{self.nodes}/properties",
                f"simd_count 8\ndevice_id {device_id}\nlocation_id {bus << 8 | partition}\n"
                f"unique_id 171\ndrm_render_minor {120 + 8 * self.nodes}",
            )

    def open(self):
        backend = AmdBackend(None, Sysfs(str(self.root)))
        return backend, backend.inventory(Deadline(10)).gpus


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


class Simulated:
    def __init__(self, folder, spec):
        simulation = Simulation(str(folder), "n1", spec)
        self.sysfs = SimulatedSysfs(simulation)
        self.node, self.backend = self.sysfs.node, AmdBackend(simulation, self.sysfs)
        self.gpus = self.backend.inventory(Deadline(10)).gpus
        self.devices = [self.backend.device(gpu.uuid) for gpu in self.gpus]

    def load(self, index, memory_mib=1000):
        self.node.save_load(index, Load(os.getpid(), "matmul", memory_mib, time.monotonic()))

    def write(self, name, text, index=0):
        self.sysfs.write(f"{AMDGPU_DEVICES}/{self.node.address(index)}/{name}", text)

    def values(self, column):
        return [device.telemetry().read(0).values[column] for device in self.devices]

    def put(self, control, value):
        self.devices[0].controls()[control].write(value)

    def clock(self):
        return self.devices[0].controls()["clock_range"].read()


@pytest.fixture
def module(tmp_path):
    return Simulated(tmp_path, "2xmi250x")


@pytest.mark.parametrize("revision", range(3, 10))
def test_each_version_of_the_table_gives_power_clock_and_energy(tree, revision):
    tree.add(5, gpu_metrics=table(revision))
    backend, (gpu,) = tree.open()
    device = backend.device(gpu.uuid)
    values = device.telemetry().read(0).values
    assert (values["power_w"], values["sm_clock_mhz"], device.energy_mj()) == (412, 1410, 10**6)
    assert values["util_pct"] is values["gpu_temp_c"] is None
    assert not any(metrics.decode(table(revision)[:n]) for n in range(len(table(revision))))


@pytest.mark.parametrize(
    "data",
    [b"", table(5)[:200], b"\x68\x01\x01\x0a" + table(5)[4:], b"\x68\x01\x02\x05" + table(5)[4:],
     table(5)[:4] + b"\xfe" * 356, table(9)[:4] + b"\x7f" * 99],
    ids=["empty", "cut", "1.10", "2.5", "garbled", "garbled 1.9"],
)  # fmt: skip
def test_hwmon_stands_in_for_a_table_that_is_of_no_use(tree, data):
    tree.add(5, gpu_metrics=data, power1_input=300 * 10**6, gpu_busy_percent=87)
    backend, (gpu,) = tree.open()
    device = backend.device(gpu.uuid)
    values = device.telemetry().read(0).values
    assert (values["power_w"], values["util_pct"], device.energy_mj()) == (300, 87, None)
    assert values["sm_clock_mhz"] is None


def test_a_leap_of_the_counter_is_unknown_and_a_fall_is_a_reset(tree):
    tree.add(5, gpu_metrics=table(5), power1_cap_default=750 * 10**6)
    backend, (gpu,) = tree.open()
    telemetry, counted = backend.device(gpu.uuid).telemetry(), []
    for now, joules in enumerate((1000, 10**9, 1500, 20)):
        tree.put(f"{AMDGPU_DEVICES}/0000:05:00.0/gpu_metrics", table(5, joules=joules))
        telemetry.add_counters(reading := telemetry.read(now))
        counted.append(reading.energy_mj)
    assert counted == [10**6, None, 1_500_000, 20_000]


def test_gpus_with_one_id_have_their_own_keys_in_pci_order(tree):
    tree.add(0xC1, partitions=8)
    tree.add(0x05, partitions=3)  # past node 9, where text would sort wrongly
    _, gpus = tree.open()
    assert len({gpu.uuid for gpu in gpus}) == 11
    assert [gpu.runtime_index for gpu in gpus] == [8, 9, 10, *range(8)]
    assert [gpu.partition for gpu in gpus] == [0, 1, 2, *range(8)]
    assert {gpu.runtime_uuid for gpu in gpus} == {None}
    assert gpus[1].device_file == "/dev/dri/renderD200"
    assert gpus[1].power_group == gpus[1].clock_group == [gpu.uuid for gpu in gpus[:3]]


@pytest.mark.parametrize(
    ("meters", "groups"),
    [
        ("1010", ["01", "01", "23", "23"]),
        ("0101", ["10", "10", "32", "32"]),
        ("1111", ["", "", "", ""]),
        ("110", ["", "12", "12"]),
        ("010", ["", "12", "12"]),
    ],
)
def test_dies_are_a_pair_if_just_one_has_a_meter(tree, meters, groups):
    for bus, has in enumerate(map(int, meters)):
        tree.add(bus, 0x7408, gpu_metrics=table(3, 400 * has, 1000 * has))
    _, gpus = tree.open()
    number = {gpu.uuid: str(gpu.nvml_index) for gpu in gpus}
    assert ["".join(map(number.get, gpu.power_group)) for gpu in gpus] == groups


def test_a_node_is_amds_only_if_most_of_its_gpus_are_instincts(tree):
    root = str(tree.root)
    assert vendor_of(None, root) == "nvidia"
    tree.add(1, 0x73BF)  # a display card
    assert vendor_of(None, root) == "nvidia"
    tree.add(2, 0x7FFF, **{"class": "0x120000"})  # a model that is yet to come
    assert vendor_of(None, root) == "amd"
    tree.put("/sys/bus/pci/drivers/nvidia/0000:07:00.0/vendor", "0x10de")
    assert vendor_of(None, root) == "nvidia"
    tree.add(3)
    assert vendor_of(None, root) == "amd"


@pytest.mark.parametrize("spec", ["2xmi250x", "mi300x:cpx", "mi300a:tpx"])
def test_a_meter_is_counted_once_and_its_power_goes_to_the_gpu_that_works(tmp_path, spec):
    node = Simulated(tmp_path, spec)
    node.load(1)
    folder = f"{AMDGPU_DEVICES}/{node.node.address(0)}"

    def meter():
        return metrics.decode(node.sysfs.read(f"{folder}/gpu_metrics"))

    watts, rest = node.values("power_w"), [0] * (len(node.gpus) - 2)
    assert sum(watts) == pytest.approx(meter()["watts"][0], abs=0.5)
    assert watts[1] > 2 * watts[0] > 0
    assert node.values("util_pct") == [0, 100, *rest]
    before = meter()["energy"][0]
    joules = sum(device.energy_mj() for device in node.devices) / 1000
    assert before / 2**16 - 0.01 <= joules <= meter()["energy"][0] / 2**16
    assert [len(device.processes()) for device in node.devices] == [0, 1, *rest]
    assert node.devices[1].processes() == {os.getpid(): 1000}


def test_in_a_cgroup_the_gpus_count_from_0_and_the_meter_is_still_shared(tmp_path):
    node = Simulated(tmp_path, "mi300x:cpx")
    for index in (0, 1, 2, 4, 5, 6, 7):
        os.unlink(node.node.device_file(index))
    (gpu,) = node.backend.inventory(Deadline(10)).gpus
    assert node.backend.hides_gpus()
    assert (gpu.uuid, gpu.runtime_index, gpu.runtime_uuid) == (node.gpus[3].uuid, 0, None)
    assert gpu.power_group == node.gpus[3].power_group


@pytest.mark.parametrize("watts, limit_w", [(400, 400), (550, 550), (561, None), (400.5, None)])
def test_only_a_cap_that_the_gpu_can_have_is_sampled(tree, watts, limit_w):
    caps = {"power1_cap": watts, "power1_cap_default": 500, "power1_cap_max": 560}
    tree.add(1, gpu_metrics=table(7), **{name: round(w * 1e6) for name, w in caps.items()})
    backend, (gpu,) = tree.open()
    telemetry = backend.device(gpu.uuid).telemetry()
    reading = telemetry.read(0)
    telemetry.add_counters(reading)
    telemetry.add_enforced_limit(reading)
    assert reading.power_limit_w == reading.enforced_limit_w == limit_w


@pytest.mark.parametrize("spec", ["mi210", "mi300x", "mi300a"])
def test_a_cap_holds_the_clock_down_and_is_given_as_the_reason(tmp_path, spec):
    node = Simulated(tmp_path, spec)
    node.load(0)
    telemetry = node.devices[0].telemetry()

    def settled():
        telemetry.read(0)
        time.sleep(0.1)
        return telemetry.read(1)

    free = settled()
    node.put("power_limit", [200])
    capped = settled()
    assert (free.reasons, capped.reasons) == ((), [Reason.POWER_CAP])
    assert capped.values["sm_clock_mhz"] < free.values["sm_clock_mhz"]
    node.node.sicken(0, "slowdown")
    settled()
    assert Reason.HEAT in settled().reasons


def test_the_simulator_refuses_what_the_driver_does(module):
    def refused(*write):
        with pytest.raises(OSError, match="Invalid argument"):
            module.write(*write)

    refused("hwmon/hwmon1/power1_cap", "400000000", 1)
    refused("hwmon/hwmon0/power1_cap", "561000000")
    module.write("hwmon/hwmon0/power1_cap", "400900000")
    module.write("hwmon/hwmon0/power1_cap", "0")
    assert [device.power_limit_w() for device in module.devices] == [400, 400]
    refused(RANGE, "s 1 1200")
    module.write(LEVEL, "manual")
    refused(RANGE, "s 1 1701")
    refused(RANGE, "m 1 1200")
    module.write(RANGE, "s 1 500")
    refused(RANGE, "c")


def test_one_clock_becomes_a_ceiling_and_a_cap_whole_watts_but_never_0(module):
    device = module.devices[0]
    module.put("clock_range", [900, 1300])  # which an MI200 then shows as its whole range
    assert module.backend.describe(0).sm_clocks_mhz == module.gpus[0].sm_clocks_mhz
    assert device.apply("clock", ClockRange(800, 800), module)[0] == ClockRange(500, 800)
    assert module.clock() == [500, 800]
    assert device.apply("power", 400.7, module)[0] == device.power_limit_w() == 400
    with pytest.raises(errors.Rejected, match="at least 1 W"):
        device.apply("power", 0.5, module)


@pytest.mark.parametrize("earlier", [[], [700, 1500], [500, 1100, 0]])
@pytest.mark.parametrize("done", range(4))
def test_an_earlier_clock_setting_comes_back_after_any_of_our_writes(module, earlier, done):
    module.put("clock_range", earlier)
    assert module.clock() == earlier
    ours = [(LEVEL, "manual"), (RANGE, "s 0 500"), (RANGE, "s 1 600"), (RANGE, "c")]
    for write in ours[: done + 1]:
        module.write(*write)
    assert earlier or module.clock()  # `manual` alone shows, so it is undone
    module.put("clock_range", earlier)
    assert module.clock() == earlier


def test_a_refused_range_is_called_rejected_only_if_nothing_is_left_of_it(module):
    with pytest.raises(errors.Rejected, match="s 1 9999"):
        module.put("clock_range", [500, 9999])
    assert module.clock() == []
    module.node.set_faults(Fault(f"Set:{LEVEL}", "error", code=errno.EINVAL, every=2))
    with pytest.raises(errors.DriverError) as raised:
        module.put("clock_range", [500, 9999])
    assert not isinstance(raised.value, errors.Rejected)
    assert module.clock() == [500, 1700]


def test_vitals_tell_errors_and_a_lost_die_and_nothing_during_a_reset(module):
    module.node.sicken(1, "ecc", 3)
    assert [device.vitals().ecc_uncorrected for device in module.devices] == [0, 3]
    module.node.sicken(0, "lost", 16)
    assert (module.devices[0].vitals().lost, module.devices[0].vitals().answers) == (None, None)
    with pytest.raises(errors.DriverError, match="being reset"):
        module.devices[0].telemetry().read(0)
    module.node.sicken(0, "lost")
    assert [device.vitals(thorough=True).lost for device in module.devices] == ["reboot", None]
    reading = module.devices[1].telemetry().read(0)
    assert (reading.values["power_w"], reading.values["util_pct"]) == (None, 0)


@pytest.mark.parametrize("effect", ["wild", "garbled", "missing"])
def test_answers_that_no_gpu_can_give_are_unknown(module, effect):
    module.node.set_faults(Fault("Get:*", effect, value=2**63))
    for device in module.devices:
        assert set(device.telemetry().glance().values.values()) == {None}
        assert device.energy_mj() is device.vitals().ecc_uncorrected is None


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        ("3xmi250x", "even count"),
        ("mi210:cpx", "no partitions"),
        ("mi300x:tpx", "spx, dpx, qpx, cpx"),
        ("h100,mi210", "one vendor"),
        ("9xmi300x:cpx", "more than 64"),
    ],
)
def test_a_node_that_amd_does_not_make_is_refused(spec, why):
    with pytest.raises(InputError, match=why):
        count_simulated(spec)
