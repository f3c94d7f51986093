"""`gpuhooks cap` and the config's `ceiling`, through the command and the launchers."""

import html
import json
import shutil
import subprocess
import time

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.node.control.journal import Journals
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline
from support.site import kinds, until
from support.workers import wait_for_workers

ANY_POWER = [{"match": {}, "allow": {"power": True, "clock": True}}]


@pytest.fixture(autouse=True)
def any_power(node):
    node.configure(rules=ANY_POWER)


def limits(node):
    """By minor."""
    return [node.changed().get(minor, {}).get("power", 700) for minor in range(4)]


def by_hand(node, minor, watts):
    with node.sim().changing(node.index(minor)) as state:
        state.power_limit_mw = watts * 1000


def timeline(node, job):
    return [(at["source"], at["power_w"]) for at in node.report(job)["gpus"][0]["timeline"]]


def start_cap(node):
    return subprocess.Popen(
        [node.installation.gpuhooks, "cap", "80%", "--node", "n1"], env=node.env
    )


def reboot(node):
    """The simulated GPUs are in /run too, and start afresh."""
    node.end_processes()
    shutil.rmtree(node.folder / "run")


def test_a_cap_lowers_every_gpu_and_lifting_gives_each_its_own_limit_back(node, cli):
    node.configure(rules=ANY_POWER, baseline=[{"power": 600}])
    node.prolog(7, "0", "gpu-power=650")
    node.prolog(8, "1", "gpu-power=300")
    node.prolog(9, "2")
    by_hand(node, 3, 500)
    assert "Ceiling: 80%" in node.cli("cap", "80%").stdout
    assert limits(node) == [560, 300, 560, 500]
    assert "but its power is held by the ceiling" in node.cli("status").stdout
    node.cli("recover")
    assert limits(node) == [560, 300, 560, 500]
    node.wait_for_rows(7, 7)  # by then the sampler has read the limit
    assert node.cli("cap", "--lift").stdout == "No ceiling\n"
    assert limits(node) == [650, 300, 600, 500]

    node.epilog(7)
    report = node.report(7)
    assert timeline(node, 7) == [("job", 650), ("ceiling", 560), ("job", 650)]
    assert (report["gpus"][0]["ceiling_w"], report["gpus"][0]["power_held_w"]) == (560, None)
    assert "drift" not in kinds(report)
    times = (report["started_at"] + at["at_s"] for at in report["gpus"][0]["timeline"][1:])
    since, to = (time.strftime("%Y-%m-%d %H:%M", time.localtime(at)) for at in times)
    line = next(x for x in node.cli("report", 7).stdout.splitlines() if "ceiling held" in x)
    assert f"n1:1 to 560 W from {since}" in line
    assert f"until {to}" in line
    assert "ceiling 560 W for a time" in node.cli("report", 7).stdout
    assert line in html.unescape(cli("report", 7, "--root", node.folder, "--html", "-").out)
    assert timeline(node, 8) == [("job", 300)] * 3
    assert node.report(8)["gpus"][0]["ceiling_w"] is None


@pytest.mark.parametrize("mode", ["enforce", "observe", "off"])
def test_a_job_that_asks_for_more_runs_under_it_in_any_mode(node, mode):
    node.configure(rules=ANY_POWER, mode=mode)
    node.cli("cap", "560W")
    node.prolog(7, "0", "gpu-power=650")
    said = node.task_prolog(7)
    assert ("ceiling holds the GPU to 560 W" in said) == (mode == "enforce")
    node.epilog(7)
    node.cli("recover")
    assert limits(node) == [560] * 4
    if mode != "off":
        assert timeline(node, 7) == [("ceiling", 560)]
    node.cli("cap", "--lift")
    node.assert_at_rest()
    assert not (node.folder / "var/lib/gpuhooks/n1/caps.json").exists()


def test_a_later_cap_replaces_an_earlier_one_on_the_gpus_that_it_names(node):
    node.cli("cap", "60%", "--for", "1h")
    node.cli("cap", "80%")
    node.cli("cap", "400", "--gpus", f"{node.index(0)}, {node.uuid(1).lower()}")
    node.cli("cap", "--lift", "--gpus", node.index(2))
    assert limits(node) == [400, 400, 700, 560]
    shown = json.loads(node.cli("cap", "--json").stdout)
    assert [(c["limit"], c["until"], len(c["gpus"])) for c in shown["ceilings"]] == [
        ("80%", None, 1),
        ("400 W", None, 2),
    ]
    assert {gpu["uuid"]: gpu["power_w"] for gpu in shown["gpus"]} == {
        node.uuid(0): 400, node.uuid(1): 400, node.uuid(3): 560,
    }  # fmt: skip
    assert json.loads(node.cli("status", "--json").stdout)["ceiling"]["gpus"] == shown["gpus"]
    node.cli("cap", "90%")
    assert limits(node) == [630] * 4


