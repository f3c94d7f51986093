"""A GPU's target, and the record's account of what was in force and why."""

import os
import time

from gpuhooks.hardware.device import ClockRange, Settings
from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.hardware.simulator.physics import Load
from gpuhooks.node.control import timeline
from gpuhooks.node.control.journal import Journal
from gpuhooks.node.control.target import Target
from gpuhooks.records.summary import GpuRecord
from support.site import said


def in_force(node, job):
    (gpu,) = node.report(job)["gpus"]
    times = [entry["at_s"] for entry in gpu["timeline"]]
    assert times == sorted(set(times))
    assert times[0] == 0
    return [(at["source"], at["clock_mhz"], at["power_w"]) for at in gpu["timeline"]]


def test_the_job_outranks_the_baseline_one_setting_at_a_time():
    target = Target("7.1", Settings(power=300), None)
    journalled = Settings(power=500, compute_mode="exclusive")
    assert target.choices("power", journalled) == [("job", 300), ("baseline", 500)]
    assert target.choices("compute_mode", journalled) == [("baseline", "exclusive")]
    assert target.choices("clock", journalled) == []
    assert Target(None, Settings(), Settings()).choices("power", journalled) == []


def test_each_job_starts_with_what_it_finds(node):
    node.prolog(6, "3")
    node.configure(baseline=[{"power": 500}])
    node.prolog(7, "0", "gpu-clock=900-1320")
    node.prolog(8, "1")
    node.sim().set_faults(Fault("*SetGpuLocked*", "error", code=2))
    node.prolog(9, "2", "gpu-clock=1320 gpu-optional")
    assert in_force(node, 6) == [("default", None, None)]
    assert in_force(node, 7) == [("job", 1320, 500)]
    assert in_force(node, 8) == in_force(node, 9) == [("baseline", None, 500)]
    (entry,) = node.report(7)["gpus"][0]["timeline"]
    assert entry["clock_min_mhz"] == 900
    assert entry["sources"] == {"clock": "job", "power": "baseline"}


def test_settings_lapse_under_a_sharer_and_return_and_drift_is_judged_by_that(node):
    node.share_gpus()
    node.configure(baseline=[{"power": 500}])
    node.prolog(7, "0", "gpu-clock=1320 gpu-power=300")
    node.prolog(8)
    node.wait_for_rows(8)
    node.sim().save_load(node.index(0), Load(os.getpid(), "one_thread", 5190, time.monotonic()))
    # The lock is slow to return, and for those samples the job has the GPU to itself without it.
    node.sim().set_faults(Fault("*SetGpuLocked*", "delay", seconds=1.5))
    node.epilog(8)
    node.epilog(7)
    assert in_force(node, 7) == [("job", 1320, 300), ("baseline", None, 500), ("job", 1320, 300)]
    assert in_force(node, 8) == [("baseline", None, 500)]
    assert "1980" in [row["sm_clock_mhz"] for row in node.rows(7)]
    assert len(said(node.report(7), "drift").splitlines()) == 1
    assert "lapsed" in said(node.report(7), "drift")


def test_a_full_timeline_keeps_its_first_and_latest_entries():
    gpu = GpuRecord("GPU-1", "H100", 0)
    for second in range(1000):
        journal = Journal(holder="7.1", in_force=Settings(power=200 + second % 2))
        assert timeline.add(gpu, journal, second)
        assert not timeline.add(gpu, journal, second + 0.5)
    assert [entry.at_s for entry in gpu.timeline] == [0, *range(745, 1000)]


def test_a_setting_that_is_lost_and_cannot_be_set_again_is_drift(node):
    node.prolog(7, "0", "gpu-power=300")
    with node.sim().changing(node.index(0)) as state:
        state.power_limit_mw = 700_000
    node.sim().set_faults(Fault("*SetPower*", "error"))
    node.cli("recover")
    node.sim().set_faults()
    node.epilog(7)
    assert in_force(node, 7) == [("job", None, 300), ("default", None, None)]
    assert "power did not hold" in said(node.report(7), "drift")


def test_a_governors_old_entries_become_one_range_and_spare_the_ceilings():
    gpu = GpuRecord("GPU-1", "H100", 0, sm_clock_max_mhz=1980)
    for minute in range(1000):
        journal = Journal(holder="7.1", ceiling_w=500 if 300 <= minute < 400 else None)
        if minute % 2:
            journal.in_force, journal.sources = (
                Settings(ClockRange(900, 900)),
                {"clock": "governor"},
            )
        timeline.add(gpu, journal, 60 * minute)
    assert len(gpu.timeline) == 48
    assert (gpu.timeline[1].clock_min_mhz, gpu.timeline[1].clock_mhz) == (900, 1980)
    assert next(entry.at_s for entry in gpu.timeline if entry.ceiling_w) == 300 * 60
    assert [entry.clock_mhz for entry in gpu.timeline[-2:]] == [None, 900]
