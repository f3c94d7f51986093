"""The governor against programs whose true speed and energy are known, in simulated time."""

import subprocess
import sys

import pytest

from gpuhooks.hardware.simulator.curves import at
from gpuhooks.hardware.simulator.programs import Phase, phases_of, read_table
from gpuhooks.node.governor.choice import Point, choose
from support import curves
from support.depth import IS_LONG
from support.paths import CHECKOUT

sys.path.append(str(CHECKOUT))
from benchmarks.simulated_job import Job, supported_clocks

CLOCKS = supported_clocks(345, 1980)
SEEDS = range(20 if IS_LONG else 1)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    (path := tmp_path_factory.mktemp("curves") / "own.csv").write_text(curves.table())
    return path


@pytest.fixture(params=SEEDS)
def run(request, table):
    programs = read_table(table)

    def run(*nodes, seconds=1200, bound=0.05, noise=0.02, clocks=CLOCKS, edit=None, **more):
        """Each node is a list of its ranks' phases."""
        nodes = [[phases_of(programs, plan) for plan in ranks] for ranks in nodes]
        for phase in (phase for ranks in nodes for phases in ranks for phase in phases):
            if edit and phase.rows:
                vars(phase)["rows"] = [edit(row) for row in phase.rows]
        return Job(nodes, clocks, bound, noise, request.param, **more).run(seconds)

    return run


def held(score):
    return {mhz for clocks in score.clocks for mhz in clocks} - {None}


@pytest.mark.parametrize(
    ("program", "least_saved", "lowest", "highest"),
    [("memory", 22, 850, 1200), ("mixed", 10, 1600, 1800), ("compute", 0, 1875, 1980)],
)
def test_steady_work_settles_within_three_minutes_and_the_receipt_is_true(
    run, program, least_saved, lowest, highest
):
    score = run([program])
    (receipt,) = score.receipts
    assert score.settled_s <= 180
    assert score.saved_pct >= least_saved
    assert score.slowdown_pct <= 5
    assert lowest <= (receipt.best_mhz or 1980) <= highest
    assert receipt.fixed_mhz == receipt.best_mhz
    assert abs(receipt.saved_j - score.saved_j) <= receipt.saved_error_j
    assert abs(receipt.lost_s - score.lost_s) <= receipt.lost_error_s


@pytest.mark.parametrize("seconds", [1, 3, 7, 10, 20, 60, 300])
def test_phases_of_any_length_stay_within_the_bound(run, seconds):
    score = run([f"compute:{seconds},memory:{seconds}"])
    assert score.slowdown_pct <= 5
    assert score.saved_pct >= (5 if seconds >= 60 else 0)
    assert (score.receipts[0].fixed_mhz or 1980) >= 1875


def test_a_job_with_checkpoints_goes_back_to_its_clock_without_probing_again(run):
    score = run(["memory:100,checkpoint:15"])
    assert (score.slowdown_pct <= 5, score.saved_pct >= 15) == (True, True)
    assert score.receipts[0].state_s["probing"] < 300


@pytest.mark.parametrize("seconds", [20, 40, 90])
def test_probing_counts_against_the_bound_of_a_short_job(run, seconds):
    assert run(["compute"], seconds=seconds, bound=0.02, noise=0).slowdown_pct <= 2


def test_sixteen_ranks_on_two_nodes_probe_the_same_clocks_at_the_same_time(run):
    score = run(["mixed"] * 8, ["mixed"] * 8, seconds=600)
    assert (score.slowdown_pct <= 5, score.saved_pct >= 7) == (True, True)
    surveyed = [set(clocks) - {None} for clocks in score.clocks[:140]]
    assert max(map(len, surveyed)) == 1


@pytest.mark.parametrize("other", ["compute", "memory", "faint"])
def test_a_node_that_waits_for_a_slower_one_does_not_slow_it_further(run, other):
    assert run(["compute"], [other]).slowdown_pct <= 5


