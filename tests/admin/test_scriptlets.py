"""What the packages' scriptlets do to a node on an upgrade and on an erase."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuhooks.admin import withdraw
from gpuhooks.cli.main import main
from gpuhooks.hardware.simulator.faults import Fault


def scriptlet(node, action):
    code = "import sys; sys.path += sys.argv[1:2]; from gpuhooks.admin.scriptlets import main"
    argv = [f"{code}; main(*sys.argv[2:])", node.installation.lib, action, node.folder]
    done = subprocess.run(
        [node.installation.python, "-IS", "-c", *argv], env=node.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.slow
def test_an_upgrade_renews_the_sampler_and_an_erase_keeps_its_state_until_all_is_put_back(node):
    node.configure(baseline=[{"power": 500}])
    node.prolog(7, "0", "gpu-clock=1320")
    node.wait_for_rows(7)
    (old,) = node.processes("sampler")
    assert scriptlet(node, "upgraded") == ""
    (new,) = node.processes("sampler")
    assert (new.pid != old.pid, new.environ()["PATH"].startswith("/usr/local/sbin")) == (True, True)

    (not_ours := node.folder / "var/lib/gpuhooks/metrics/other.prom").parent.mkdir()
    not_ours.touch()
    node.sim().set_faults(Fault("*ResetGpuLockedClocks", "error"))
    said = scriptlet(node, "erase")
    assert "not all is put back" in said
    assert node.changed() == {0: {"clock": [1320, 1320]}}

    node.sim().set_faults()
    assert "put back" not in scriptlet(node, "erase")
    assert node.report(7)["gpus"][0]["settings"]["clock"]["restore"] == "done"
    assert not Path(node.layout().run).exists() and not_ours.exists()
    assert node.processes() == []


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
        assert withdraw._shares_our_root(os.getpid())
        assert not withdraw._shares_our_root(elsewhere.pid)

    (tmp_path / "proc").mkdir()  # and nothing is mounted on it
    code = "import os, sys; from gpuhooks.admin.scriptlets import main; os.chroot(sys.argv[1])"
    subprocess.run([sys.executable, "-c", f"{code}; main('upgraded', '/')", tmp_path], check=True)
