"""State that a later release wrote is refused by name, and its GPUs are still put back."""

import json

import pytest

REFUSAL = "has format 99, which needs a newer gpuhooks"
SET = {"clock": [1320, 1320], "power": 300}


@pytest.fixture
def running(node):
    with node.sim().changing(node.index(0)) as state:
        state.power_limit_mw = 555_000
    node.prolog(7, "0", "gpu-clock=1320 gpu-power=300")
    node.wait_for_rows(7)
    return node


def make_newer(node, pattern, **changes):
    (path,) = node.folder.glob(pattern)
    data = json.loads(path.read_text()) | {"format": 99, **changes}
    path.write_text(json.dumps(data, separators=(",", ":")) + "\n")
    return f"{path} {REFUSAL}"


@pytest.mark.parametrize("pattern", ["**/claim.json", "**/gpus/*.json"])
def test_a_claim_or_a_journal(running, pattern):
    # Were these believed, the GPU would be left at 200 W.
    refusal = make_newer(running, pattern, gpus=[], before={"power_limit": [200]})
    done = running.cli("status", check=False)
    assert (done.returncode, refusal in done.stdout) == (1, True)
    assert f"state: {refusal}" in running.cli("doctor", check=False).stdout
    assert running.changed() == {0: SET}
    running.epilog(7)
    assert running.changed() == {0: {"power": 555}}
    assert running.report(7)["complete"]
    assert any(refusal.rpartition("/")[2] in str(e.get("error")) for e in running.events())
    running.cli("status")


def test_both_at_once_leave_the_drivers_defaults(running):
    make_newer(running, "**/claim.json")
    make_newer(running, "**/gpus/*.json")
    assert REFUSAL in running.epilog(7)
    running.assert_at_rest()


def test_a_verdict(running):
    running.task_prolog(7)
    refusal = make_newer(running, "**/verdicts/7.*", quiet=True, exports={"PLANTED": "1"})
    told = running.task_prolog(7)
    assert (refusal in told, "PLANTED" in told) == (True, False)
    running.task_epilog(7)
    running.epilog(7)
    assert running.changed() == {0: {"power": 555}}
