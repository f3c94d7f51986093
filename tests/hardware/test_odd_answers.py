"""What the Backend makes of a driver that lies, fails in part, or means something else."""

import json
import math
import os
import pickle
import time

import pynvml
import pytest

from gpuhooks.hardware import errors
from gpuhooks.hardware.device import TIMINGS, Simulation, Traits
from gpuhooks.hardware.nvidia.nvml import traits_of
from gpuhooks.hardware.simulator import physics
from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.hardware.vendors import open_backend
from gpuhooks.system.deadline import Deadline

PID = os.getpid()
MIG = "a100:1g.5gb+3g.20gb"
SUCCESS, NOT_FOUND, TIMEOUT, LOST, NO_DATA, UNKNOWN = 0, 6, 10, 15, 21, 999


class Bench:
    """One simulated GPU behind the Backend."""

    def __init__(self, folder, model, work):
        self.sim = Node(Simulation(str(folder), "n1", model, timing=TIMINGS["instant"]))
        if work:
            self.sim.save_load(0, Load(PID, work, 5190, time.monotonic() - 1))
        self.backend = open_backend(self.sim.simulation)
        self.device = self.backend.device(self.sim.uuids[0])

    def set(self, **values):
        with self.sim.changing(0) as state:
            vars(state).update(values)

    def described(self):
        (gpu,) = self.backend.inventory(Deadline(30)).gpus
        return vars(gpu)

    def read(self, telemetry=None, now=0):
        telemetry = telemetry or self.device.telemetry()
        reading = telemetry.read(now, relist=False)
        telemetry.add_counters(reading)
        telemetry.add_enforced_limit(reading)
        telemetry.add_process_util(reading)
        return pickle.loads(pickle.dumps(reading))

    def known(self):
        reading = self.read()
        found = {**vars(reading), **reading.values}
        return {name for name, value in found.items() if value is not None}


@pytest.fixture
def bench(tmp_path):
    return lambda model="h100", work=None: Bench(tmp_path / model, model, work)


SPOILERS = pytest.mark.parametrize(
    "how",
    [{"effect": "wild"}, {"effect": "wild", "value": 2**64 - 1}]
    + [{"effect": "error", "code": code} for code in (UNKNOWN, TIMEOUT, NO_DATA)],
    ids=["32 ones", "64 ones", "unknown", "timeout", "no data"],
)


@SPOILERS
def test_a_spoiled_call_costs_the_inventory_only_its_own_values(bench, how):
    gpu = bench()
    whole = gpu.described()
    for call, lost in {
        "MinorNumber": {"minor"},
        "PciInfo_v3": {"device_id", "subsystem_id", "pci_bus_id"},
        "MemoryInfo": {"memory_mib"},
        "SupportedGraphicsClocks": {"sm_clocks_mhz"},
        "SupportedMemoryClocks": {"mem_clocks_mhz", "sm_clocks_mhz"},
        "PowerManagementLimitConstraints": {"power_min_w", "power_max_w"},
        "PowerManagementDefaultLimit": {"power_default_w"},
        "MigMode": {"mig_enabled"},
        "VbiosVersion": {"vbios_version"},
        "DriverVersion": {"driver_version"},
    }.items():
        gpu.sim.set_faults(Fault(f"*Get{call}", **how))
        changed = {key: value for key, value in gpu.described().items() if value != whole[key]}
        assert set(changed) == (lost - {"pci_bus_id"} if how["effect"] == "wild" else lost), call
        assert all(value in (None, []) for value in changed.values()), call


@SPOILERS
def test_a_spoiled_call_costs_a_reading_only_its_own_values_and_is_no_error(bench, how):
    gpu = bench("gh200", "matmul")
    whole = gpu.known()
    for call, lost in {
        "PowerUsage": {"power_w"},
        "UtilizationRates": {"util_pct", "mem_util_pct"},
        "ClockInfo": {"sm_clock_mhz", "mem_clock_mhz"},
        "CurrentClocks*Reasons": {"event_reasons"},
        "Temperature": {"gpu_temp_c"},
        "FieldValues": {"mem_temp_c", "module_power_w"},
        "MemoryInfo*": {"memory_used_mib"},
        "EncoderUtilization": {"enc_pct"},
        "ComputeRunningProcesses*": {"process_memory_mib"},
        "GraphicsRunningProcesses*": set(),
        "ProcessUtilization": {"process_util_pct"},
        "TotalEnergyConsumption": {"energy_mj"},
        "PowerManagementLimit": {"power_limit_w"},
        "EnforcedPowerLimit": {"enforced_limit_w"},
        "MigMode": set(),
        "Name": set(),
    }.items():
        gpu.sim.set_faults(Fault(f"nvmlDeviceGet{call}", **how))
        assert gpu.known() ^ whole == lost, call  # `errors` would be among them


