"""kill -9 before every step of the Prolog, the Epilog, their workers and the sampler."""

import pytest

from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.run import Run
from gpuhooks.node.control import wake
from gpuhooks.records import store
from support.depth import kill_steps
from support.forkserver import AFTER_RETURN, ForkServer
from support.site import said, until

pytestmark = pytest.mark.slow
REQUEST = "gpu-clock=1320 gpu-power=300"
BYSTANDER = {3: {"power": 400}}
BASELINE = {0: {"power": 500}}


@pytest.fixture
def hooks(node):
    node.configure(baseline=[{"power": 500}], capture={"interval": "1s"})
    with ForkServer(node) as server:
        yield server


def report_of(node, job):
    (folder,) = node.records(job)
    return report_without_marks(Run([store.load(str(folder))])).to_dict()


def next_job_finds_the_baseline(node, hooks, job, others):
    hooks.run("prolog", node.variables(job))
    assert node.changed() == BASELINE | others
    hooks.run("epilog", node.variables(job, SLURM_JOB_EXIT_CODE=0))


def is_past_the_end(killed_at, victim):
    """Once the hook has returned, to kill both is to kill the worker."""
    return not killed_at or (victim == "both" and killed_at.startswith(AFTER_RETURN))


def jobs(victim=None):
    """Yield a step to kill at, with ids for that job and the next."""
    steps = kill_steps(*{"hook": (1, 1), "worker": (1, 4), "both": (3, 6), None: (1, 2)}[victim])
    return ((step, 1000 + step, 2000 + step) for step in steps)


@pytest.mark.parametrize(("victim", "least"), [("hook", 5), ("worker", 30), ("both", 30)])
@pytest.mark.long(but=2)
def test_a_killed_prolog(node, hooks, victim, least):
    hooks.run("prolog", node.variables(1, "3", "gpu-power=400"))
    for step, job, following in jobs(victim):
        killed_at = hooks.run("prolog", node.variables(job, "0", REQUEST), victim=victim, step=step)
        if is_past_the_end(killed_at, victim):
            break
        in_force = node.changed() == {0: {"clock": [1320, 1320], "power": 300}} | BYSTANDER
        assert in_force or victim != "worker", killed_at
        claimed = any(name.name.startswith(f"{job}.") for name in node.leftovers())
        hooks.run("epilog", node.variables(job, SLURM_JOB_EXIT_CODE=3 << 8))
        assert node.changed() in (BASELINE | BYSTANDER, BYSTANDER), killed_at
        if claimed:
            report = report_of(node, job)
            assert report["exit_code"] == 3, killed_at
            repeated = victim == "worker" and not killed_at.startswith(AFTER_RETURN)
            assert ("worker died" in said(report, "fault")) == repeated, killed_at
            (gpu,) = report["gpus"]  # also if the Prolog never came to identify it
            applied = gpu["settings"].get("clock", {}).get("applied")
            assert (in_force and applied) or "Prolog" in said(report, "fault"), killed_at
        next_job_finds_the_baseline(node, hooks, following, BYSTANDER)
    assert step > least
    for last in (job, 1):
        hooks.run("epilog", node.variables(last))
    node.assert_at_rest()
    assert node.written() == {0, 3}
    assert report_of(node, 1)["complete"]
    assert ("worker_restarted" in node.logged()) == (victim == "worker")


@pytest.mark.parametrize(("victim", "least"), [("hook", 1), ("worker", 30), ("both", 30)])
@pytest.mark.long(but=2)
def test_a_killed_epilog(node, hooks, victim, least):
    hooks.run("prolog", node.variables(1, "3", "gpu-power=400"))
    for step, job, following in jobs(victim):
        hooks.run("prolog", node.variables(job, "0", REQUEST))
        ending = node.variables(job, SLURM_JOB_EXIT_CODE=3 << 8)
        killed_at = hooks.run("epilog", ending, victim=victim, step=step)
        if is_past_the_end(killed_at, victim):
            break
        if victim == "worker":
            assert node.changed() == BASELINE | BYSTANDER, killed_at
            assert report_of(node, job)["gpus"][0]["energy_method"] == "counter", killed_at
        next_job_finds_the_baseline(node, hooks, following, BYSTANDER)
        report = report_of(node, job)
        assert report["exit_code"] == 3 or "no Epilog" in said(report, "gap"), killed_at
        assert {s["restore"] for s in report["gpus"][0]["settings"].values()} == {"done"}, killed_at
    assert step > least
    hooks.run("epilog", node.variables(1))
    node.assert_at_rest()
    assert node.written() == {0, 3}


@pytest.mark.long
def test_a_prolog_killed_while_it_starts_the_sampler(node, hooks):
    for step, job, following in jobs():
        kill = {"victim": "both", "step": step, "only": "sampler"}
        killed_at = hooks.run("prolog", node.variables(job, "0", REQUEST), **kill)
        hooks.run("prolog", node.variables(following, "1"))
        node.wait_for_rows(job)
        for each in (job, following):
            hooks.run("epilog", node.variables(each))
        node.assert_at_rest()
        if not killed_at:
            break
    assert step > 3


@pytest.mark.long
def test_a_killed_sampler_is_back_by_the_next_hook_and_the_total_is_whole(node, hooks):
    with ForkServer(node) as sampler:
        for step, job, _ in jobs():
            hooks.run("prolog", node.variables(job, "0", "gpu-sample=0.1"))
            node.wait_for_rows(job)
            node.end_processes()
            rows = len(node.rows(job))
            sampler.start("sampler", {}, victim="hook", step=step)
            until(
                lambda: sampler.has_ended() or len(node.rows(job)) > rows + 1,  # noqa: B023
                "the sampler to work or die",
            )
            if sampler.has_ended():
                hooks.run("recover", {})
                assert wake.poke(node.layout())
                node.wait_for_rows(job)
            hooks.run("epilog", node.variables(job, SLURM_JOB_EXIT_CODE=0))
            killed_at = sampler.wait()
            report = report_of(node, job)
            assert "sampler died" in said(report, "gap"), killed_at
            assert report["gpus"][0]["energy_method"] == "counter", killed_at
            assert report["energy_j"] == pytest.approx(80 * report["duration_s"], rel=0.2, abs=16)
            if not killed_at:
                break
    assert step > 10
    node.assert_at_rest()
