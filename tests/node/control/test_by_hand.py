"""A power limit that someone else has set is theirs."""

import pytest

from support.site import said, until

ANY_POWER = [{"match": {}, "allow": {"power": True}}]


@pytest.fixture(autouse=True)
def any_power(node):
    node.configure(rules=ANY_POWER)


def by_hand(node, watts):
    with node.sim().changing(node.index(0)) as state:
        state.power_limit_mw = watts * 1000


def limit(node):
    return node.changed().get(0, {}).get("power", 700)


@pytest.mark.parametrize(("asked", "baseline"), [(650, None), (300, None), (650, 500), (None, 600)])
def test_a_change_under_a_job_outlasts_recover_and_the_epilog(node, asked, baseline):
    node.configure(rules=ANY_POWER, baseline=baseline and [{"power": baseline}])
    node.prolog(7, "0", asked and f"gpu-power={asked}")
    by_hand(node, 560)
    node.cli("recover")
    assert limit(node) == 560
    node.epilog(7)
    node.cli("recover")
    assert limit(node) == 560
    report = node.report(7)
    assert ("set to 560 W by hand" in said(report, "drift")) == bool(asked)
    assert report["gpus"][0]["timeline"][-1]["source"] == "hand"

    by_hand(node, 700)
    node.cli("recover")
    assert limit(node) == (baseline or 700)


def test_a_cut_that_only_the_epilog_meets_stays_and_keeps_its_persistence_mode(node):
    node.configure(rules=ANY_POWER, simulate={"gpus": "4xh100", "persistence": False})
    node.prolog(7, "0", "gpu-power=650")
    by_hand(node, 560)
    node.epilog(7)
    until(lambda: not node.processes(), "the GPU's last client to leave")
    node.cli("simulate", "show")
    assert limit(node) == 560
    by_hand(node, 700)
    node.cli("recover")
    assert node.sim().state(node.index(0)).persistence == 0
    node.assert_at_rest()


@pytest.mark.parametrize("asked", [300, 650])
@pytest.mark.parametrize("recovers", [False, True])
def test_a_cut_that_is_lifted_during_a_job_does_not_come_back(node, asked, recovers):
    by_hand(node, 560)
    node.prolog(7, "0", f"gpu-power={asked}")
    assert limit(node) == min(asked, 560)
    assert ("an admin has set the GPU's power limit to 560 W" in node.task_prolog(7)) == (
        asked > 560
    )
    by_hand(node, 700)
    if recovers:
        node.cli("recover")
        assert limit(node) == 700
    node.epilog(7)
    node.assert_at_rest()
    if asked > 560:
        assert node.report(7)["gpus"][0]["power_held_w"] == 560


def test_neither_a_baseline_nor_a_sharers_coming_raises_a_cut(node):
    node.configure(rules=ANY_POWER, baseline=[{"power": "100%"}])
    node.share_gpus()
    by_hand(node, 560)
    node.prolog(7, "0", "gpu-power=300")
    by_hand(node, 250)
    node.prolog(8, "0")
    node.epilog(8)
    node.epilog(7)
    assert limit(node) == 250


def test_a_reload_of_the_driver_is_no_change_by_hand(node):
    with node.sim().changing(node.index(0)) as state:
        state.energy_mj = 1e12  # it has been up for months
    by_hand(node, 560)
    node.prolog(7, "0", "gpu-power=300")
    node.end_processes()  # so that no sampler sees it
    node.sim().reload_driver()
    node.cli("recover")
    assert limit(node) == 300
    node.epilog(7)
    assert limit(node) == 700
    assert "by hand" not in said(node.report(7), "drift")