@pytest.mark.parametrize("effect", ["garbled", "wild"])
def test_a_name_that_is_no_text_is_all_that_is_lost(node, effect):
    node.sim().set_faults(Fault("*GetName", effect), Fault("*GetPciInfo*", "garbled"))
    node.prolog(7, "0", "gpu-power=300")
    assert node.changed() == {0: {"power": 300}}
    node.wait_for_rows(7)
    node.epilog(7)
    (gpu,) = node.report(7)["gpus"]
    assert (gpu["name"], gpu["energy_method"]) == ("unknown NVIDIA GPU", "counter")


@pytest.mark.parametrize("effect", ["garbled", "wild"])
def test_a_uuid_that_could_not_name_a_file_makes_only_that_gpu_unreadable(bench, effect):
    gpu = bench("2xh100")
    gpu.sim.set_faults(Fault("*GetUUID", effect, gpu=0))
    inventory = gpu.backend.inventory(Deadline(30))
    assert [each.uuid for each in inventory.gpus] == gpu.sim.uuids[1:]
    assert "garbled" in inventory.unreadable[0]


@SPOILERS
def test_slices_are_found_when_the_mig_mode_or_their_count_is_spoiled(bench, how):
    gpu = bench(MIG)
    whole = gpu.described()
    gpu.sim.set_faults(Fault("*GetMigMode", **how), Fault("*GetMaxMigDeviceCount", **how))
    assert gpu.described() == whole


def test_a_figure_must_fit_this_gpu(bench):
    gpu = bench()
    gpu.set(pinned={"power_mw": "5000000", "processes": f"{PID}:90000 4194305:5 0:5"})
    reading = gpu.read()
    assert (reading.values["power_w"], reading.values["memory_used_mib"]) == (None, None)
    assert reading.process_memory_mib == gpu.device.processes() == {PID: None}


@pytest.mark.parametrize(("member", "used_mib"), [(None, None), ("free", 5198)])
def test_used_and_free_memory_must_fit_into_the_total(bench, member, used_mib):
    gpu = bench("h100", "hold")
    gpu.sim.set_faults(Fault("*GetMemoryInfo*", "wild", value=10**12, member=member))
    assert gpu.read().values.get("memory_used_mib") == used_mib
    assert gpu.described()["memory_mib"] == (used_mib and 81559)


def test_only_a_lost_or_silent_gpu_is_an_error(bench):
    gpu = bench()
    telemetry = gpu.device.telemetry()
    gpu.sim.set_faults(Fault("*GetPowerUsage", "error", code=LOST))
    reading = gpu.read(telemetry)
    assert (reading.lost, reading.errors) == (True, ("nvmlDeviceGetPowerUsage: GPU is lost",))
    gpu.sim.set_faults(Fault("*", "error", code=UNKNOWN))
    with pytest.raises(errors.DriverError, match="Unknown Error"):
        telemetry.read(1)


def test_a_counter_that_leaps_or_dips_once_is_not_believed_and_a_restart_is(bench):
    gpu = bench()
    gpu.set(pinned={"energy_mj": "5000000"})
    telemetry = gpu.device.telemetry()
    found = []
    for value, times in ((0, 0), (10**12, None), (7, 1), (7, None)):
        gpu.sim.set_faults(Fault("*TotalEnergy*", "wild", value=value, times=times))
        found.append(gpu.read(telemetry).energy_mj)
    assert found == [5000000, None, 5000000, 7]


def test_a_limit_that_could_not_be_put_back_is_not_taken_for_the_earlier_one(node):
    node.sim().set_faults(Fault("*GetPowerManagementLimit", "wild", value=65535, times=1))
    node.prolog(7, "0", "gpu-power=300")
    node.sim().set_faults(Fault("*GetPowerManagementLimit", "wild", node.index(1), value=65535))
    node.prolog(8, "1", "gpu-power=300")
    assert "the driver answers 65535" in node.task_prolog(8, "1", status=1)
    assert node.changed() == {0: {"power": 300}}
    node.epilog(7)
    assert node.changed() == {}


