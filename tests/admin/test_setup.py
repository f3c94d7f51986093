"""gpuhooks setup, and its launchers beside other hooks, in containers and with parts missing."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from gpuhooks.hardware.simulator.node import Fault
from gpuhooks.system import systemd
from support import cluster
from support.installation import Installation
from support.node import SimulatedNode
from support.paths import CHECKOUT
from support.site import until

pytestmark = pytest.mark.slow

ETC = CHECKOUT / "etc"
NAMES = ("prolog", "epilog", "task-prolog", "task-epilog")


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def chain(node, body):
    path = script(node.folder / 'the site\'s "own" $hook', body)
    node.cli("setup", node.hooks, *(f"--chain-{name}={path}" for name in NAMES))
    return path


def test_the_shipped_lines_and_mounts_agree_with_setup(node):
    def lines(path):
        return [line for line in (ETC / path).read_text().splitlines() if line[:1] not in "#"]

    printed = node.conf_lines.replace(str(node.hooks), systemd.LAUNCHERS)
    assert printed.splitlines() == lines("slurm/slurm.conf")
    mounted = [line.split()[:2] for line in lines("enroot/mounts.d/50-gpuhooks.fstab")]
    state = Path("/", Path(node.layout().run).parent.relative_to(node.folder))
    assert mounted == [[systemd.LAUNCHERS] * 2, [str(state)] * 2]


def test_chained_scripts_keep_their_output_and_find_the_gpu_as_it_was(node):
    state = f"{node.sim().folder}/gpu{node.index(0)}.json"
    chain(node, f"printf 'print %s' $(grep -o '\"power_limit_mw\":[0-9]*' {state} | cut -d: -f2)")
    assert node.prolog(7, "0", "gpu-power=300") == "print 700000"
    assert node.task_prolog(7).splitlines()[0] == "print 300000"
    assert f"\nexport GPUHOOKS_GPUS={node.uuid(0)}\n" in node.task_prolog(7)
    assert node.task_epilog(7) == "print 300000"
    assert node.epilog(7) == "print 700000"
    assert node.prolog(8, None) == node.epilog(8, None) == "print 700000"


@pytest.mark.parametrize("code", [3, 75])
def test_chained_scripts_keep_their_exit_code_and_cannot_prevent_the_restore(node, code):
    node.prolog(7, "0", "gpu-power=300")
    chain(node, f"echo broken >&2; exit {code}")
    assert node.prolog(8, "1", "gpu-power=300", status=code) == "broken\n"
    assert node.task_prolog(7, status=code) == node.task_epilog(7, status=code) == "broken\n"
    assert node.epilog(7, status=code) == "broken\n"
    node.assert_at_rest()


def test_a_chained_script_does_not_hide_a_refusal(node):
    chain(node, "echo export A=1")
    node.prolog(7, "0", "gpu-power=9999")
    assert re.match("export A=1\n+print gpuhooks: stopping", node.task_prolog(7, status=1))


def test_setup_refuses_what_would_break_a_node_and_writes_nothing(node):
    (folder := node.folder / "theirs").mkdir()
    theirs = script(folder / "epilog", "true")
    for arguments, why in (
        ([folder], "is not ours"),
        ([folder / "a b"], "slurm.conf can't name"),
        ([folder / "new", "--chain-prolog", folder / "none"], "not an executable"),
        ([folder / "new", "--chain-epilog", node.hooks / "epilog"], "would run twice"),
        ([folder / "new", "--python", node.config_path], "not an executable"),
        ([folder / "new", "--config", folder / "none"], "no such file"),
    ):
        done = node.cli("setup", *arguments, check=False)
        assert (done.returncode, done.stdout, why in done.stderr) == (2, "", True), done.stderr
    assert list(folder.iterdir()) == [theirs]


def test_setup_warns_of_a_dropped_chain_and_of_bad_permissions(node):
    path = chain(node, "true")
    assert node.cli("setup", node.hooks).stderr.count(f"no longer runs {path};") == 4
    node.hooks.chmod(0o770)
    warnings = node.cli("setup", node.hooks, umask=0o077).stderr
    assert f"{node.hooks} is closed" in warnings
    assert f"{node.hooks} is not trusted" in warnings
    assert {path.stat().st_mode & 0o777 for path in node.hooks.iterdir()} == {0o755}


@pytest.fixture
def odd_node():
    """With a copy of the package that the test may break, at a path that needs quoting."""
    with cluster.public_folder() as top:
        (home := top / "lib's\"$(x)`y`[z]{0}é").mkdir()
        (top / "node's").mkdir()
        with SimulatedNode(top / "node's", Installation(home)) as node:
            yield node


def test_odd_paths_work_and_no_broken_installation_fails_a_hook(odd_node):
    node, package = odd_node, odd_node.installation.lib / "gpuhooks"
    python = script(node.folder / "py 'thon", f'exec {shlex.quote(node.installation.python)} "$@"')
    node.cli("setup", node.hooks, "--python", python)
    node.prolog(7, "0", "gpu-power=300")
    assert node.uuid(0) in node.task_prolog(7)
    node.cli("doctor")

    node.crashes_are_expected = True

    def all_pass():
        node.task_prolog(7), node.task_epilog(7), node.prolog(8, "1"), node.epilog(7)
        assert node.changed() == {0: {"power": 300}}

    for path in (python, package):
        path.rename(aside := node.folder / "aside")
        all_pass()
        aside.rename(path)
    for name, text in (("node/lifecycle/worker.py", "def torn("), ("system/layout.py", "")):
        whole = (package / name).read_text()
        (package / name).write_text(text)
        all_pass()
        (package / name).write_text(whole)
    node.epilog(7)
    assert node.changed() == {}


class Container:
    """A root with /bin/sh, its libraries and the launchers, as the shipped enroot mounts give."""

    def __init__(self, node):
        self.node, self.root = node, node.folder / "container"
        self.state = Path(node.layout().run).parent
        libraries = subprocess.run(["ldd", "/bin/sh"], capture_output=True, text=True).stdout
        for path in ["/bin/sh", *re.findall(r"/\S+", libraries), *map(str, node.hooks.iterdir())]:
            (inside := Path(f"{self.root}{path}")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, inside)
        Path(f"{self.root}{self.state}").mkdir(parents=True)

    def run(self, launcher, job, with_state=True):
        bind = shlex.join(["mount", "--bind", str(self.state), f"{self.root}{self.state}"])
        env = {**self.node.variables(job, user="nobody"), "PATH": cluster.PATH}
        user = "--userspec={SLURM_JOB_UID}:{SLURM_JOB_GID}".format(**env)
        enter = shlex.join(["chroot", user, str(self.root), str(self.node.hooks / launcher)])
        command = ["unshare", "-m", "sh", "-ec", f"{bind if with_state else ':'}; {enter}"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout


@pytest.mark.root
def test_a_task_starts_in_a_container_with_only_a_shell_unless_it_is_refused(node):
    container = Container(node)
    node.prolog(7, "0", "gpu-power=300", user="nobody")
    for launcher in ("task-prolog", "task-epilog"):
        for with_state in (False, True):
            assert container.run(launcher, 7, with_state) == (0, "")

    refused = (1, "print gpuhooks: the job's request is refused: see gpuhooks report\n")
    node.prolog(8, "1", "gpu-power=9999", user="nobody", SLURM_HET_JOB_ID=7)
    assert container.run("task-prolog", 8) == container.run("task-prolog", 7) == refused

    node.prolog(9, "2", "gpu-mps", user="nobody")
    status, output = container.run("task-prolog", 9)
    assert (status, output.startswith("export CUDA_MPS_PIPE_DIRECTORY=")) == (0, True)
    assert output in node.task_prolog(9, "2", user="nobody")


@pytest.mark.root
def test_a_request_that_was_never_settled_stops_a_task_in_a_container(node):
    node.sim().set_faults(Fault("nvmlInit*", "hang"))
    for job, comment in ((7, "gpu-power=300"), (8, None)):
        with node.start("prolog", node.variables(job, "0", comment, "nobody")) as prolog:
            until(lambda job=job: list(Path(node.layout().verdicts).glob(f"{job}.*")), "a verdict")
            prolog.kill()
    node.end_processes()
    container = Container(node)
    assert [container.run("task-prolog", job)[0] for job in (7, 8)] == [1, 0]
