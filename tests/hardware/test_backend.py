"""The Backend's promises, on the simulator: typed errors, sane readings and balanced inits."""

import pynvml
import pytest

from gpuhooks.hardware import errors
from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.readings import Reason
from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.vendors import open_backend
from gpuhooks.system.deadline import Deadline, TimedOut


@pytest.fixture
def sim(tmp_path):
    return Node(Simulation(str(tmp_path / "simulator"), "n1", "2xh100"))


@pytest.fixture
def backend(sim):
    return open_backend(sim.simulation)


def test_forgetting_a_device_opens_no_second_init(sim, backend):
    for _ in range(5):
        backend.device(sim.uuids[0])
        assert pynvml.nvmlLib.open_inits == 1
        backend.forget(sim.uuids[0])
    backend.close()
    backend.close()
    assert pynvml.nvmlLib.open_inits == 0


def test_the_simulator_counts_inits_and_a_nested_one_does_not_reconnect(sim, backend):
    backend.count()
    sim.reload_driver()
    pynvml.nvmlInit()
    assert pynvml.nvmlLib.open_inits == 2
    with pytest.raises(errors.Disconnected):
        backend.count()


def test_after_a_reload_it_connects_again_and_uses_nothing_of_the_old_session(sim, backend):
    first, second = (backend.device(uuid) for uuid in sim.uuids)
    telemetry, health = second.telemetry(), second.health()
    sim.reload_driver()
    with pytest.raises(errors.Disconnected):
        first.energy_mj()
    backend.forget(sim.uuids[0])
    assert backend.device(sim.uuids[0]).power_limit_w() == 700
    assert pynvml.nvmlLib.open_inits == 1
    with pytest.raises(errors.Disconnected):
        telemetry.read(0)
    assert health.new_xids() == []
    assert backend.device(sim.uuids[1]).telemetry().read(0).values["util_pct"] == 0


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (pynvml.NVML_ERROR_NOT_SUPPORTED, errors.NotSupported),
        (pynvml.NVML_ERROR_NO_PERMISSION, errors.NotPermitted),
        (pynvml.NVML_ERROR_INVALID_ARGUMENT, errors.Rejected),
        (pynvml.NVML_ERROR_GPU_IS_LOST, errors.Lost),
        (pynvml.NVML_ERROR_TIMEOUT, TimedOut),
    ],
)
def test_an_error_has_a_type(sim, backend, code, kind):
    control = backend.device(sim.uuids[0]).controls()["power_limit"]
    sim.set_faults(Fault("*SetPower*", "error", code=code))
    with pytest.raises(kind) as raised:
        control.write([300])
    assert isinstance(raised.value, errors.DriverError)


@pytest.mark.parametrize(
    ("shown", "column"),
    [("gpu_util", "util_pct"), ("power_mw", "power_w"), ("sm_mhz", "sm_clock_mhz")],
)
def test_an_impossible_reading_is_unknown_and_spares_the_others(sim, backend, shown, column):
    with sim.changing(0) as state:
        state.pinned = {shown: str(2**32 - 1)}
    values = backend.device(sim.uuids[0]).telemetry().read(0).values
    assert (values[column], values["mem_clock_mhz"]) == (None, 2619)


def test_reasons_and_the_vendor_have_names(sim, backend):
    assert [gpu.vendor for gpu in backend.inventory(Deadline(10)).gpus] == ["nvidia"] * 2
    with sim.changing(0) as state:
        state.pinned = {"event_reasons": "0x44"}
    reading = backend.device(sim.uuids[0]).telemetry().read(0)
    assert reading.reasons == [Reason.POWER_CAP, Reason.HEAT]