def test_impossible_events_and_ecc_counts_are_no_faults(bench):
    gpu = bench()
    health = gpu.device.health()
    assert health.new_ecc_errors() == 0
    gpu.sim.raise_xid(0, 2**32 - 1)
    gpu.sim.raise_xid(0, 79, mig=4000)
    gpu.sim.set_faults(Fault("*EccErrors", "wild"))
    assert (health.new_xids(), health.new_ecc_errors()) == ([(79, None)], 0)
    gpu.sim.set_faults()
    gpu.set(ecc_errors=2)
    assert health.new_ecc_errors() == 2
    for once in (65535, 0):
        gpu.sim.set_faults(Fault("*EccErrors", "wild", value=once, times=1))
        assert [health.new_ecc_errors(), health.new_ecc_errors()] == [0, 0]


@pytest.mark.parametrize("code", [SUCCESS, NOT_FOUND, NO_DATA])
@pytest.mark.parametrize(("work", "util"), [("matmul", None), ("hold", 0)])
def test_with_no_samples_a_process_is_idle_only_if_its_gpu_is(bench, code, work, util):
    gpu = bench("h100", work)
    gpu.sim.set_faults(Fault("*GetProcessUtilization", "error", code=code))
    reading = gpu.read()
    assert (reading.process_util_pct, reading.errors) == (None if util is None else {}, ())
    assert reading.process_util_asked
    assert gpu.device.process_use() == {PID: (5190, util)}


@pytest.mark.parametrize("call", ["nvmlGpmMetricsGet", "nvmlGpm*"])
@pytest.mark.parametrize("effect", ["error", "garbled", "wild"])
def test_gpm_with_no_data_or_no_number_is_unknown(bench, call, effect):
    gpu = bench("h100", "matmul")
    gpu.set(pinned={"gpu_util": "100"})  # so that samples may follow at once
    telemetry = gpu.device.telemetry()
    assert [telemetry.read(now).values.get("sm_active_pct") for now in (0, 1)] == [None, 95]
    gpu.sim.set_faults(Fault(call, effect, code=NO_DATA))
    reading = telemetry.read(2)
    assert (reading.values.get("sm_active_pct"), reading.errors) == (None, ())


def test_a_program_that_follows_one_of_the_same_size_is_listed_at_once(bench):
    gpu = bench()
    telemetry = gpu.device.telemetry()
    for pid in range(100, 115):
        gpu.set(pinned={"processes": f"{pid}:5190"})
        assert telemetry.read(pid, relist=False).process_memory_mib == {pid: 5190}


def test_so_is_one_that_follows_a_long_program(bench):
    gpu, first = bench(), os.posix_spawn("/bin/true", ["true"], {})
    telemetry = gpu.device.telemetry()
    gpu.set(pinned={"processes": f"{first}:5190"})
    for now in range(50):
        telemetry.read(now, relist=False)
    os.waitpid(first, 0)
    gpu.set(pinned={"processes": f"{PID}:5190"})
    assert telemetry.read(50, relist=False).process_memory_mib == {PID: 5190}


def test_a_zombies_memory_is_listed(bench):
    gpu = bench()
    zombie = os.posix_spawn("/bin/true", ["true"], {})
    os.waitid(os.P_PID, zombie, os.WEXITED | os.WNOWAIT)
    gpu.sim.save_load(0, Load(zombie, "hold", 30_000, time.monotonic(), outlives=True))
    assert gpu.device.processes() == {zombie: 30_000}
    os.waitpid(zombie, 0)


def test_the_enforced_limit_is_read_beside_the_one_that_is_set(bench):
    gpu = bench("h100", "matmul")
    gpu.set(enforced_limit_mw=450_000, power_limit_mw=600_000, pinned={"gpu_util": "100"})
    reading = gpu.read()
    assert (reading.power_limit_w, reading.enforced_limit_w) == (600, 450)
    assert 430 < reading.values["power_w"] <= gpu.device.enforced_limit_w() == 450


def test_a_clock_can_sag_below_its_lock_with_no_reason(bench):
    gpu = bench("h100", "burst")
    gpu.set(gpu_lock=[1980, 1980], clock_sag_mhz=300)
    reading = gpu.read()
    assert (reading.values["sm_clock_mhz"], reading.reasons) == (1680, ())


@pytest.mark.parametrize(("model", "rate", "watts"), [("gh200", None, 200), ("h100", 0.025, 2)])
def test_what_a_counter_counts(bench, model, rate, watts):
    gpu = bench(model)
    gpu.set(counter_rate=rate)
    state = gpu.sim.state(0)
    before = state.energy_mj
    physics.advance(gpu.sim.cards[0].model, state, [], state.energy_at + 10)
    assert (state.energy_mj - before) / 10_000 == pytest.approx(watts)


