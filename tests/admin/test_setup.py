"""gpuhooks setup, and its launchers beside other hooks, in containers and with parts missing."""

import re
import shlex
import shutil

import pytest

from support import cluster
from support.installation import Installation
from support.node import SimulatedNode

pytestmark = pytest.mark.slow

NAMES = ("prolog", "epilog", "task-prolog", "task-epilog")


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def chain(node, body):
    path = script(node.folder / 'the site\'s "own" $hook', body)
    node.cli("setup", node.hooks, *(f"--chain-{name}={path}" for name in NAMES))
    return path


def test_every_chained_script_runs_and_a_pattern_runs_as_under_slurm(node):
    (folder := node.folder / "prolog d").mkdir()
    first, last = (script(node.folder / name, f"echo {name}") for name in ("first", "last"))
    for name in ("10-a", "B", "a", ".hidden"):
        script(folder / name, f"echo {name}")
    chained = (f"--chain-prolog={path}" for path in (first, folder / "*", last))
    node.cli("setup", node.hooks, *chained, *(f"--chain-task-prolog={p}" for p in (last, first)))
    script(folder / "20-later", "echo 20-later")
    assert node.prolog(7, None).split() == ["first", "a", "B", "20-later", "10-a", "last"]
    assert node.task_prolog(7).split() == ["last", "first"]
    script(folder / "B", "exit 3")
    assert node.prolog(7, None, status=3).split() == ["first", "a"]
    shutil.rmtree(folder)
    assert "last" not in node.prolog(7, None, status=127)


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
