"""What the Prolog sets and the Epilog puts back, through the launchers."""

import pytest

from support.site import kinds, said, until

REQUEST = "gpu-clock=1320 gpu-power=300"
SET = {"clock": [1320, 1320], "power": 300}


def test_a_request_reaches_only_the_jobs_gpus_and_is_undone(node):
    node.prolog(7, "0,3", REQUEST)
    assert node.changed() == {0: SET, 3: SET}
    node.wait_for_rows(7, 4)
    node.epilog(7, "0,3", SLURM_JOB_EXIT_CODE=3 << 8)

    node.assert_at_rest()
    assert node.written() == {0, 3}
    report = node.report(7)
    assert (report["exit_code"], report["complete"], report["simulated"]) == (3, True, True)
    assert [gpu["uuid"] for gpu in report["gpus"]] == [node.uuid(0), node.uuid(3)]
    for gpu in report["gpus"]:
        clock = gpu["settings"]["clock"]
        assert (clock["requested"], clock["restore"]) == ("1320", "done")
        assert clock["applied"] == {"min_mhz": 1320, "max_mhz": 1320}
        assert gpu["sm_clock_mean_mhz"] == 1320


def test_every_change_is_one_line_of_the_nodes_log(node):
    node.prolog(7, "0,3", REQUEST)
    node.epilog(7, "0,3")
    changes = [event for event in node.events() if event["event"] == "gpu_changed"]
    uuids = node.sim().uuids
    assert sorted(e["gpu"] for e in changes) == sorted(uuids[i] for i, _ in node.sim().writes())
    assert len(changes) == 8
    assert {(event["job"], event["node"]) for event in changes} == {("7", "n1")}
    assert (node.records(7)[0] / "events.jsonl").read_text().count("gpu_changed") == 8


def test_uuids_in_the_variable_are_taken(node):
    node.prolog(7, "1", "gpu-power=300", CUDA_VISIBLE_DEVICES=node.uuid(1))
    assert node.changed() == {1: {"power": 300}}


def test_a_job_with_no_gpu_touches_nothing(node):
    assert node.prolog(7, None, REQUEST) == node.task_prolog(7, None) == node.epilog(7, None) == ""
    assert not (node.folder / "run").exists()
    assert not (node.folder / "var").exists()


def test_what_was_there_is_put_back_and_not_the_default(node):
    with node.sim().changing(node.index(0)) as state:
        state.power_limit_mw = 555_000
    node.prolog(7, "0", "gpu-power=300")
    node.epilog(7)
    assert node.changed() == {0: {"power": 555}}


def test_the_baseline_follows_a_job_and_goes_with_the_config(node):
    node.configure(baseline=[{"clock": 1005, "power": 500}])
    node.prolog(7, "0", "gpu-clock=900-1320")
    assert node.changed() == {0: {"clock": [900, 1320], "power": 500}}
    node.epilog(7)
    assert node.changed() == {0: {"clock": [1005, 1005], "power": 500}}

    node.configure()
    node.prolog(8)
    assert node.changed() == {}
    node.epilog(8)
    node.assert_at_rest()


def test_a_rules_default_needs_no_request(node):
    node.configure(rules=[{"match": {}, "defaults": {"power": "50%"}}])
    node.prolog(7)
    assert node.changed() == {0: {"power": 350}}


@pytest.mark.parametrize(
    ("model", "comment", "expected", "method"),
    [
        ("a100", "gpu-mem-clock=405", {"mem_clock": [405, 405]}, "memory_locked_clocks"),
        ("display", "gpu-clock=600-900", {"application": [5001, 900]}, "application_clocks"),
        (
            "display",
            "gpu-clock=900 gpu-mem-clock=810",
            {"application": [810, 900]},
            "application_clocks",
        ),
        ("v100", "gpu-compute-mode=exclusive", {"compute_mode": 3}, "compute_mode"),
    ],
)
def test_the_method_is_chosen_for_each_gpu_and_undone_by_itself(
    node, model, comment, expected, method
):
    node.configure(simulate=f"4x{model}")
    node.prolog(7, "0", comment)
    assert node.changed() == {0: expected}
    node.epilog(7)
    node.assert_at_rest()
    settings = node.report(7)["gpus"][0]["settings"].values()
    assert {(setting["method"], setting["restore"]) for setting in settings} == {(method, "done")}


def test_persistence_is_turned_on_for_the_job_and_off_again(node):
    node.configure(filters={"none": [{"name": "nothing"}]}, capture={"devices": "none"})
    sim, index = node.sim(), node.index(0)
    with sim.changing(index) as state:
        state.persistence = 0
    node.prolog(7, "0", REQUEST)
    node.end_processes()
    node.cli("simulate", "show")  # a new client, after a moment with none
    assert node.changed() == {0: SET}
    node.epilog(7)
    assert sim.state(index).persistence == 0
    node.assert_at_rest()


