"""`mode: off`, and leaving `enforce`, with jobs running."""

import pytest

from support.site import CONFIG, until

RULES = [{**CONFIG["rules"][0], "mode": "enforce"}]
BASELINE = [{"clock": 1005, "power": 500}]
AT_BASELINE = {"clock": [1005, 1005], "power": 500}


def test_off_outranks_a_rule_that_enforces(node):
    rules = [{**RULES[0], "hide": True, "defaults": {"power": 400}}]
    node.configure(mode="off", rules=rules, baseline=BASELINE)
    node.prolog(7, "0", "gpu-power=9000")
    assert "in off mode" in node.task_prolog(7)
    node.cli("recover")
    node.epilog(7)
    assert node.written() == set()
    node.assert_at_rest()


@pytest.mark.parametrize("line", ["mode: off", "mode: 'OFF'  # Ada, 3 am\nrules: [", "mode: false"])
def test_off_works_in_a_file_that_has_a_mistake(node, line):
    node.configure(mode="enforce")
    node.prolog(6, "1")
    node.config_path.write_text(f"{node.config_path.read_text()}{line}\n")
    node.prolog(7, "0", "gpu-power=300")
    assert "in off mode" in node.task_prolog(7)
    assert node.written() == set()


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_leaving_enforce_lifts_every_baseline_and_a_job_keeps_its_own_settings(node, mode):
    node.configure(baseline=BASELINE)
    node.cli("recover")
    node.prolog(7, "0", "gpu-power=300")
    node.configure(baseline=BASELINE, mode=mode)
    until(lambda: node.changed() == {0: {"power": 300}}, "the sampler to notice the edit")
    node.epilog(7)
    assert node.changed() == {}
    timeline = node.report(7)["gpus"][0]["timeline"]
    assert [entry["clock_mhz"] for entry in timeline] == [1005, None]


@pytest.mark.parametrize("then", ["prolog", "epilog", "recover"])
def test_with_no_sampler_whatever_runs_next_lifts_them(node, then):
    unsampled = {"filters": {"none": [{"name": "nothing"}]}, "capture": {"devices": "none"}}
    node.configure(baseline=BASELINE, **unsampled)
    node.cli("recover")
    node.prolog(7, "0")
    node.configure(baseline=BASELINE, mode="observe", **unsampled)
    assert node.changed() == dict.fromkeys(range(4), AT_BASELINE)
    {
        "prolog": lambda: node.prolog(8, "1"),
        "epilog": lambda: node.epilog(7),
        "recover": lambda: node.cli("recover"),
    }[then]()
    assert node.changed() == {}


def test_a_job_that_is_only_observed_reports_the_baseline_that_others_have(node):
    node.configure(baseline=BASELINE, rules=[{"match": {"partition": "p"}, "mode": "observe"}])
    node.cli("recover")
    node.prolog(7, "0")
    node.epilog(7)
    assert node.changed()[0] == AT_BASELINE
    assert node.report(7)["gpus"][0]["baseline"] == "clock 1005 MHz, power 500 W"


def test_under_off_nothing_is_set_again_but_the_ceiling(node):
    node.prolog(7, "0", "gpu-clock=1320 gpu-power=300")
    node.prolog(8, "1", "gpu-clock=1320 gpu-power=600")
    node.configure(mode="off", rules=RULES)
    node.cli("cap", "80%")
    node.cli("cap", "--lift")
    assert [node.changed()[minor]["power"] for minor in (0, 1)] == [300, 600]
    assert node.changed()[0]["clock"] == [1320, 1320]
    node.cli("cap", "80%")
    node.sim().reload_driver()
    for _ in range(2):
        node.cli("recover")
        assert node.changed() == {minor: {"power": 560} for minor in range(4)}
    node.cli("cap", "--lift")
    assert node.changed() == {}
