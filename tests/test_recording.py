"""The simulator and the energy figures against a recording of a real H100."""

import csv
import itertools
import json
import time
from pathlib import Path

import pynvml
import pytest

from gpuhooks.analysis.findings import findings
from gpuhooks.capture import tally
from gpuhooks.gpu.device import Simulation
from gpuhooks.gpu.driver import Driver
from gpuhooks.gpu.sim.node import Node
from gpuhooks.gpu.sim.physics import Load
from gpuhooks.gpu.telemetry import Telemetry
from gpuhooks.records import energy
from gpuhooks.records.summary import GpuRecord, Summary
from gpuhooks.records.totals import GpuTotals, Totals

DATA = Path(__file__).parent / "data/h100"
CALLS = json.loads((DATA / "calls.json").read_text())
TRACE = list(csv.DictReader((DATA / "trace.csv").read_text().splitlines()))
PHASES = {name: list(rows) for name, rows in itertools.groupby(TRACE, lambda row: row["phase"])}
JOULES = {
    "hold": 1627, "matmul": 8337, "membw": 4833, "one_thread": 1638, "burst": 3478, "shared": 8283,
}  # fmt: skip

# By the recording's name, the binding's function and its arguments after the handle.
GETTERS = {
    name: (name, ())
    for name in (
        "Name", "MinorNumber", "Index", "PciInfo", "PersistenceMode", "ComputeMode", "MigMode",
        "PowerUsage", "PowerManagementLimit", "PowerManagementDefaultLimit", "EnforcedPowerLimit",
        "PowerManagementLimitConstraints", "UtilizationRates", "MemoryInfo", "EncoderUtilization",
        "DecoderUtilization", "JpgUtilization", "OfaUtilization", "SupportedMemoryClocks",
        "CurrentClocksEventReasons", "ComputeRunningProcesses", "GraphicsRunningProcesses",
        "MPSComputeRunningProcesses", "MaxMigDeviceCount", "FanSpeed",
    )
} | {
    "MemoryInfo_v2": ("MemoryInfo", (pynvml.nvmlMemory_v2,)),
    "Temperature": ("Temperature", (0,)),
    "ClockInfo(sm)": ("ClockInfo", (1,)),
    "ClockInfo(mem)": ("ClockInfo", (2,)),
    "MaxClockInfo(sm)": ("MaxClockInfo", (1,)),
    "ApplicationsClock(sm)": ("ApplicationsClock", (1,)),
    "DefaultApplicationsClock(sm)": ("DefaultApplicationsClock", (1,)),
    "SupportedGraphicsClocks": ("SupportedGraphicsClocks", (2619,)),
    "ProcessUtilization(last 1 s)": ("ProcessUtilization", (0,)),
}  # fmt: skip
VARYING = {"PowerUsage", "Temperature", "ClockInfo(sm)", "ProcessUtilization(last 1 s)"}


@pytest.fixture
def h100(tmp_path):
    simulation = Simulation(str(tmp_path / "simulator"), "n1", "h100")
    sim = Node(simulation)
    return sim, Driver(simulation).device(sim.uuids[0])


def in_the_shape_of(recorded, answer):
    if isinstance(recorded, dict):
        # Which process it was, and when, are the run's own. The simulator has no memory share.
        return {
            key: value if key in ("pid", "timeStamp", "memUtil") else getattr(answer, key)
            for key, value in recorded.items()
        }
    if isinstance(recorded, list):
        return [in_the_shape_of(recorded[0], item) for item in answer]
    return answer