def test_a_cap_expires_by_itself_with_and_without_a_job(node):
    node.prolog(7, "0", "gpu-power=650")
    node.cli("cap", "80%", "--for", "1h")
    assert "left)" in node.cli("status").stdout
    node.cli("cap", "70%", "--for", "2s")
    until(lambda: limits(node) == [650, 700, 700, 700], "the cap to expire")
    node.epilog(7)
    node.assert_at_rest()
    assert timeline(node, 7)[:2] == [("job", 650), ("ceiling", 560)]
    assert "cap_expired" in node.logged()


@pytest.mark.parametrize("first", ["recover", "prolog"])
def test_a_cap_survives_a_reboot_and_so_does_its_expiry(node, first):
    node.cli("cap", "80%", "--for", "1h")
    reboot(node)
    assert "NOT IN FORCE" in node.cli("cap", check=False).stdout
    node.cli("recover") if first == "recover" else node.prolog(7, "0")
    assert limits(node) == [560] * 4
    until(lambda: node.processes("expiry"), "the process that waits for the expiry")

    reboot(node)
    kept = node.folder / "var/lib/gpuhooks/n1/caps.json"
    caps = json.loads(kept.read_text())
    caps["node"]["until"] -= 3600  # the node was down for that long
    kept.write_text(json.dumps(caps))
    node.cli("recover") if first == "recover" else node.prolog(8, "0")
    assert (node.written(), kept.exists()) == (set(), False)


def test_a_cap_holds_without_persistence_mode_and_on_a_shared_gpu(node):
    node.configure(simulate={"gpus": "4xh100", "persistence": False})
    node.share_gpus()
    node.cli("cap", "80%")
    node.cli("simulate", "show")  # a new client, after a moment with none
    node.prolog(7, "0")
    node.prolog(8, "0")
    node.epilog(7)
    assert limits(node) == [560] * 4
    node.cli("cap", "--lift")
    node.epilog(8)
    assert timeline(node, 8) == [("ceiling", 560), ("default", None)]
    assert [node.sim().state(index).persistence for index in range(4)] == [0] * 4
    node.assert_at_rest()


def test_a_prolog_that_is_raising_the_limit_does_not_outlast_the_cap(node):
    node.configure(rules=ANY_POWER, baseline=[{"power": 300}])
    node.cli("recover")
    node.sim().set_faults(Fault("*SetPower*", "delay", node.index(0), seconds=1))
    with node.start("prolog", node.variables(7, "0", "gpu-power=650")):
        until(lambda: list(node.folder.glob("run/*/n1/private/gpus/*.dirty")), "the Prolog")
        node.cli("cap", "80%")
        assert limits(node) == [560, 300, 300, 300]
    wait_for_workers(node.layout().events)
    assert timeline(node, 7)[-1] == ("ceiling", 560)


def test_a_ceiling_that_the_sampler_sees_before_the_timeline_has_it_is_no_drift(node):
    node.prolog(7, "0", "gpu-power=650 gpu-sample=0.1")
    # The lock holds the command at the moment between its change and its entry in the timeline.
    with files.locked(Journals(node.layout()).lock(node.uuid(0)), Deadline(30)):
        capping = start_cap(node)
        until(lambda: limits(node)[1] == 560, "the cap")
        by_hand(node, 0, 560)
        node.wait_for_rows(7, 7)
        by_hand(node, 0, 650)
    assert capping.wait() == 0
    node.epilog(7)
    assert "drift" not in kinds(node.report(7))


def test_a_silent_gpu_does_not_delay_the_others(node):
    node.sim().set_faults(Fault("*", "hang", 0))
    with start_cap(node) as capping:
        until(lambda: limits(node).count(560) == 3, "the other GPUs")
        assert capping.poll() is None
        capping.kill()


def test_a_gpu_that_cannot_be_capped_fails_the_command_and_is_tried_again(node):
    node.sim().set_faults(Fault("*SetPower*", "error", 2))
    done = node.cli("cap", "80%", check=False)
    assert (done.returncode, limits(node).count(560)) == (1, 3)
    assert "GPU 2 may not have the limit" in done.stderr
    status = node.cli("status", check=False)
    assert status.returncode == 1
    assert "GPU 2 MAY NOT HAVE ITS LIMIT" in status.stdout
    assert "DIRTY" not in status.stdout  # which would drain the node
    node.sim().set_faults()
    node.cli("recover")
    assert limits(node) == [560] * 4
    node.cli("status")


def test_a_gpu_that_is_lost_is_named_until_it_has_been_capped(node):
    node.sim().set_faults(Fault("*", "error", 2, code=15))
    node.cli("cap", "80%", "--gpus", 0)
    assert node.cli("cap", "80%", check=False).returncode == 1
    shown = node.cli("cap", check=False)
    assert (shown.returncode, "GPU 2 was not reached" in shown.stdout) == (1, True)
    node.sim().set_faults()
    node.prolog(7, node.sim().minors[2])
    assert limits(node) == [560] * 4
    node.cli("cap")


