"""What the hooks make of a controller that says little. Stand-ins take its commands' place."""

import os

import pytest

from support.site import ALLOW


@pytest.fixture
def squeue(node):
    """Give squeue a script, and return the file in which its calls are counted."""
    (folder := node.folder / "stand-ins").mkdir()
    for launcher in node.hooks.iterdir():
        launcher.write_text(launcher.read_text().replace(" PATH=", f" PATH={folder}:"))
    node.env["PATH"] = f"{folder}:{os.environ['PATH']}"

    def squeue(script):
        (folder / "squeue").write_text(f"#!/bin/sh\necho >>{folder}/calls\n{script}\n")
        (folder / "squeue").chmod(0o755)
        return folder / "calls"

    return squeue


@pytest.mark.parametrize("rules", [
    [{"match": {"qos": "high"}, "allow": ALLOW}],
    [{"match": {"qos": "low"}}, {"match": {}, "allow": ALLOW}],
])  # fmt: skip
def test_with_no_word_on_the_qos_nothing_is_granted(node, squeue, rules):
    squeue("echo 'Unable to contact slurm controller' >&2; exit 1")
    node.configure(rules=rules)
    node.prolog(7, "0", "gpu-power=300")
    node.prolog(8, "1")
    assert node.written() == set()
    assert "without the job's QOS" in node.task_prolog(7, status=1)
    node.task_prolog(8, "1")


def test_the_qos_is_asked_for_only_where_it_decides_and_slurm_has_not_passed_it(node, squeue):
    calls = squeue("echo '9|9|RUNNING|None|n1|0:01|High'")
    high = {"match": {"qos": "high", "partition": "p"}, "allow": ALLOW}
    node.configure(rules=[high, {"match": {}}])
    node.prolog(7, "0", SLURM_JOB_PARTITION="other")
    node.prolog(8, "1", "gpu-power=300", SLURM_JOB_QOS="high")
    assert not calls.exists()
    node.prolog(9, "2", "gpu-power=400")
    assert (node.changed(), calls.read_text()) == ({1: {"power": 300}, 2: {"power": 400}}, "\n")


@pytest.mark.parametrize(
    ("state", "stays"), [("EXPEDITING", False), ("REQUEUE_FED", False), ("SUSPENDED", True)]
)
def test_recover_drops_the_claim_of_a_job_that_waits_to_run_again(node, squeue, state, stays):
    squeue(f"echo '7|7|{state}|None||0:00|'")
    node.prolog(7, "0", "gpu-power=300")
    node.cli("recover")
    assert bool(node.changed()) == stays
