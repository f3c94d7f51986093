"""The sampler beside a GPU that is late or lost, a job that ends, and a spool that hangs."""

import contextlib

import pytest

from gpuhooks.hardware.device import Timing
from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.records.gpu_totals import gap_limit_s
from support import mounts
from support.site import kinds, said, until

pytestmark = pytest.mark.slow
GPU_IS_LOST = 15


def times(node, job, minor):
    return [float(row["elapsed_s"]) for row in node.rows(job) if row["gpu"] == node.uuid(minor)]


def test_a_counter_that_the_prolog_missed_is_read_by_the_sampler(node):
    node.sim().set_faults(Fault("*GetTotalEnergy*", "error", node.index(1)))
    node.prolog(7, "0,1")
    node.wait_for_rows(7, 4)
    node.sim().set_faults()
    node.wait_for_rows(7, 8)
    node.epilog(7, "0,1")
    report = node.report(7)
    prompt, late = report["gpus"]
    assert (prompt["energy_missing_s"], late["energy_method"]) == (0, "counter")
    assert late["energy_missing_s"] == pytest.approx(times(node, 7, 1)[0], abs=0.002)
    assert late["power_mean_w"] == pytest.approx(80, rel=0.25)
    assert (report["energy_partial"], said(report, "fault")) == (True, "")


def test_a_gpu_that_is_lost_during_the_prolog_is_sampled_once_it_answers(node):
    node.waits_for_workers = False  # It stays, to look for the GPU.
    node.configure(health={"drain": False})
    node.sim().set_faults(Fault("*", "error", node.index(1), GPU_IS_LOST))
    node.prolog(7, "0,1")
    until(lambda: times(node, 7, 0)[-1:] > [1.2], "the other GPU's samples")
    running = node.report(7)
    assert [gpu["uuid"] for gpu in running["gpus"]] == [node.uuid(0), None]
    assert "The energy lacks a GPU that never answered" in node.cli("report", 7).stdout
    node.sim().set_faults()
    until(lambda: len(times(node, 7, 1)) > 4, "the late GPU's samples")
    node.epilog(7, "0,1")
    node.assert_at_rest()
    report = node.report(7)
    late = report["gpus"][1]
    assert (late["uuid"], late["energy_method"]) == (node.uuid(1), "counter")
    assert 1.2 < late["energy_missing_s"] <= times(node, 7, 1)[1]
    assert late["power_mean_w"] == pytest.approx(80, rel=0.25)
    assert (running["energy_partial"], report["energy_partial"]) == (True, True)


def test_the_energy_of_a_gpu_that_is_lost_half_way_says_what_it_lacks(node):
    node.prolog(7, "0,1")
    node.wait_for_rows(7, 6)
    node.sim().set_faults(Fault("*", "error", node.index(1), GPU_IS_LOST))
    node.wait_for_rows(7, 4)
    node.epilog(7, "0,1")
    report, text = node.report(7), node.cli("report", 7).stdout
    lost, last_s = report["gpus"][1], times(node, 7, 1)[-1]
    assert lost["energy_j"] == pytest.approx(80 * last_s, rel=0.25)
    assert lost["energy_missing_s"] == pytest.approx(report["duration_s"] - last_s, abs=0.002)
    assert (report["energy_partial"], "fault" in kinds(report)) == (True, True)
    assert "of only some of the time" in text
    assert f"The energy lacks {lost['energy_missing_s']:.1f} s of n1:{node.index(1)}" in text


def test_a_gpu_that_keeps_the_sampler_waiting_is_late_and_has_not_failed(node):
    node.sim().set_faults(Fault("*GetUtilizationRates", "hang", node.index(1)))
    node.prolog(7, "0,1")
    until(lambda: times(node, 7, 0)[-1:] > [6.5], "the sampler to give up waiting")
    node.sim().set_faults()
    until(lambda: times(node, 7, 1), "the late GPU's samples")
    node.epilog(7, "0,1")
    report = node.report(7)
    assert [gpu["energy_method"] for gpu in report["gpus"]] == ["counter"] * 2
    assert (report["energy_partial"], said(report, "fault")) == (False, "")
    assert "no samples for some of the time" in said(report, "gap")


def test_an_ended_jobs_gpu_is_let_go_and_the_other_job_loses_nothing(node):
    (sim := node.sim()).set_persistence(False)
    node.prolog(7, "0", "gpu-power=300")
    node.prolog(8, "1")
    node.wait_for_rows(8)
    (sampler,) = node.processes("sampler")
    assert sampler.pid in sim.clients(node.index(1))
    node.epilog(8, "1")
    # Longer than a gap, so the sampler can't just wait for its own new init.
    sim.set_timing(Timing(init_s=2.5, setter_s=0, attach_s=0, serial=True))
    until(lambda: not sim.clients(node.index(1)), "the GPU to be let go")
    sim.raise_xid(node.index(0), 13)
    until(lambda: sim.clients(node.index(0)) == {sampler.pid}, "the sampler to be back")
    sim.set_timing(None)
    node.wait_for_rows(7, 2)
    assert not sim.clients(node.index(1))
    assert node.changed() == {0: {"power": 300}}
    node.epilog(7)
    node.assert_at_rest()
    report, sampled = node.report(7), times(node, 7, 0)
    assert max(b - a for a, b in zip(sampled, sampled[1:])) < gap_limit_s(report["interval_s"])
    assert [found["count"] for found in report["findings"] if "xid" in found] == [1]
    assert (report["gpus"][0]["energy_method"], said(report, "fault")) == ("counter", "")


@pytest.mark.root
def test_while_the_spool_hangs_the_sampler_does_all_else_and_then_catches_up(node):
    with node.sim().changing(node.index(0)) as state:
        state.energy_mj = 10**9
    node.prolog(7, "0", "gpu-power=300")
    node.wait_for_rows(7)
    with mounts.hung(node.spool):
        (sampler,) = node.processes("sampler")
        until(lambda: any(map(waits_for_fuse, sampler.threads())), "the sampler to meet the hang")
        node.sim().reload_driver()
        until(lambda: node.changed() == {0: {"power": 300}}, "the sampler to have it set again")
    node.wait_for_rows(7, 2)
    node.epilog(7)
    node.assert_at_rest()
    assert node.report(7)["gpus"][0]["samples"] == len(node.rows(7))


def waits_for_fuse(thread):
    with contextlib.suppress(OSError), open(f"/proc/{thread.id}/wchan") as file:
        return file.read().startswith(("fuse", "request_wait"))
