"""The scriptlets, the build and the admin's commands, where the node is not as they would like."""

import os
import subprocess
import sys

import pytest

from gpuhooks.admin import scriptlets
from gpuhooks.cli.main import main
from support.paths import CHECKOUT


def scriptlet(node, action):
    code = "import sys; sys.path += sys.argv[1:2]; from gpuhooks.admin.scriptlets import main"
    argv = [f"{code}; main(*sys.argv[2:])", node.installation.lib, action, node.folder]
    subprocess.run([node.installation.python, "-IS", "-c", *argv], env=node.env, check=True)


@pytest.mark.slow
def test_a_job_from_its_first_moment_through_an_upgrade_to_an_erase(node, monkeypatch):
    (archive := node.folder / "archive").mkdir()
    metrics = node.folder / "metrics"
    node.configure(paths={"archive": str(archive), "textfile": str(metrics)})
    node.waits_for_workers = False
    node.prolog(7, "0")
    monkeypatch.setenv("SLURM_CONF", node.env["SLURM_CONF"])
    assert main(["status", "--root", str(node.folder), "--node", "n1"]) == 0

    node.wait_for_rows(7)
    argv = node.processes("sampler")[0].cmdline()
    argv[3] = f"input()  # {argv[3]}"
    env = {"LD_LIBRARY_PATH": str(node.folder)}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, env=env):  # it only looks like the sampler
        scriptlet(node, "upgraded")
    (sampler,) = node.processes("sampler")
    assert "LD_LIBRARY_PATH" not in sampler.environ()

    assert list(metrics.iterdir())
    scriptlet(node, "erase")
    assert list(archive.rglob("samples.csv.gz")) and list(metrics.iterdir()) == []


@pytest.mark.root
def test_the_scriptlets_in_a_nodes_image_see_no_process_of_the_host(tmp_path):
    code = "import os, sys; os.chroot(sys.argv[1]); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-IS", "-c", code, tmp_path], **pipes) as elsewhere:
        assert elsewhere.stdout.readline()
        assert scriptlets._shares_our_root(os.getpid())
        assert not scriptlets._shares_our_root(elsewhere.pid)

    (tmp_path / "proc").mkdir()  # and nothing is mounted on it
    code = "import os, sys; from gpuhooks.admin.scriptlets import main; os.chroot(sys.argv[1])"
    subprocess.run([sys.executable, "-c", f"{code}; main('upgraded', '/')", tmp_path], check=True)


@pytest.mark.parametrize(
    "python, used", [(sys.executable, sys.executable), ("false", "python3.12")]
)
def test_the_source_rpm_is_made_with_a_python_that_is_new_enough(python, used):
    plan = subprocess.check_output(["make", "-n", "srpm", f"PYTHON={python}"], cwd=CHECKOUT)
    assert f"\n{used} -B packaging/rpm/srpm.py" in plan.decode()


@pytest.mark.parametrize(
    "argv, said",
    [
        (["setup", ""], "'' is not a folder"),
        (["setup", __file__], "is not a folder"),
        (["status", "--config", "a\n\x1b[31mb"], r"a\x0a\x1b[31mb: no such file"),
    ],
)
def test_a_bad_path_is_one_plain_line(capsys, monkeypatch, tmp_path, argv, said):
    monkeypatch.chdir(tmp_path)
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line and os.listdir(tmp_path) == []
