"""`gpuhooks simulate load --table`: the table that it reads, and how it plays it."""

import itertools
import subprocess
import sys
import time

import pytest

from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.simulator import playing
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.programs import Course, phases_of, read_table
from gpuhooks.hardware.simulator.workload import Workload
from gpuhooks.hardware.vendors import open_backend
from gpuhooks.system.errors import InputError
from support import curves
from support.site import until

TABLE = "workload,clock_mhz,time_s,power_w,dram_active\na,700,20,150,0.1\na,1400,10,390,0.2\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "t.csv").write_text(text, encoding)
        return read_table(str(tmp_path / "t.csv"))

    return read


@pytest.mark.parametrize(("between", "encoding"), [(";", "utf-8-sig"), ("\t", "utf-16")])
def test_a_table_as_a_spreadsheet_saves_it_with_repeats(read, between, encoding):
    text = f"\n{TABLE}\na,700,30,170,0.1\n".replace(",", between).replace("\n", "\r\n")
    rows = read(text, encoding)["a"].rows
    assert [(*row[:3], row.dram) for row in rows] == [(0.5, 2.5, 160, 0.1), (1, 1, 390, 0.2)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("time_s", "time_ms", "has no column time_s"),
        ("dram_active", "power_w", "the column power_w twice"),
        (TABLE.partition("\n")[2], "", "a header, but no rows"),
        (",20,", ",nan,", "line 2: time_s 'nan' is no number"),
        (",20,", ",20,5,", "line 2: it has more cells"),
        (",20,", ",20000,", "times differ by a factor of 1000"),
        ("1400", "1.400", "line 3: clock_mhz '1.400' is no number from 100"),
        ("0.2", "20", "line 3: dram_active '20' is no number from 0 to 1"),
        (",0.2", "", "line 3: dram_active ''"),
        ("a,1400", ",1400", "line 3: its workload has no name"),
        ("a,1400", "A,1400", "'a' has only one clock"),
    ],
)
def test_a_table_in_doubt_is_refused(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(TABLE.replace(old, new))


@pytest.mark.parametrize(
    ("plan", "message"),
    [("b:1", "choose from a, checkpoint"), ("a:soon", "no number"), ("a:0.000001", "from 0.1 up")],
)
def test_wrong_phases_are_refused(read, plan, message):
    with pytest.raises(InputError, match=message):
        phases_of(read(TABLE), plan)


@pytest.fixture
def node(tmp_path):
    return Node(Simulation(str(tmp_path / "simulator"), "n1", "2xh100"))


def activity(node, index):
    """A function that gives the per cent of the pipes and of memory, as the sampler sees them."""
    telemetry = open_backend(node.simulation).device(node.uuids[index]).telemetry()
    telemetry.allow_gpm(True, progress=True)

    def once():
        values = telemetry.read(time.monotonic()).values
        return "pipe_pct" in values and (round(values["pipe_pct"]), round(values["dram_pct"]))

    return once


class Steps:
    """In place of the module `time`: each sleep is at once, and notes what GPU 0 is playing."""

    def __init__(self, node):
        self._node, self._now, self.tensor = node, time.monotonic(), []
        self.time = self.monotonic

    def monotonic(self):
        return self._now

    def sleep(self, seconds):
        (load,) = self._node.running(0)
        self.tensor.append(load.curve[-1][3])
        self._now += seconds


def test_phases_and_a_checkpoint_take_turns_and_a_low_clock_stretches_one(node, read, monkeypatch):
    with node.changing(0) as state:
        state.gpu_lock = [990, 990]
    phases = phases_of(read(curves.table()), "compute:1,checkpoint:0.5,memory:1")
    monkeypatch.setattr(playing, "time", steps := Steps(node))
    playing.play(node, {0: node.uuids[0]}, Workload("", 1, 3.5, True), Course(phases, 0, 0), None)
    played = [(tensor, len([*same])) for tensor, same in itertools.groupby(steps.tensor)]
    assert [tensor for tensor, _ in played] == [0.56, 0, 0.064, 0.56]
    assert [count for _, count in played] == pytest.approx([20, 5, 10, 20], abs=1)


def test_two_loads_in_sync_wait_for_the_slower(node, tmp_path):
    (tmp_path / "t.csv").write_text(curves.table())
    with node.changing(1) as state:
        state.gpu_lock = [990, 990]
    argv = [sys.executable, "-m", "gpuhooks", "simulate", "load", "--seconds=120"]
    argv += [f"--table={tmp_path}/t.csv", "--phases=compute", f"--sync={tmp_path}/sync"]
    envs = [{"GPUHOOKS_SIMULATOR": node.folder, "GPUHOOKS_GPUS": uuid} for uuid in node.uuids]
    fast, loads = activity(node, 0), [subprocess.Popen(argv, env=envs[0])]
    try:
        until(lambda: fast() == (70, 20), "full speed")
        loads.append(subprocess.Popen(argv, env=envs[1]))
        until(lambda: fast() == (35, 10), "the other's half speed")
    finally:
        for load in loads:
            load.kill()
            load.wait()