@pytest.mark.parametrize("load", ["idle", "matmul"])
def test_the_simulator_gives_the_recorded_values_and_errors(h100, load):
    sim, device = h100
    if load == "matmul":
        sim.save_load(0, Load(1, "matmul", 5190, time.monotonic()))
    for name, (function, arguments) in GETTERS.items():
        recorded = CALLS[load][name]
        try:
            answer = getattr(pynvml, f"nvmlDeviceGet{function}")(device.handle, *arguments)
        except pynvml.NVMLError as error:
            assert f"{type(error).__name__}: {error}" == recorded.get("error"), name
            continue
        answer, value = in_the_shape_of(recorded["value"], answer), recorded["value"]
        if name in VARYING or (load == "matmul" and name.startswith("MemoryInfo")):
            answer, value = (answer[0], value[0]) if isinstance(value, list) else (answer, value)
            value = pytest.approx(value, rel=0.05 if name in VARYING else 0.001)
        assert answer == value, name


@pytest.mark.parametrize("work", ["hold", "matmul", "membw", "one_thread"])
def test_a_simulated_load_draws_what_the_recorded_one_did(h100, work):
    sim, device = h100
    sim.save_load(0, Load(1, work, 5190, time.monotonic()))
    first_mj, first_s = device.energy_mj(), sim.state(0).energy_at
    time.sleep(0.05)
    watts = (device.energy_mj() - first_mj) / 1000 / (sim.state(0).energy_at - first_s)
    assert watts == pytest.approx(JOULES[work] / 11.9, rel=0.02)


def show(sim, index, row):
    with sim.changing(index) as state:
        state.pinned = row


@pytest.mark.parametrize("phase", JOULES)
def test_a_job_around_a_phase_reports_its_joules(node, phase):
    first, *_, last = PHASES[phase]
    show(node.sim(), node.index(0), first)
    node.prolog(7)
    show(node.sim(), node.index(0), last)
    node.epilog(7)
    report = node.report(7)
    assert (round(report["energy_j"]), report["gpus"][0]["energy_method"]) == (
        JOULES[phase],
        "counter",
    )


def replayed(h100, rows):
    """The record of a GPU with no counter, sampled through NVML at the recording's own times."""
    sim, device = h100
    telemetry, seen, gpu = Telemetry(device), GpuTotals(), GpuRecord(sim.uuids[0], "H100", 0)
    for row in rows:
        show(sim, 0, row)
        elapsed_s = float(row["unix_time"]) - float(rows[0]["unix_time"])
        reading = telemetry.read(counters=False, process_util=True)
        tally.add_reading(seen, gpu, reading, elapsed_s, 0.1, share=None)
    summary = Summary(1, "7", 0, "n1", 0, 0, "root", 0, 0, duration_s=elapsed_s, gpus=[gpu])
    energy.add_totals(summary, Totals(1, gpus={gpu.uuid: seen}))
    return summary


@pytest.mark.parametrize(
    ("phase", "found"),
    [
        ("hold", {"holding"}),
        ("matmul", {"throttled"}),
        ("membw", set()),
        ("one_thread", {"shallow"}),
        ("burst", {"throttled"}),
        ("shared", {"throttled"}),
    ],
)
def test_integrated_power_stands_in_for_the_counter(h100, phase, found):
    summary = replayed(h100, PHASES[phase])
    assert summary.gpus[0].energy.method == "integrated"
    # The power reading is a mean over the last second, so it lags a load that starts.
    assert summary.gpus[0].energy.joules == pytest.approx(JOULES[phase], rel=0.045)
    assert {kind for kind, _ in findings([summary])} == found


def test_at_one_sample_a_second_the_whole_trace_adds_up(h100):
    assert replayed(h100, TRACE[::10]).gpus[0].energy.joules == pytest.approx(33073, rel=0.01)


def test_a_metric_that_is_not_a_number_is_left_out(node):
    show(node.sim(), node.index(0), TRACE[0])
    assert TRACE[0]["dram_bw"] == "nan"
    node.prolog(7)
    node.wait_for_rows(7, 3)
    node.epilog(7)
    (gpu,) = node.report(7)["gpus"]
    assert (gpu["sm_active_mean_pct"], gpu["dram_active_mean_pct"]) == (0, None)
    assert {row["dram_active_pct"] for row in node.rows(7)} == {""}