def test_a_refusal_gives_the_reason_and_the_allowed_values(node):
    node.prolog(7, "0", "gpu-clock=1320 gpu-power=650")
    output = node.task_prolog(7, status=1)
    assert output.startswith("print gpuhooks: stopping the job on n1: gpu-power=650 is refused")
    assert "200-600 W" in output
    node.epilog(7, SLURM_JOB_EXIT_CODE=1 << 8)
    assert node.written() == set()
    assert "Refused: gpu-power=650" in node.cli("report", 7).stdout
    node.assert_at_rest()


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_other_modes_give_a_notice_and_change_nothing(node, mode):
    node.configure(mode=mode, baseline=[{"power": 500}])
    node.prolog(7, "0", REQUEST)
    assert f"in {mode} mode" in node.task_prolog(7)
    node.epilog(7)
    assert node.written() == set()
    assert len(node.records(7)) == (mode == "observe")
    node.assert_at_rest()


def test_mode_off_needs_no_restart_and_still_undoes(node):
    node.configure(baseline=[{"power": 500}])
    node.prolog(7, "0", REQUEST)
    node.configure(mode="off")
    node.prolog(8, "1", REQUEST)
    assert node.changed() == {0: SET}
    node.epilog(8, "1")
    node.epilog(7)
    node.assert_at_rest()


def test_under_run_in_job_the_hooks_only_observe(node):
    node.set_gres(extra_conf="PrologFlags=RunInJob")
    node.prolog(7, "0", REQUEST)
    assert "RunInJob" in node.task_prolog(7)
    assert node.written() == set()
    node.epilog(7)
    assert node.report(7)["exit_code"] is None  # Slurm says 0 there, whatever happened


def test_when_the_mapping_is_in_doubt_nothing_is_changed(node):
    (node.folder / "gres.conf").write_text(f"Name=gpu File={node.folder}/dev/nvidia[0,7-9]\n")
    node.prolog(7, "0,1", REQUEST)
    assert "nvidia7" in node.task_prolog(7, "0,1", status=1)
    assert node.written() == set()


def test_another_vendors_gpu_is_left_alone(node):
    (node.folder / "gres.conf").write_text("Name=gpu File=/dev/dri/renderD[128-131]\n")
    node.prolog(7)
    assert node.task_prolog(7) == ""
    node.epilog(7)
    assert node.records(7) == []
    node.assert_at_rest()


def test_a_request_lapses_while_a_shard_shares_the_gpu(node):
    node.share_gpus()
    node.prolog(7, "0", REQUEST)
    node.prolog(8, "0")
    assert node.changed() == {}
    node.wait_for_rows(7, 3)
    node.epilog(8)
    assert node.changed() == {0: SET}
    node.epilog(7)
    node.assert_at_rest()
    report = node.report(7)
    assert "lapsed" in said(report, "drift")
    assert "did not hold" not in said(report, "drift")
    assert report["gpus"][0]["energy_scope"] == "share"
    short = node.report(8)["gpus"][0]
    assert short["energy_j"] == 0 < short["energy_idle_j"] < short["energy_integrated_j"]


@pytest.mark.root
def test_a_shared_gpus_energy_goes_to_the_job_that_works(node):
    node.share_gpus()
    busy, idle = 987_001, 987_002  # ids that no other test's steps have
    node.prolog(busy, "0", "gpu-sample=0.1")
    load = f"{node.installation.gpuhooks} simulate load --seconds 600 & read end; kill $!"
    env = {"GPUHOOKS_SIMULATOR": node.layout().simulator, "GPUHOOKS_GPUS": node.uuid(0)}
    with node.step(busy, load, **env):
        until(lambda: any(r["gpu_util_pct"] for r in node.rows(busy, "processes.csv")), "the load")
        node.prolog(idle, "0", "gpu-sample=0.73")
        node.wait_for_rows(idle, 3)
        node.epilog(idle)
    node.epilog(busy)
    (working,), (waiting,) = (node.report(job)["gpus"] for job in (busy, idle))
    assert (waiting["energy_j"], waiting["energy_scope"]) == (0, "share")
    assert working["energy_j"] > 3 * (working["energy_idle_j"] + waiting["energy_idle_j"])


def test_a_job_that_finds_its_gpu_shared_is_refused_and_disturbs_nothing(node):
    node.share_gpus()
    node.prolog(7, "0", REQUEST)
    node.prolog(8, "0", "gpu-clock=900")
    assert "shares its GPU" in node.task_prolog(8, status=1)
    assert node.changed() == {0: SET}
    node.epilog(8)
    assert node.changed() == {0: SET}


def test_a_gres_mps_job_may_not_set_its_gpu(node):
    node.prolog(7, "0", REQUEST, CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=10)
    assert "shares its GPU" in node.task_prolog(7, status=1)
    assert node.written() == set()


def test_a_mig_slice_neither_sets_its_card_nor_pays_for_all_of_it(node):
    node.configure(simulate="a100:1g.5gb+3g.20gb")
    small, large = (node.sim().uuid("MIG", 0, number) for number in (1, 2))
    node.prolog(7, "0", "gpu-clock=900 gpu-optional", CUDA_VISIBLE_DEVICES=small)
    node.prolog(8, "1", CUDA_VISIBLE_DEVICES=large)
    node.wait_for_rows(7, 3)
    node.epilog(7)
    node.epilog(8)
    assert node.written() == set()
    report = node.report(7)
    (gpu,) = report["gpus"]
    assert (gpu["util_mean_pct"], gpu["energy_scope"]) == (None, "share")
    assert gpu["power_mean_w"] == pytest.approx(50 / 8, rel=0.1)
    assert (report["complete"], kinds(report) - {"gap"}) == (True, {"idle"})
