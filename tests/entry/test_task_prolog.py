"""The launchers and the task hooks, in Slurm releases and set-ups that no test can start."""

import subprocess

import pytest

from support.site import ALLOW, MINORS

SLUID = "s5K1KKYAYG5D00"


@pytest.fixture
def hiding(node):
    """A job with minors 1, 2 and 3, of which 2 is hidden."""
    rules = [{"match": {"devices": "two"}, "hide": True}, {"match": {}, "allow": ALLOW}]
    node.configure(filters={"two": [{"devices": [MINORS.index(2)]}]}, rules=rules)
    node.prolog(7, "1,2,3")
    return node


def exports(output):
    lines = [line.split(" ", 1) for line in output.splitlines()]
    return dict(text.split("=", 1) for verb, text in lines if verb == "export")


def shown(node, **variables):
    return exports(node.task_prolog(7, "1,2,3", **variables)).get("CUDA_VISIBLE_DEVICES")


def test_uuids_in_every_hooks_variables_as_from_25_11(node):
    uuids = f"{node.uuid(1)},{node.uuid(3)}"
    newer = {"CUDA_VISIBLE_DEVICES": uuids, "SLURM_JOB_SLUID": SLUID}
    node.prolog(7, "1,3", "gpu-power=300", **newer)
    assert node.changed() == {minor: {"power": 300} for minor in (1, 3)}
    assert exports(node.task_prolog(7, "1,3", **newer))["GPUHOOKS_GPUS"] == uuids
    node.epilog(7, "1,3", **newer)
    node.assert_at_rest()
    assert [gpu["minor"] for gpu in node.report(7)["gpus"]] == [1, 3]


def test_a_task_that_is_given_uuids_is_shown_only_those_of_them(hiding):
    given = f"{hiding.uuid(2)},{hiding.uuid(3)}"
    assert shown(hiding, SLURM_STEP_ID=0, CUDA_VISIBLE_DEVICES=given) == hiding.uuid(3)


def test_a_gpu_of_another_job_is_never_shown(hiding):
    given = f"0,{hiding.uuid(0)},1,9,x"
    assert shown(hiding, SLURM_STEP_ID=0, CUDA_VISIBLE_DEVICES=given) == hiding.uuid(1)


def test_under_no_gpu_env_slurms_own_variables_say_what_the_task_has(hiding):
    bare = {"CUDA_VISIBLE_DEVICES": None}
    assert shown(hiding, **bare) == f"{hiding.uuid(1)},{hiding.uuid(3)}"
    assert shown(hiding, SLURM_STEP_ID=0, SLURM_STEP_GPUS="2,3", **bare) == hiding.uuid(3)
    assert shown(hiding, SLURM_STEP_ID=0, **bare) is None


def test_with_nothing_hidden_the_variable_is_left_as_slurm_set_it(node):
    node.prolog(7, "1,2,3")
    assert shown(node) is None


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_each_step_is_told_of_a_refusal_once_whichever_task_comes_first(node, order):
    node.prolog(7, "0", "gpu-power=900")
    for step in (0, 1):
        outputs = [
            node.task_prolog(7, status=1, SLURM_STEP_ID=step, SLURM_LOCALID=n) for n in order
        ]
        assert ["is refused" in output for output in outputs] == [True, False, False]


def test_a_prolog_that_is_killed_as_it_starts_still_serves_the_job(node):
    python = node.folder / "python"
    once = f"[ -e {python}.died ] || {{ : >{python}.died; kill -9 $$; }}"
    python.write_text(f'#!/bin/sh\n{once}\nexec {node.installation.python} "$@"\n')
    python.chmod(0o755)
    node.cli("setup", node.hooks, "--python", python)

    node.prolog(7, "0", "gpu-power=300")
    assert python.with_suffix(".died").exists()
    assert node.changed() == {0: {"power": 300}}


def test_a_jobs_shell_options_do_not_reach_the_task_prolog(node):
    (sh := node.folder / "sh").symlink_to("/bin/bash")  # as on EL
    node.prolog(7, "0")
    node.prolog(8, "1", "gpu-clock=nonsense")
    for job, status in ((7, 0), (8, 1)):
        env = node.variables(job, SHELLOPTS="errexit:noglob:nounset")
        assert subprocess.run([sh, node.hooks / "task-prolog"], env=env).returncode == status
