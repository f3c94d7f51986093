"""gpuhooks status"""

import json

import pytest

from gpuhooks.hardware.simulator.faults import Fault
from gpuhooks.node.control import governed
from gpuhooks.node.control.claims import Claims
from support.forkserver import ForkServer
from support.site import until


def status(node, code=0):
    done = node.cli("status", "--json", check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_an_idle_node(node):
    assert node.cli("status").stdout.splitlines() == [
        "Node n1, mode enforce",
        "Sampler: not needed",
        "No claims",
        "No settings in force",
    ]
    assert not (node.folder / "run").exists()


def test_claims_settings_and_the_sampler_are_shown_without_the_driver(node):
    node.configure(baseline=[{"power": 500}])
    node.prolog(7, "0", "gpu-clock=1320")
    node.prolog(8, "1")
    node.sim().set_faults(Fault("*", "hang"))
    found, text = status(node), node.cli("status").stdout
    assert [(c["job_id"], c["state"], c["gpus"]) for c in found["claims"]] == [
        ("7", "running", [node.uuid(0)]),
        ("8", "running", [node.uuid(1)]),
    ]
    assert found["sampler"]["pid"] in [process.pid for process in node.processes("sampler")]
    lines = {line.split()[0]: line for line in text.splitlines()}
    assert "1320" in lines[node.uuid(0)]
    assert lines[node.uuid(0)].endswith("for job 7")
    assert lines[node.uuid(1)].endswith("500 W as the baseline")
    assert "have run here as n1, not host" in node.cli("status", node="host").stderr


def test_a_dead_sampler_and_a_dirty_gpu_are_trouble_until_repaired(node):
    node.prolog(7, "0", "gpu-power=300")
    node.end_processes()
    assert status(node, 1)["sampler"] == {"running": False, "needed": True, "pid": None}
    assert "Sampler: NOT RUNNING" in node.cli("status", check=False).stdout

    node.sim().set_faults(Fault("*SetPower*", "error"))
    node.epilog(7)
    until(lambda: not node.processes(), "the Epilog's worker to end")
    found, text = status(node, 1), node.cli("status", check=False).stdout
    assert [(g["uuid"], g["dirty"], list(g["stuck"])) for g in found["gpus"]] == [
        (node.uuid(0), True, ["power"])
    ]
    assert found["unclosed_jobs"] == ["7"]
    assert "DIRTY (power:" in text
    assert "gpuhooks recover" in text

    node.sim().set_faults()
    node.cli("recover")
    assert (status(node)["gpus"], node.changed()) == ([], {})


def test_the_mode_is_the_one_that_the_hooks_go_by(node):
    node.cli("recover")
    node.configure(mode="off")
    assert status(node)["mode"] == "off"
    node.config_path.chmod(0o666)
    done = node.cli("status")
    assert "mode enforce" in done.stdout
    assert "not trusted" in done.stderr


@pytest.mark.root
def test_a_user_is_not_told_that_a_node_they_cannot_see_is_idle(node):
    node.cli("recover")
    done = node.cli("status", user="nobody", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "only root" in done.stderr


def test_a_governed_job_is_shown_with_its_bound_and_its_clock(node):
    node.prolog(7, "0", "gpu-clock=auto gpu-slowdown=7%")
    assert status(node)["claims"][0]["auto_slowdown_pct"] == 7
    node.end_processes()  # This process chooses in the sampler's place.
    (claim,) = Claims(node.layout()).live_ids()
    governed.choose(node.layout(), claim, 1200, until_boot_s=10**9)
    with ForkServer(node) as hooks:
        hooks.run("govern", {}, arguments=[claim])
    text = node.cli("status", check=False).stdout
    assert "Job 7 has gpu-clock=auto, for a slowdown of up to 7 %" in text
    assert "clock 1200 MHz for job 7, whose governor chose the clock" in text
