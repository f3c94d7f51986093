"""What the simulated driver's calls cost, and which GPUs they open."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pynvml
import pytest

from gpuhooks.hardware.device import Simulation, Timing
from gpuhooks.hardware.simulator import library, timing
from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.hardware.simulator.node import Node
from support.replay import H100

NO_ATTACH = pynvml.NVML_INIT_FLAG_NO_ATTACH
CLIENT = """
import sys, time, pynvml
from gpuhooks.hardware.simulator import library, node
library.install(node.Node.at(sys.argv[1]).simulation)
print(flush=True), input()
pynvml.nvmlInit()
pynvml.nvmlDeviceSetPowerManagementLimit(pynvml.nvmlDeviceGetHandleByIndex(0), 300_000)
"""


@pytest.fixture
def sim(tmp_path):
    simulation = Simulation(str(tmp_path / "simulator"), "n1", "4xh100", [2, 0, 3, 1], None, False)
    library.install(simulation)
    return Node(simulation)


def opened(sim):
    return [index for index in range(4) if sim.clients(index) == {os.getpid()}]


def test_the_table_has_the_recorded_time_of_each_getter_that_is_simulated(sim):
    recorded = json.loads((H100 / "calls.json").read_text())["idle"]
    names = {f"nvmlDeviceGet{name.partition('(')[0]}": call for name, call in recorded.items()}
    del names["nvmlDeviceGetFieldValues"]  # which goes by the field
    served = [n for n in names if any(hasattr(pynvml.nvmlLib, n + v) for v in ("", "_v3"))]
    assert len(served) > 30
    for name in served:
        assert timing.recorded_s(name) * 1e6 == pytest.approx(names[name]["wall_us"], abs=3), name


def test_a_getter_takes_its_recorded_time_by_default(sim):
    pynvml.nvmlInit()
    gpu, start = pynvml.nvmlDeviceGetHandleByIndex(0), time.monotonic()
    for _ in range(20):
        pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
    assert time.monotonic() - start >= 20 * 0.003444


def test_the_inits_and_setters_of_all_processes_wait_for_one_lock(sim):
    sim.set_timing(Timing(init_s=0.15, setter_s=0.1, serial=True))
    argv, pipes = [sys.executable, "-c", CLIENT, sim.folder], {"stdin": -1, "stdout": -1}
    clients = [subprocess.Popen(argv, bufsize=0, **pipes) for _ in range(3)]
    assert [client.stdout.readline() for client in clients] == [b"\n"] * 3
    start = time.monotonic()
    for client in clients:
        client.stdin.write(b"\n")
    for client in clients:
        client.communicate()
    assert time.monotonic() - start >= 3 * 0.25
    assert sorted(sim.inits()) == sorted(client.pid for client in clients)
    assert len(sim.writes()) == 3


@pytest.mark.parametrize(
    ("flags", "find", "attached"),
    [
        (0, lambda sim: None, [0, 1, 2, 3]),
        (NO_ATTACH, lambda sim: pynvml.nvmlDeviceGetCount(), []),
        (NO_ATTACH, lambda sim: pynvml.nvmlDeviceGetHandleByIndex(2), [2]),
        (NO_ATTACH, lambda sim: pynvml.nvmlDeviceGetHandleByPciBusId("00000000:02:06.0"), [2]),
        (NO_ATTACH, lambda sim: pynvml.nvmlDeviceGetHandleByUUID(sim.uuids[2]), [0, 1, 2]),
    ],
)
def test_a_client_keeps_the_gpus_that_it_attached_until_its_last_shutdown(
    sim, flags, find, attached
):
    pynvml.nvmlInitWithFlags(flags)
    pynvml.nvmlInitWithFlags(flags)
    find(sim)
    pynvml.nvmlShutdown()
    assert (opened(sim), sim.attaches(), sim.inits()) == (attached, attached, [os.getpid()])
    pynvml.nvmlShutdown()
    assert opened(sim) == []


def test_an_attach_is_cold_only_with_no_client_and_no_persistence_mode(sim):
    with sim.changing(1) as state:
        state.persistence = 1
    sim.set_timing(Timing(attach_s=0.05))
    with open(timing.open_gpu(sim, 2)):
        start = time.monotonic()
        pynvml.nvmlInit()
    assert time.monotonic() - start >= 0.1
    assert sim.attaches() == [2, 0, 3]


def test_a_gpu_that_cannot_be_attached_fails_only_its_own_handle(sim):
    sim.set_faults(Fault("attach", "error", 1, pynvml.NVML_ERROR_GPU_IS_LOST))
    pynvml.nvmlInit()
    assert opened(sim) == [0, 2, 3]
    with pytest.raises(pynvml.NVMLError_GpuIsLost):
        pynvml.nvmlDeviceGetHandleByIndex(1)


def test_proc_has_each_minor_at_once_and_a_uuid_after_the_first_attach(sim):
    information = Path(sim.proc, "gpus/0000:02:06.0/information")
    assert "Device Minor: \t 3\n" in information.read_text()
    assert sim.uuids[2] not in information.read_text()
    pynvml.nvmlInit()
    assert sim.uuids[2] in information.read_text()


def test_the_config_chooses_the_times_and_the_persistence_mode(node):
    node.configure(
        simulate={
            "gpus": "4xh100",
            "timing": "slow",
            "init": "0.4s",
            "attach": "10ms",
            "persistence": False,
        }
    )
    start = time.monotonic()
    node.prolog(7)
    assert time.monotonic() - start >= 0.4
    sim = Node.at(node.layout().simulator)
    assert (sim.timing(), 0 in sim.attaches()) == (Timing(0.4, 0.3, 0.01, serial=True), True)
