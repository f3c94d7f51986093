"""AMD's GPUs through the launchers: one cap for a card's dies, one clock for a socket's parts."""

import json

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.node.control.journal import Journals
from support.site import AMD_ALLOW, kinds, said, until

RULES = [{"match": {}, "allow": AMD_ALLOW}]
CEILING = {"clock": [500, 1200]}


@pytest.fixture
def node(node):
    node.use_amd("4xmi250x")
    return node


def timeline(node, job):
    return [
        [(at["source"], at["power_w"]) for at in gpu["timeline"]]
        for gpu in node.report(job)["gpus"]
    ]


def test_a_job_with_both_dies_gets_one_cap_and_a_clock_ceiling_on_each(node):
    node.prolog(7, "2,3", "gpu-clock=1200 gpu-power=400")
    assert node.changed() == {130: CEILING | {"power": 400}, 131: CEILING}
    told = node.task_prolog(7, "2,3")
    assert "gpu-power=400 is 400 W for the 2 dies of each AMD Instinct MI250X together" in told
    assert "gpu-clock=1200 becomes a ceiling of 1200 MHz" in told
    node.wait_for_rows(7, 4)
    node.epilog(7, "2,3")
    node.assert_at_rest()
    assert [what for _, what in node.sim().writes() if "cap" in what] == [
        "power1_cap=400000000", "power1_cap=560000000",
    ]  # fmt: skip
    report = node.report(7)
    assert not kinds(report) & {"drift", "fault", "gap"}
    assert timeline(node, 7) == [[("job", 400)]] * 2
    for gpu in report["gpus"]:
        assert gpu["settings"]["power"]["applied"]["watts"] == 400
        assert {setting["restore"] for setting in gpu["settings"].values()} == {"done"}


def test_after_a_reload_both_dies_are_set_again_and_nothing_is_left_behind(node):
    with node.sim().changing(node.index(130)) as state:
        state.energy_mj = 10**9
    node.prolog(7, "2,3", "gpu-clock=1200 gpu-power=400")
    asked = node.changed()
    node.wait_for_rows(7, 3)
    node.sim().reload_driver()
    until(lambda: node.changed() == asked, "the settings to be applied again")
    node.wait_for_rows(7, 3)
    node.epilog(7, "2,3")
    node.assert_at_rest()


@pytest.mark.parametrize("gpus", ["0", "1,2"])
def test_a_cap_is_refused_to_a_job_that_lacks_the_other_die_though_it_is_idle(node, gpus):
    node.prolog(7, gpus, "gpu-power=400")
    assert "could slow another job" in node.task_prolog(7, gpus, status=1)
    assert node.written() == set()


def test_jobs_on_the_two_dies_have_their_own_clocks_under_one_baseline_and_ceiling(node):
    node.configure(rules=RULES, baseline=[{"power": 500}])
    node.prolog(7, "1", "gpu-clock=1200")
    assert node.changed() == {128: {"power": 500}, 129: CEILING}
    node.prolog(8, "0", "gpu-clock=900")
    shown = node.cli("cap", "50%", "--gpus", "1").stdout
    assert "on GPU 0,1" in shown and "together" in shown
    assert node.changed() == {128: {"clock": [500, 900], "power": 280}, 129: CEILING}
    node.epilog(8, "0")
    assert node.changed() == {128: {"power": 280}, 129: CEILING}
    node.cli("cap", "--lift", "--gpus", "0")
    node.epilog(7, "1")
    assert node.changed() == {128: {"power": 500}}
    assert timeline(node, 7) == [[("job", 500), ("ceiling", 280), ("job", 500)]]
    node.configure(rules=RULES)
    node.cli("recover")
    node.assert_at_rest()


@pytest.mark.long
def test_the_configs_ceiling_for_one_die_holds_its_card(node):
    ceiling = [{"devices": "second", "power": "300W"}]
    node.configure(rules=RULES, filters={"second": {"devices": [1]}}, ceiling=ceiling)
    node.prolog(7, "0,1", "gpu-power=400")
    assert node.changed() == {128: {"power": 300}}
    assert "ceiling holds the GPU to 300 W" in node.task_prolog(7, "0,1")
    node.epilog(7, "0,1")
    assert node.changed() == {128: {"power": 300}}
    node.configure(rules=RULES)
    node.cli("recover")
    node.assert_at_rest()


