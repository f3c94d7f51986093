"""MPS when hooks are killed at any of its steps, and when many run at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.depth import kill_steps
from support.forkserver import ForkServer
from support.mps import EXCLUSIVE, PIPES, TEN, assert_no_mps, control, daemons, pipes_of
from support.site import until

pytestmark = pytest.mark.slow


@pytest.fixture
def node(node):
    node.set_gres(extra_lines="Name=mps Count=400", extra_gres=",mps:400")
    node.configure(capture={"interval": "5s"})
    node.prolog(1, "3", **TEN)  # a bystander, which also keeps the one sampler
    return node


@pytest.mark.parametrize("role", ["prolog", "epilog"])
@pytest.mark.long(but=1)
def test_a_hook_killed_at_each_step_leaves_the_next_job_no_daemon(node, role):
    bystander = daemons(node)
    with ForkServer(node) as hooks:
        for step in kill_steps(1, 2):
            env, following = node.variables(100 + step, **TEN), node.variables(200 + step)
            if role == "epilog":
                hooks.run("prolog", env)
            if not (killed_at := hooks.run(role, env, victim="both", step=step, only="mps")):
                break
            hooks.run("prolog", following)
            until(lambda: len(node.processes("-d")) == 1, f"no daemon after {killed_at}")
            assert (daemons(node), node.changed()) == (bystander, {3: EXCLUSIVE}), killed_at
        hooks.run("epilog", env)
    assert step > 4
    node.epilog(1, "3")
    assert_no_mps(node)
    assert node.changed() == {}


def test_a_worker_killed_with_its_daemon_up_is_followed_by_one_that_leaves_just_one(node):
    with ForkServer(node) as hooks:
        kill = {"victim": "worker", "step": 2, "only": "mps_control"}
        assert "Popen" in hooks.run("prolog", node.variables(7, "0", "gpu-mps"), **kill)
    assert (control(node, pipes_of(node, 7))[0], len(node.processes("-d"))) == (0, 2)


def test_jobs_that_come_and_go_at_once_all_find_a_daemon(node):
    def job(number):
        node.prolog(number, "0", **TEN)
        found = control(node, pipes_of(node, number))[0], node.changed().get(0)
        node.epilog(number)
        return found

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, range(10, 16))) == [(0, EXCLUSIVE)] * 6
    assert [daemon.environ()[PIPES] for daemon in daemons(node).values()] == [
        str(pipes_of(node, 1, "3"))
    ]
    node.epilog(1, "3")
    assert_no_mps(node)
    node.assert_at_rest()
