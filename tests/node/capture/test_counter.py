"""When the energy counter is believed, over jobs too long for the real clock."""

import pytest

from gpuhooks.analysis.report.findings import findings
from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.records import faults, store
from gpuhooks.records.energy import add_totals
from support.replay import Replay


def play(replay, seconds, sampled_w, counted_w, **shown):
    for _ in range(seconds):
        more_mj = 1000 * (counted_w - sampled_w)
        replay.show(watts=sampled_w, energy_mj=replay.counter_mj(0) + more_mj, **shown)
        replay.run(1)


def outcome(summary):
    (gpu,) = summary.gpus
    own = faults.of_gpu(summary, gpu, summary.totals.gpus[gpu.uuid])
    assert len(own) == sum(found.kind == "fault" for found in findings([summary]))
    return gpu.energy.method, round(gpu.energy.joules / summary.duration_s), len(own)


@pytest.mark.parametrize(
    ("model", "sampled_w", "counted_w", "expected"),
    [
        # Each sample falls on the peak, or in the trough, of a load with a period of 1 s.
        ("v100", 300, 100, ("counter", 100, 0)),
        ("a100", 60, 350, ("counter", 350, 0)),
        ("a100", 125, 2, ("integrated", 125, 1)),
        ("a100", 125, 1250, ("integrated", 125, 1)),
        # An H100's samples are means, and miss nothing.
        ("h100", 125, 135, ("counter", 135, 0)),
        ("h100", 125, 62, ("integrated", 125, 1)),
        ("h100", 125, 250, ("integrated", 125, 1)),
    ],
)
def test_a_counter_is_doubted_only_where_the_samples_rule_it_out(
    tmp_path, model, sampled_w, counted_w, expected
):
    with Replay(tmp_path, model) as replay:
        claim = replay.start(7)
        play(replay, 35, sampled_w, counted_w)
        assert outcome(replay.end(claim)) == expected


@pytest.mark.parametrize(("counted_w", "method"), [(400, "counter"), (1200, "integrated")])
def test_a_modules_counter_is_held_against_the_modules_power(tmp_path, counted_w, method):
    with Replay(tmp_path, "gh200") as replay:
        claim = replay.start(7)
        play(replay, 35, 125, counted_w, module_power_mw=400_000)
        energy = replay.end(claim).gpus[0].energy
    assert (energy.method, energy.covers) == (method, "module" if counted_w == 400 else "board")


@pytest.mark.parametrize(("counted_w", "covers"), [(400, "module"), (125, "board")])
def test_the_counter_shows_what_it_covers_on_a_module_of_any_model(tmp_path, counted_w, covers):
    with Replay(tmp_path, "h100") as replay:
        replay.show(module_power_mw=400_000)
        claim = replay.start(7)
        play(replay, 35, 125, counted_w, module_power_mw=400_000)
        summary = replay.end(claim)
    assert outcome(summary) == ("counter", counted_w, 0)
    assert summary.gpus[0].energy.covers == covers


@pytest.mark.parametrize(
    ("model", "shown", "tolerance"),
    [("gh200", {"module_power_mw": 400_000}, 0.02), ("v100", {}, 0.2)],
)
def test_a_young_jobs_energy_so_far_follows_the_counter(tmp_path, model, shown, tolerance):
    with Replay(tmp_path, model) as replay:
        replay.show(watts=125, **shown)
        claim = replay.start(7)
        play(replay, 45, 125, 400, memory={replay.pids[7][0]: 500}, **shown)
        so_far = store.load(claim.record)
    assert so_far.gpus[0].energy.joules == pytest.approx(400 * so_far.duration_s, rel=tolerance)


def test_a_gpu_that_is_lost_is_one_fault_however_many_calls_meet_it(tmp_path):
    with Replay(tmp_path) as replay:
        claim = replay.start(7)
        replay.run(3)
        replay.sim.set_faults(Fault("*", "error", 0, 15))
        replay.run(5)
        replay.sim.set_faults()
        assert outcome(replay.end(claim))[2] == 1


def test_a_leap_is_found_that_a_long_jobs_mean_would_hide(tmp_path):
    with Replay(tmp_path, "a100") as replay:
        replay.show(watts=100)
        claim = replay.start(7, interval_s=60)
        replay.run(1800, 60)
        replay.show(watts=100, energy_mj=replay.counter_mj(0) + 100_000_000)
        replay.run(1800, 60)
        assert outcome(replay.end(claim)) == ("integrated", 100, 1)


def test_a_counter_that_is_read_long_after_the_end_does_not_bill_the_next_jobs_work(tmp_path):
    with Replay(tmp_path) as replay:
        replay.show(watts=100)
        claim = replay.start(7)
        replay.run(10)
        summary = replay.end(claim)
    (gpu,) = summary.gpus
    gpu.late_end_s, gpu.energy_end_mj = 20, gpu.energy_end_mj + 20 * 700_000
    add_totals(summary, None)
    assert outcome(summary) == ("integrated", 100, 0)


def test_the_shares_of_a_gpu_with_a_wrong_counter_add_up_to_its_samples(tmp_path):
    with Replay(tmp_path) as replay:
        claims = [replay.start(job) for job in (1, 2)]
        pids = [pid for (pid,) in replay.pids.values()]
        busy = {"util": 100, "memory": dict.fromkeys(pids, 500), "work": dict(zip(pids, (75, 25)))}
        play(replay, 40, 400, 2, **busy)
        energies = [replay.end(claim).gpus[0].energy for claim in claims]
    assert [energy.method for energy in energies] == ["integrated"] * 2
    assert [energy.joules for energy in energies] == pytest.approx([12000, 4000], abs=400)


@pytest.mark.parametrize(
    ("code", "seconds", "is_fault"),
    [(999, 20, False), (999, 70, True), (15, 2, True)],
)
def test_an_error_that_passes_is_a_fault_if_it_lasted_or_the_gpu_was_lost(
    tmp_path, code, seconds, is_fault
):
    with Replay(tmp_path) as replay:
        replay.show(watts=100)
        claim = replay.start(7, interval_s=2)
        replay.run(4, 2)
        replay.sim.set_faults(Fault("nvml[DG]*", "error", code=code))
        replay.run(seconds, 2)
        replay.sim.set_faults()
        replay.run(4, 2)
        method, watts, count = outcome(replay.end(claim))
    assert (method, watts, bool(count)) == ("counter", 100, is_fault)
