"""The simulator and the energy figures against a recording of a real H100."""

import json
import time
from pathlib import Path

import pynvml
import pytest

from gpuhooks.analysis.report.findings import findings
from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.hardware.vendors import open_backend
from support.replay import H100, Replay, phases, trace

CALLS = json.loads((H100 / "calls.json").read_text())
TRACE, PHASES = trace(), phases()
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
    return sim, open_backend(simulation).device(sim.uuids[0])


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
        sim.save_load(0, Load(1, "matmul", 5190, time.monotonic() - 1))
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


def test_the_hooks_report_the_joules_between_two_recorded_counters(node):
    """Of one second, since a whole phase's would be impossible in so short a job."""
    first, last = PHASES["matmul"][50], PHASES["matmul"][60]
    show(node.sim(), node.index(0), first)
    node.prolog(7)
    show(node.sim(), node.index(0), last)
    node.epilog(7)
    (gpu,) = node.report(7)["gpus"]
    joules = (int(last["energy_mj"]) - int(first["energy_mj"])) / 1000
    assert (gpu["energy_j"], gpu["energy_method"]) == (joules, "counter")
    assert joules > 600


def replayed(replay, rows):
    """The record of one job that ran all the recording's processes, sampled once a second."""
    replay.pin(0, rows[0])
    pids = sorted({int(pair.split(":")[0]) for row in rows for pair in row["processes"].split()})
    claim = replay.start(7, processes=len(pids))
    replay.play(rows, dict(zip(pids, replay.pids[7])))
    return claim, replay.end(claim)


@pytest.fixture
def replay(tmp_path):
    with Replay(tmp_path) as replay:
        yield replay


@pytest.mark.parametrize(
    ("phase", "found"),
    [
        ("hold", ["holding"]),
        ("matmul", []),
        ("membw", []),
        ("one_thread", ["shallow"]),
        ("burst", []),  # whose utilisation reads 0 at nearly every whole second
        ("shared", []),
    ],
)
def test_each_phase_gets_its_finding_and_no_other(replay, phase, found):
    _, summary = replayed(replay, PHASES[phase])
    assert [finding.kind for finding in findings([summary])] == found
    assert round(summary.gpus[0].energy.joules) == JOULES[phase]
    # The power reading is a mean over the last second, so it lags a load that starts.
    assert summary.gpus[0].energy.integrated_j == pytest.approx(JOULES[phase], rel=0.06)


def test_the_whole_trace_adds_up_and_takes_a_quarter_of_dmons_room(replay):
    claim, summary = replayed(replay, TRACE)
    assert summary.gpus[0].energy.integrated_j == pytest.approx(33073, rel=0.01)
    assert summary.totals.gpus[replay.sim.uuids[0]].samples >= 113
    stored = Path(claim.record, "samples.csv.gz").stat().st_size
    assert stored <= (H100 / "dmon.txt").stat().st_size / 4


def test_of_three_jobs_on_one_gpu_the_one_that_works_gets_the_energy(replay):
    replay.pin(0, PHASES["shared"][0])
    claims = [replay.start(pid) for pid in (886, 887, 888)]
    replay.play(PHASES["shared"], {pid: ours for pid, (ours,) in replay.pids.items()})
    ended = [replay.end(claim) for claim in claims]
    works, holds, bursts = energies = [summary.gpus[0].energy for summary in ended]
    assert works.joules > 0.7 * (works.joules + bursts.joules)
    assert (holds.joules, bursts.joules > 0, works.split) == (0, True, "use")
    total = sum(energy.joules + energy.idle_j + energy.unattributed_j for energy in energies)
    assert round(total) == JOULES["shared"]
    assert [[f.kind for f in findings([summary])] for summary in ended] == [[], ["holding"], []]


def test_a_metric_that_is_not_a_number_is_left_out(node):
    show(node.sim(), node.index(0), TRACE[0])
    assert TRACE[0]["dram_bw"] == "nan"
    node.prolog(7)
    node.wait_for_rows(7, 3)
    node.epilog(7)
    (gpu,) = node.report(7)["gpus"]
    assert (gpu["sm_active_mean_pct"], gpu["dram_active_mean_pct"]) == (0, None)
    assert {row["dram_active_pct"] for row in node.rows(7)} == {""}
