"""kill -9 before every step of the Prolog, the Epilog, their workers and the sampler."""

from typing import NamedTuple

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


class Fleet(NamedTuple):
    """Slurm's numbers for three jobs, and by minor what each leaves in force."""

    gpus: str
    in_force: dict
    bystanders_gpus: str
    bystander: dict
    nexts_gpus: str
    baseline: dict


NVIDIA = Fleet(
    "0", {0: {"clock": [1320, 1320], "power": 300}}, "3", {3: {"power": 400}},
    "0", {0: {"power": 500}},
)  # fmt: skip
# The next job has only the die that does not carry the cap.
AMD = Fleet(
    "0,1", {128: {"clock": [500, 1320], "power": 300}, 129: {"clock": [500, 1320]}},
    "2,3", {130: {"power": 400}}, "1", {128: {"power": 500}},
)  # fmt: skip


@pytest.fixture
def fleet(request):
    return getattr(request, "param", NVIDIA)


@pytest.fixture
def hooks(node, fleet):
    if fleet is AMD:
        node.use_amd("4xmi250x")
    node.configure(baseline=[{"power": 500}], capture={"interval": "1s"})
    with ForkServer(node) as server:
        yield server


def each_victim(hooks_least):
    """`make test` takes the first few."""
    cases = [(NVIDIA, "hook"), (NVIDIA, "worker"), (AMD, "worker")]
    cases += [(NVIDIA, "both"), (AMD, "hook"), (AMD, "both")]
    return pytest.mark.parametrize(
        ("fleet", "victim", "least"),
        [(fleet, victim, hooks_least if victim == "hook" else 30) for fleet, victim in cases],
        ids=[f"{'amd' if fleet is AMD else 'nvidia'}-{victim}" for fleet, victim in cases],
        indirect=["fleet"],
    )


def report_of(node, job):
    (folder,) = node.records(job)
    return report_without_marks(Run([store.load(str(folder))])).to_dict()


def next_job_finds_the_baseline(node, hooks, job, fleet):
    hooks.run("prolog", node.variables(job, fleet.nexts_gpus))
    assert node.changed() == fleet.baseline | fleet.bystander
    hooks.run("epilog", node.variables(job, fleet.nexts_gpus, SLURM_JOB_EXIT_CODE=0))


def is_past_the_end(killed_at, victim):
    """Once the hook has returned, to kill both is to kill the worker."""
    return not killed_at or (victim == "both" and killed_at.startswith(AFTER_RETURN))


def jobs(victim=None, fleet=NVIDIA):
    """Yield a step to kill at, with ids for that job and the next."""
    sample = {"hook": (1, 1), "worker": (1, 4), "both": (3, 6), None: (1, 2)}[victim]
    steps = kill_steps(*((16, 30) if fleet is AMD and victim != "hook" else sample))
    return ((step, 1000 + step, 2000 + step) for step in steps)


@each_victim(5)
@pytest.mark.long(but=3)
def test_a_killed_prolog(node, hooks, fleet, victim, least):
    hooks.run("prolog", node.variables(1, fleet.bystanders_gpus, "gpu-power=400"))
    for step, job, following in jobs(victim, fleet):
        starting = node.variables(job, fleet.gpus, REQUEST)
        killed_at = hooks.run("prolog", starting, victim=victim, step=step)
        if is_past_the_end(killed_at, victim):
            break
        in_force = node.changed() == fleet.in_force | fleet.bystander
        assert in_force or victim != "worker", killed_at
        claimed = any(name.name.startswith(f"{job}.") for name in node.leftovers())
        hooks.run("epilog", node.variables(job, fleet.gpus, SLURM_JOB_EXIT_CODE=3 << 8))
        assert node.changed() in (fleet.baseline | fleet.bystander, fleet.bystander), killed_at
        if claimed:
            report = report_of(node, job)
            assert report["exit_code"] == 3, killed_at
            repeated = victim == "worker" and not killed_at.startswith(AFTER_RETURN)
            assert ("worker died" in said(report, "fault")) == repeated, killed_at
            gpus = report["gpus"]  # also if the Prolog never came to identify them
            assert len(gpus) == len(fleet.in_force), killed_at
            applied = all(gpu["settings"].get("clock", {}).get("applied") for gpu in gpus)
            assert (in_force and applied) or "Prolog" in said(report, "fault"), killed_at
        next_job_finds_the_baseline(node, hooks, following, fleet)
    assert step > least
    for last in (job, 1):
        hooks.run("epilog", node.variables(last))
    node.assert_at_rest()
    assert node.written() == {*fleet.in_force, *fleet.bystander}
    assert report_of(node, 1)["complete"]
    assert ("worker_restarted" in node.logged()) == (victim == "worker")


@each_victim(1)
@pytest.mark.long(but=2)
def test_a_killed_epilog(node, hooks, fleet, victim, least):
    hooks.run("prolog", node.variables(1, fleet.bystanders_gpus, "gpu-power=400"))
    for step, job, following in jobs(victim, fleet):
        hooks.run("prolog", node.variables(job, fleet.gpus, REQUEST))
        ending = node.variables(job, fleet.gpus, SLURM_JOB_EXIT_CODE=3 << 8)
        killed_at = hooks.run("epilog", ending, victim=victim, step=step)
        if is_past_the_end(killed_at, victim):
            break
        if victim == "worker":
            assert node.changed() == fleet.baseline | fleet.bystander, killed_at
            assert report_of(node, job)["gpus"][0]["energy_method"] == "counter", killed_at
        next_job_finds_the_baseline(node, hooks, following, fleet)
        report = report_of(node, job)
        assert report["exit_code"] == 3 or "no Epilog" in said(report, "gap"), killed_at
        restores = {s["restore"] for gpu in report["gpus"] for s in gpu["settings"].values()}
        assert restores == {"done"}, killed_at
    assert step > least
    hooks.run("epilog", node.variables(1))
    node.assert_at_rest()
    assert node.written() == {*fleet.in_force, *fleet.bystander}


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
