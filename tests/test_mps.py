"""gpu-mps, on the simulator's control daemon."""

import os
import stat
import subprocess
from pathlib import Path

import pytest

from gpuhooks.gpu.sim.node import Fault
from support.site import as_user

pytestmark = pytest.mark.slow
EXCLUSIVE = {"compute_mode": 3}
PID_FILE = "nvidia-cuda-mps-control.pid"


def exports(output):
    lines = (line.split(" ", 1) for line in output.splitlines())
    return dict(text.split("=", 1) for verb, text in lines if verb == "export")


def pipes_of(node, job, gpus="0", **more):
    return Path(exports(node.task_prolog(job, gpus, **more))["CUDA_MPS_PIPE_DIRECTORY"])


def daemons(node):
    """By pipe folder."""
    found = [p for p in node.processes() if any("mps_control" in w for w in p.info["cmdline"])]
    return {Path(p.environ()["CUDA_MPS_PIPE_DIRECTORY"]): p for p in found}


def answers(node, pipes, user=None):
    client = "import socket as s; c = s.socket(s.AF_UNIX); c.connect('control'); c.send(b'ps')"
    code = f"import os; os.chdir({str(pipes)!r}); {client}; assert c.recv(1)"
    argv = [node.installation.python, "-c", code]
    return subprocess.run(argv, capture_output=True, cwd="/", **as_user(user)).returncode == 0


def test_each_job_has_its_own_daemon_and_ends_only_that(node):
    node.prolog(7, "0,2", "gpu-mps")
    node.prolog(8, "1", "gpu-mps")
    first, second = pipes_of(node, 7, "0,2"), pipes_of(node, 8, "1")
    uuids = f"{node.uuid(0)},{node.uuid(2)}"
    assert first != second
    assert first.parent == Path(node.layout().mps)
    assert exports(node.task_prolog(7, "0,2"))["CUDA_VISIBLE_DEVICES"] == uuids
    assert daemons(node)[first].environ()["CUDA_VISIBLE_DEVICES"] == uuids
    assert node.changed() == {0: EXCLUSIVE, 1: EXCLUSIVE, 2: EXCLUSIVE}

    node.epilog(7, "0,2")
    assert list(daemons(node)) == [second]
    assert answers(node, second)
    assert node.changed() == {1: EXCLUSIVE}
    node.epilog(8, "1")
    node.assert_at_rest()


@pytest.mark.root
def test_only_the_jobs_user_reaches_the_daemon(node):
    node.prolog(7, "0", "gpu-mps", user="nobody")
    pipes = pipes_of(node, 7, user="nobody")
    assert (pipes / "control").stat().st_mode & stat.S_IWOTH
    assert answers(node, pipes, "nobody")
    assert not answers(node, pipes, "daemon")
    assert subprocess.run(
        ["touch", pipes / "x"], capture_output=True, **as_user("nobody")
    ).returncode


@pytest.mark.parametrize("effect", ["error", "missing"], ids=["exits at once", "never answers"])
def test_a_daemon_that_does_not_answer_is_not_exported_and_leaves_nothing(node, effect):
    node.sim().set_faults(Fault("mps", effect))
    node.prolog(7, "0", "gpu-mps")
    assert "gpu-mps is refused: the MPS daemon did not" in node.task_prolog(7, status=1)
    assert (daemons(node), node.changed(), os.listdir(node.layout().mps)) == ({}, {}, [])


def test_an_optional_daemon_that_fails_leaves_the_gpu_usable(node):
    node.sim().set_faults(Fault("mps", "error"))
    node.prolog(7, "0", "gpu-mps gpu-optional gpu-power=300")
    output = node.task_prolog(7)
    assert "gpu-mps is not applied" in output
    assert "CUDA_MPS_PIPE_DIRECTORY" not in output
    assert node.changed() == {0: {"power": 300}}


def test_a_daemon_that_ignores_quit_is_killed_and_not_what_its_pid_file_names(node):
    node.sim().set_faults(Fault("mps", "ignore"))
    node.prolog(7, "0", "gpu-mps")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as bystander:
        (pipes_of(node, 7) / PID_FILE).write_text(str(bystander.pid))
        node.epilog(7)
        assert daemons(node) == {}
    assert bystander.returncode == 0
    node.assert_at_rest()


def test_the_earlier_compute_mode_returns_after_the_daemon_has_crashed(node):
    with node.sim().changing(node.index(0)) as state:
        state.compute_mode = 2
    node.prolog(7, "0", "gpu-mps")
    assert node.changed() == {0: EXCLUSIVE}
    daemons(node)[pipes_of(node, 7)].kill()
    node.epilog(7)
    assert (node.changed(), os.listdir(node.layout().mps)) == ({0: {"compute_mode": 2}}, [])


def test_the_next_job_evicts_a_daemon_whose_epilog_never_came(node):
    node.prolog(7, "0", "gpu-mps")
    node.prolog(8, "0", "gpu-mps")
    assert list(daemons(node)) == [pipes_of(node, 8)]
    node.prolog(9, "0")
    assert (daemons(node), node.changed()) == ({}, {})
    node.epilog(9)
    node.assert_at_rest()
