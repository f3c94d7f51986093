"""gpuhooks.phase in a program that is no job, and gpuhooks.report."""

import asyncio
import math
import os
import pickle
import subprocess
import sys
import threading
import time

import pytest

import gpuhooks
from gpuhooks.api import guard, span
from gpuhooks.hardware.device import TIMINGS, Simulation
from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.records import marks
from gpuhooks.study import counters
from gpuhooks.system.deadline import any_call_is_unfinished
from support.study import cli_json, write_marks, write_node

COUNTER = "nvmlDeviceGetTotalEnergyConsumption"


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Starts simulated GPUs, which the program meets as if for the first time."""

    def start(spec="2xh100", **env):
        folder = str(tmp_path / spec)
        node = Node(Simulation(folder, "n1", spec, timing=TIMINGS["instant"]))
        for name, value in {"GPUHOOKS_SIMULATOR": folder, **env}.items():
            monkeypatch.setenv(name, value)
        span._place.cache_clear()
        guard._warned.clear()
        return node

    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    yield start
    span._place.cache_clear()


def measure(during=lambda: None, seconds=0.0):
    with gpuhooks.phase("a") as p:
        during()
        time.sleep(seconds)
    return p


def readings(at_s, counter_mj, late_s=0):
    return counters.Readings(at_s, {"GPU-a": counters.Reading(counter_mj, 300, 700, at_s + late_s)})


def test_importing_loads_next_to_nothing():
    code = """if True:
        import os, sys
        before = set(sys.modules)
        import gpuhooks
        print(*set(sys.modules) - before)
        gpuhooks.phase("a")
        print(*set(sys.modules) - before)"""
    lib = os.path.dirname(os.path.dirname(gpuhooks.__file__))
    argv = [sys.executable, "-S", "-c", code]
    bare, used = subprocess.check_output(argv, text=True, env={"PYTHONPATH": lib}).splitlines()
    assert bare == "gpuhooks"
    others = {name for name in used.split() if not name.startswith("gpuhooks")}
    assert others <= {"__future__", "contextvars", "_contextvars"}


def test_the_joules_are_the_rise_of_the_visible_gpus_counter(gpus):
    node = gpus(CUDA_VISIBLE_DEVICES="1")

    def pin(millijoules):
        with node.changing(1) as state:
            state.pinned = {"energy_mj": millijoules, "power_mw": 0}

    pin(1_000_000)
    p = measure(lambda: pin(1_050_000), 0.21)
    assert (p.energy_j, p.energy_by_gpu, p.energy_partial) == (50, {node.uuids[1]: 50}, False)
    assert (p.energy_error_j >= 70, p.metrics()["a/energy_j"], p.simulated) == (True, 50, True)
    assert pickle.loads(pickle.dumps(p)).metrics() == p.metrics()
    assert measure(lambda: pin(5), 0.21).energy_j is None  # as when the driver is reloaded


def test_rates_are_averaged_and_named_as_trackers_allow():
    with gpuhooks.phase("a") as p:
        for rate in (400, 400, 400, 40):
            p.rate(**{"images/s": rate})
    assert (p.rates, p.metrics()["a/images_per_s"]) == ({"images/s": 310}, 310)


def test_a_rate_does_not_replace_a_count_of_its_name(caplog):
    with gpuhooks.phase("a") as p:
        p.count(tokens=500)
        p.rate(tokens=7)
    assert (p.metrics()["a/tokens"], "need different names" in caplog.text) == (500, True)


def test_a_phase_that_one_worker_never_stopped_is_not_called_exact():
    marked = [(1, "start", "a"), (2, "start", "a"), (30, "stop", "a"), (1, "start", "b")]
    write_marks(write_node(7, [100] * 101), *marked)
    a, b = gpuhooks.report(7).phases
    assert (a.energy_estimate, a.energy_error_j, b.energy_estimate) == (True, a.energy_j, False)


def test_the_time_of_the_first_reading_is_no_part_of_a_phase():
    first = readings(1, 7000).carried_to(1.01)
    assert (first.at_s, first.counters_mj) == (1.01, {"GPU-a": 10_000})
    assert readings(1, 7000).carried_to(3) == readings(1, 7000)  # A GPU kept us waiting.


def test_a_phase_between_two_steps_of_the_counter_is_not_free():
    assert counters.used_between(readings(1, 7), readings(1.04, 7)) == ({"GPU-a": 12}, 23)


def test_a_counter_that_answers_late_widens_the_error_and_is_not_marked():
    late = readings(10, 3_000_000, late_s=1)
    assert counters.used_between(readings(0, 0), late) == ({"GPU-a": 3000}, 70 + 700)
    assert (late.counters_mj, readings(0, 5).counters_mj) == ({}, {"GPU-a": 5})


@pytest.mark.parametrize(
    ("spec", "env", "warning"),
    [
        ("2xh100", {"CUDA_VISIBLE_DEVICES": ""}, ""),
        ("2xh100", {"CUDA_VISIBLE_DEVICES": "-1"}, ""),
        ("2xh100", {"SLURM_JOB_ID": "7"}, "job 7 has no record"),
        ("h100", {"SLURM_SHARDS_ON_NODE": "1"}, "only a share"),
        ("a100:1g.5gb+3g.20gb", {}, "MIG slice"),
        ("display", {}, "no energy counter"),
        ("a100,h100", {"CUDA_VISIBLE_DEVICES": "0"}, "several models"),
    ],
)
def test_energy_that_is_not_known_to_be_ours_is_none(gpus, caplog, spec, env, warning):
    gpus(spec, **env)
    assert (measure().energy_j, measure().energy_j) == (None, None)
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


@pytest.mark.root
def test_a_gpu_on_which_another_user_computes_is_left_out(gpus):
    node = gpus()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=65534) as other:
        node.save_load(0, Load(other.pid, "matmul", 100, time.monotonic(), time.monotonic()))
        p = measure()
    assert (p.energy_by_gpu[node.uuids[0]], p.energy_partial) == (None, True)
    assert p.energy_j == p.energy_by_gpu[node.uuids[1]]


def test_a_gpu_that_hangs_keeps_one_thread_and_comes_back(gpus, caplog, monkeypatch):
    node = gpus()
    measure()
    node.set_faults(Fault(COUNTER, "hang", gpu=0))
    try:
        assert [measure().energy_by_gpu[node.uuids[0]] for _ in range(3)] == [None] * 3
        hung = span._place()[1]._calls[node.uuids[0]]
        assert measure().energy_partial
        assert span._place()[1]._calls[node.uuids[0]] is hung
    finally:
        node.set_faults()
    hung.join()
    assert not measure().energy_partial
    assert "does not answer" in caplog.text

    monkeypatch.setattr(threading.Thread, "start", lambda _: 1 / 0)
    assert (measure().energy_j, any_call_is_unfinished()) == (None, False)


def test_each_call_of_a_decorated_function_is_a_phase(gpus):
    gpus("h100")
    shared, together = gpuhooks.phase("shared"), threading.Barrier(3)
    seen = []

    @gpuhooks.phase
    def descend(depth):
        inner = descend(depth - 1) if depth else []
        gpuhooks.current_phase().count(depth=depth)
        return [gpuhooks.current_phase(), *inner]

    @gpuhooks.phase("task")
    async def task(number):
        await asyncio.sleep(0.01)
        gpuhooks.current_phase().count(n=number)
        return gpuhooks.current_phase()

    async def both():
        return await asyncio.gather(task(1), task(2))

    def in_thread(number):
        with shared as p:
            together.wait()
            p.count(n=number)
        seen.append((p.counts["n"], p.duration_s > 0))

    assert [(p.name, p.counts["depth"]) for p in descend(1)] == [("descend", 1), ("descend", 0)]
    assert [(p.counts["n"], p.duration_s >= 0.01) for p in asyncio.run(both())] == [
        (1, True),
        (2, True),
    ]
    threads = [threading.Thread(target=in_thread, args=[number]) for number in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sorted(seen) == [(0, True), (1, True), (2, True)]
    assert gpuhooks.current_phase() is None


def test_the_programs_own_mistakes(gpus, caplog):
    gpus("h100")
    with pytest.raises(KeyError), gpuhooks.phase("a") as p:
        p.count(good=1, diverged=math.nan, text="many")
        raise KeyError
    assert (p.counts, p.energy_j is None, len(caplog.messages)) == ({"good": 1}, False, 2)
    for name in ("", " ", "a\n", "a" * (marks.MAX_NAME_CHARS + 1), 7):
        with pytest.raises(ValueError, match="is not a name"):
            gpuhooks.phase(name)
    with pytest.raises(TypeError, match="use `with` inside it"):
        gpuhooks.phase(lambda: (yield))


def test_report_is_what_the_command_prints():
    write_marks(write_node(7, [100] * 21), (5, "start", "a"), (15, "stop", "a"))
    report = gpuhooks.report(7)
    assert isinstance(report, gpuhooks.JobReport)
    assert (report.to_dict(), report.phases[0].duration_s) == (cli_json("report", 7), 10)
    with pytest.raises(gpuhooks.Failure, match="8"):
        gpuhooks.report(8)