@pytest.mark.parametrize("skew_s", [3, 20, 60])
def test_nodes_whose_clocks_disagree_do_not_ratchet_each_other_down(run, skew_s):
    assert run(["compute"], ["compute"], skews_s=[0, skew_s], seconds=2400).slowdown_pct <= 5


def test_the_slowest_gpu_of_a_node_decides(run):
    assert (run(["compute", "memory"]).receipts[0].best_mhz or 1980) >= 1875


def test_small_counters_leave_the_clock_alone(run):
    score = run(["memory", "faint"], seconds=300)
    assert (held(score), score.receipts[0].state) == (set(), "faint")


def test_counters_that_disagree_end_at_the_reference(run):
    score = run(["memory"], edit=lambda row: row._replace(dram=row.dram * row.clock**2))
    assert (score.receipts[0].best_mhz, score.clocks[-1]) == (None, [None])
    assert "disagree" in score.receipts[0].state_s


@pytest.mark.parametrize(("below", "times"), [(0.97, 10), (0.95, 1.5), (0.85, 3), (0.7, 2)])
def test_work_that_slows_more_than_its_clock_does_keeps_the_bound(run, below, times):
    def cliff(row):
        slower = times if row.clock < below else 1
        parts = {name: getattr(row, name) / slower for name in ("tensor", "fp32", "dram")}
        return row._replace(time=row.time * slower, **parts)

    score = run(["memory"], edit=cliff, seconds=600)
    assert score.slowdown_pct <= 5
    assert abs(score.receipts[0].lost_s - score.lost_s) <= score.receipts[0].lost_error_s + 1


def test_work_with_the_same_counters_and_another_power_has_a_curve_of_its_own(table):
    (phase,) = phases_of(read_table(table), "memory:300")
    capped = Phase([row._replace(power_w=min(row.power_w, 260)) for row in phase.rows], 200)
    (receipt,) = Job([[[phase, capped]]], CLOCKS, 0.05, 0.02, seed=0).run(490).receipts
    for point in receipt.curve:
        assert point.power_w == pytest.approx(at(phase.rows, point.clock_mhz / 1980).power_w, 0.05)
    assert len(receipt.curve) > 4


def test_unsteady_work_is_mostly_left_alone(run):
    score = run(["compute"], noise=0.25)
    assert score.slowdown_pct <= 5
    assert sum(score.receipts[0].clock_s.values()) < 200


def test_the_rules_range_holds_for_probes_too(run):
    score = run(["memory"], clocks=[mhz for mhz in CLOCKS if mhz >= 1500], seconds=400)
    assert min(held(score)) == 1500


def test_the_hosts_power_moves_the_clock_up(run):
    alone, with_host = (run(["compute"], bound=0.2, host_w=w).receipts[0] for w in (None, 1500))
    assert (alone.best_mhz < 1800, alone.host_cost_j, with_host.best_mhz) == (True, None, None)


def test_the_choice_lies_between_measured_clocks_and_within_the_bound():
    reference, curve = Point(2000, 1, 0, 500), [Point(1600, 1, 0, 400), Point(1000, 1.3, 0, 200)]
    clocks = range(500, 2001, 50)
    # At 1500 MHz the time is 1 + 0.3 * (1/1500 - 1/1600) / (1/1000 - 1/1600) = 1.033.
    assert choose(reference, curve, clocks, 0.05, 0, None) == 1500
    assert choose(reference, curve, clocks, 0.5, 0, None) == 1000
    assert choose(reference, curve, clocks, 0.5, 5000, None) == 1600
    assert choose(reference, [Point(1600, 1.25, 0, 400)], clocks, 0.5, 0, None) is None


def test_the_benchmark_scores_a_table_beside_a_fixed_clock_and_the_best(table):
    command = [sys.executable, CHECKOUT / "benchmarks/governor.py", table, "--seeds=1"]
    lines = subprocess.check_output([*command, "--minutes=10"], text=True).splitlines()
    saved, slowed, *_, best, _ = map(float, next(x for x in lines if "Mean" in x).split()[1:])
    assert (lines[0][:9], 0.6 * best < saved < best, slowed < 5) == ("SIMULATED", True, True)