def test_a_node_with_no_gpu_is_not_troubled_by_the_configs_ceiling(node):
    node.configure(ceiling="80%")
    assert "not yet followed" in node.cli("status", check=False).stdout
    node.sim().set_faults(Fault("nvmlInit*", "error", code=12))  # the library is not found
    node.cli("recover")
    node.cli("status")


def test_a_gpu_whose_lowest_limit_is_higher_goes_to_that(node):
    node.configure(simulate="h100,a100")
    done = node.cli("cap", "150W", check=False)
    assert (done.returncode, node.changed()) == (1, {0: {"power": 200}, 1: {"power": 150}})
    assert "can go no lower than 200 W" in done.stderr


def test_a_cap_under_another_name_than_the_hooks_is_warned_of(node):
    node.cli("recover")
    assert "the hooks have run here as n1" in node.cli("cap", "80%", node="host").stderr


def test_a_bad_order_changes_nothing(node):
    node.cli("cap", "90%")
    for arguments, why in {
        "80": "write 80% or 80W",
        "80W": "below the lowest limit of NVIDIA H100 80GB HBM3, which is 200 W, or 29%",
        "80% --gpus 0,4": "there is no GPU '4'; the indices are 0, 1, 2, 3",
    }.items():
        done = node.cli("cap", *arguments.split(), check=False)
        assert (done.returncode, why in done.stderr) == (2, True), done.stderr
    assert limits(node) == [630] * 4


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("0%", "above 0"),
        ("800%", "at most 100%"),
        ("nan", "not a power limit"),
        ("80% --for 2", "needs a unit"),
        ("80% --for 0h", "from 1s to 366d"),
        ("80% --for soon", "not a duration"),
        ("80% --lift", "not both"),
        ("--for 2h", "needs a limit"),
        ("--gpus 0", "needs a limit or --lift"),
        ("80% --gpus 0,", "between commas"),
    ],
)
def test_bad_arguments_are_named(cli, arguments, why):
    assert why in cli("cap", *arguments.split(), status=2).err


def test_the_configs_ceiling_reaches_running_jobs_and_the_lower_of_the_two_holds(node):
    node.configure(mode="observe")
    node.prolog(7, "0")
    node.configure(mode="observe", ceiling="80%")
    until(lambda: limits(node) == [560] * 4, "the sampler to notice the edit")
    node.cli("cap", "90%")
    assert limits(node) == [560] * 4
    node.cli("cap", "70%")
    assert "80%, from the config" in node.cli("cap", "--lift").stdout
    assert limits(node) == [560] * 4

    node.config_path.unlink()  # as if for a moment, or with its mount gone
    node.cli("recover")
    assert limits(node) == [560] * 4
    node.configure(mode="observe")
    until(lambda: limits(node) == [700] * 4, "the ceiling to go with its key")
    node.epilog(7)
    node.assert_at_rest()


def test_a_ceiling_for_some_gpus_is_applied_by_the_next_prolog(node):
    node.configure(
        filters={"first": [{"devices": [node.index(0)]}]},
        ceiling=[{"node": "n2", "power": 300}, {"devices": "first", "power": "10%"}, "600W"],
    )
    assert "ceiling   600 W" in node.cli("explain").stdout
    node.prolog(7, "1")
    assert limits(node) == [200, 600, 600, 600]
    assert timeline(node, 7) == [("ceiling", 600)]
    node.cli("cap", "500W")
    assert [at["ceiling_by"] for at in node.report(7)["gpus"][0]["timeline"]] == ["config", "cap"]


def test_a_limit_raised_by_hand_is_held_to_the_ceiling_until_that_ends(node):
    node.configure(rules=ANY_POWER)
    node.prolog(7, "0", "gpu-power=650")
    node.cli("cap", "80%")
    by_hand(node, 0, 600)
    by_hand(node, 1, 500)
    until(lambda: limits(node)[0] == 560, "the sampler to notice")
    node.cli("cap", "--lift")
    assert limits(node) == [600, 500, 700, 700]


@pytest.mark.root
def test_gpuhooks_run_as_root_is_under_the_ceiling_and_a_draft_config_does_not_lift_it(node):
    node.configure(rules=ANY_POWER, ceiling="80%")
    (draft := node.folder / "draft.yaml").write_text(
        json.dumps({key: value for key, value in node.config.items() if key != "ceiling"})
    )
    for options in ([], ["--config", draft]):
        done = node.cli("run", *options, "--gpus", 0, "--gpu-power", 650, "--json", "--", "true")
        assert "ceiling holds the GPU to 560 W" in done.stderr
        assert json.loads(done.stdout)["gpus"][0]["ceiling_w"] == 560
        assert limits(node) == [560] * 4