@pytest.mark.long
def test_a_cap_lapses_while_another_job_has_a_shard_of_the_other_die(node):
    files = "Name=gpu File=@[128-131]\nName=shard Count=16"
    node.use_amd("4xmi250x", gres_conf=files, extra_gres=",shard:16")
    node.prolog(7, "0,1", "gpu-power=400")
    node.prolog(8, "1")
    assert node.changed() == {}
    node.epilog(8, "1")
    assert node.changed() == {128: {"power": 400}}


@pytest.mark.long
def test_a_torn_journal_of_the_second_die_leaves_the_cap_alone(node):
    node.prolog(7, "0,1", "gpu-power=400 gpu-clock=1200")
    with open(Journals(node.layout()).lock(node.uuid(129)).replace(".lock", ".json"), "w") as file:
        file.write("{")
    (claim,) = (node.folder / "run/gpuhooks/n1/private/claims").glob("*/claim.json")
    saved = json.loads(claim.read_text())
    saved["gpus"][1]["journal"] = None
    claim.write_text(json.dumps(saved))
    node.cli("recover")
    assert node.changed() == {128: CEILING | {"power": 400}, 129: CEILING}


@pytest.mark.long
def test_a_cap_that_the_driver_refuses_stops_the_job_and_undoes_its_clocks(node):
    node.sim().set_faults(Fault("Set:power1_cap", "error", code=22))
    node.prolog(7, "0,1", "gpu-power=400 gpu-clock=1200")
    told = node.task_prolog(7, "0,1", status=1)
    assert told.count("gpu-power=400 is refused") == 1 and "power1_cap" in told
    assert node.changed() == {}


@pytest.mark.long
def test_a_sockets_partitions_get_a_clock_only_together(node):
    node.use_amd("2xmi300x:dpx")
    node.prolog(7, "1", "gpu-clock=1200")
    assert "the 2 partitions of each AMD Instinct MI300X" in node.task_prolog(7, "1", status=1)
    node.prolog(8, "2,3", "gpu-clock=1200")
    assert {minor: now["clock"][1] for minor, now in node.changed().items()} == {
        136: 1200, 137: 1200,
    }  # fmt: skip
    assert sum("s_1_1200" in what for _, what in node.sim().writes()) == 1
    node.epilog(8, "2,3")
    node.epilog(7, "1")
    node.assert_at_rest()
    clocks = [gpu["timeline"][0]["clock_mhz"] for gpu in node.report(8)["gpus"]]
    assert clocks == [1200, 1200]


@pytest.mark.long
def test_a_ceiling_that_slurms_gpu_freq_has_undone_is_drift(node):
    node.prolog(7, "0", "gpu-clock=1200")
    assert "--gpu-freq conflicts" in node.task_prolog(7, SLURM_GPU_FREQ="low")
    env = node.env | {"GPUHOOKS_SIMULATOR": node.sim().folder, "GPUHOOKS_GPUS": node.uuid(128)}
    with node.sim().changing(0) as state:
        state.gpu_lock = None
    node.cli("simulate", "load", "--seconds", "0.8", env=env)
    node.epilog(7)
    assert "clock" in said(node.report(7), "drift")
    node.assert_at_rest()


def test_new_errors_in_ras_make_a_gpu_sick_until_it_is_reset(node):
    def states():
        found = json.loads(node.cli("health", "--json", check=False).stdout)
        assert found["problems"] == []
        return [gpu["state"] for gpu in found["gpus"]]

    assert states() == ["healthy"] * 4
    node.sim().sicken(1, "ecc")
    node.sim().sicken(2, "ecc_corrected")
    assert states() == ["healthy", "sick", "degraded", "healthy"]
    assert "amd-smi" in node.cli("health", check=False).stdout
    node.sim().cure(1, "reset")
    node.sim().sicken(3, "missing")
    assert states() == ["healthy", "healthy", "degraded", "sick"]


@pytest.mark.parametrize("effect", ["wild", "garbled"])
def test_a_garbled_id_makes_no_gpu_that_can_never_be_put_back(node, effect):
    node.sim().set_faults(Fault("Get:unique_id", effect))
    node.prolog(7, "0", "gpu-clock=1320 gpu-optional")
    node.sim().set_faults()
    node.epilog(7, "0")
    node.cli("recover")
    node.assert_at_rest()