def test_a_gh200_says_what_its_readings_cover(bench):
    gpu = bench("gh200")
    reading = gpu.read()
    assert (reading.values["power_w"], reading.module_power_w) == (90, 200)
    assert (reading.values["memory_used_mib"], reading.process_memory_mib) == (3000, {})
    assert reading.traits == Traits("module", True, True, True)
    assert vars(reading.traits).items() <= gpu.described().items()


@pytest.mark.parametrize(
    ("name", "device_id", "traits"),
    [
        (None, 0x234210DE, Traits("module", True, True, True)),
        ("NVIDIA GH200 144G HBM3e", None, Traits("module", True, True, True)),
        ("NVIDIA H200", 0x233510DE, Traits("board", True, False, True)),
        ("NVIDIA GB200", 0x294110DE, Traits("board", True, True, False)),
        ("NVIDIA A40", 0x223510DE, Traits("board", True, False, False)),
        ("NVIDIA A100-SXM4-80GB", 0x20B210DE, Traits()),
        ("Tesla V100-SXM2-16GB", 0x1DB110DE, Traits()),
    ],
)
def test_a_model_is_known_by_its_name_or_its_id(name, device_id, traits):
    assert traits_of(name, device_id) == traits


@pytest.mark.parametrize(("model", "is_mean"), [("h100", True), ("v100", False), ("a100", False)])
def test_power_is_a_mean_of_one_second_only_from_hopper_on(bench, monkeypatch, model, is_mean):
    gpu, start = bench(model), math.ceil(time.monotonic()) + 1
    gpu.sim.save_load(0, Load(PID, "periodic", 5190, start))
    watts, counted = [], []
    for after_s in (1.25, 1.75, 2.25):
        monkeypatch.setattr(time, "monotonic", lambda after_s=after_s: start + after_s)
        counted.append(gpu.device.energy_mj() / 1000)
        watts.append(gpu.device.power_w())
    mean = counted[2] - counted[0]
    if is_mean:
        assert watts == pytest.approx([mean] * 3, rel=0.001)
        (instant,) = pynvml.nvmlDeviceGetFieldValues(gpu.device.handle, [186])
        assert instant.value.uiVal / 1000 > 1.5 * mean
    else:
        assert watts[0] > 4 * watts[1]
        assert (watts[0] + watts[1]) / 2 == pytest.approx(mean, rel=0.001)
    assert gpu.read().traits.power_is_mean == is_mean


def test_a_memory_clock_that_hopper_would_ignore_is_refused_as_explain_says(node):
    why = "can't change its memory clock, which stays at 2619 MHz"
    node.prolog(7, "0", "gpu-mem-clock=1593 gpu-power=300")
    assert why in node.task_prolog(7, status=1)
    assert node.written() == set()
    explained = node.cli("explain", "--gpu-mem-clock=low", "--json", check=False)
    assert why in json.loads(explained.stdout)["refusals"][0]
    node.prolog(8, "1", "gpu-mem-clock=high")  # which is what it has
    node.task_prolog(8, "1")


def test_any_other_gpu_that_ignores_it_is_caught_and_put_back(node):
    node.sim().set_faults(Fault("*GetName", "garbled"), Fault("*GetPciInfo*", "wild"))
    node.prolog(7, "0", "gpu-mem-clock=1593 gpu-power=300 gpu-optional")
    assert "accepts a memory clock of 1593 MHz, but the GPU ignores it" in node.task_prolog(7)
    assert node.changed() == {0: {"power": 300}}
    node.epilog(7)
    node.assert_at_rest()


def test_a_job_is_told_of_a_limit_in_force_below_the_one_that_it_asked_for(node):
    for minor, milliwatts in enumerate((450_000, 650_000)):
        with node.sim().changing(node.index(minor)) as state:
            state.enforced_limit_mw = milliwatts
    node.prolog(7, "0,1", "gpu-power=600")
    said = node.task_prolog(7, "0,1")
    assert ("held to 450 W" in said, "650" in said) == (True, False)
    node.epilog(7, "0,1")
    record = json.loads((node.records(7)[0] / "summary.json").read_text())
    applied = [gpu["settings"]["power"]["applied"] for gpu in record["gpus"]]
    assert [(each["watts"], each.get("enforced_watts")) for each in applied] == [
        (600, 450),
        (600, None),
    ]
