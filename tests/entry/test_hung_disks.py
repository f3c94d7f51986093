"""Every hook ends, though a disk never answers. Not even SIGKILL ends a wait for these mounts."""

import fcntl
import os
import subprocess

import pytest

from support import cluster
from support.mounts import without_acls
from support.node import SimulatedNode
from support.releases import Release
from support.stuck_mount import stuck

pytestmark = [pytest.mark.root, pytest.mark.slow]
REQUEST = "gpu-clock=1320 gpu-power=300"
SET = {"clock": [1320, 1320], "power": 300}


def ends_despite_a_hung_spool(node):
    node.configure(deadline="2s", summary="always")
    node.prolog(7, "0", REQUEST)
    node.wait_for_rows(7, 2)
    assert "gpuhooks: 1 simulated GPU" in node.task_epilog(7)
    node.waits_for_workers = False
    with stuck(node.spool):
        assert node.task_epilog(7) == ""
        node.epilog(7)
        assert node.changed() == {}
    node.assert_at_rest()


def test_a_spool_that_hangs_in_mid_job(node):
    ends_despite_a_hung_spool(node)


@pytest.mark.installed
def test_the_launchers_of_the_first_release_get_the_deadline_too():
    with cluster.public_folder() as lib, cluster.public_folder() as folder:
        release = Release(lib, "0.1.0")
        with SimulatedNode(folder, release) as node:
            release.upgrade()
            ends_despite_a_hung_spool(node)


def test_a_job_output_that_takes_nothing(node):
    node.configure(deadline="2s", summary="always")
    node.prolog(7)
    node.wait_for_rows(7, 2)
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, 1032)))  # F_GETPIPE_SZ
    argv, env = [node.hooks / "task-epilog"], node.variables(7)
    with open(reading), open(writing, "w") as output:
        subprocess.run(argv, env=env, stderr=output, timeout=30 * cluster.SLOWNESS, check=True)


def test_a_gres_conf_that_hangs(node):
    node.configure(deadline="2s")
    gres, node.waits_for_workers = node.folder / "gres.conf", False
    text, included = gres.read_text(), node.folder / "hung"
    gres.write_text(f"Include {included}/gres.conf\n")
    included.mkdir()
    (included / "gres.conf").write_text(text)
    with stuck(included):
        node.prolog(7, "0,1")
        assert "gres.conf's mount did not answer" in node.task_prolog(7, "0,1")
        node.epilog(7, "0,1")
    node.assert_at_rest()
    assert len(node.report(7)["gpus"]) == 2


def test_an_installation_on_a_mount_that_hangs(node):
    assert "timeout" not in (node.hooks / "task-prolog").read_text()  # a local one pays nothing
    with without_acls(apps := node.folder / "apps"):  # of a kind that is not known to be local
        (apps / "python3").symlink_to(node.installation.python)
        node.cli("setup", node.hooks, "--python", apps / "python3")
        node.configure(deadline="2s", summary="always")
        node.prolog(7, "0", REQUEST)
        node.prolog(8, "1", "gpu-power=9000")
        assert node.changed() == {0: SET}
        assert "print gpuhooks: stopping" in node.task_prolog(8, "1", status=1)
        node.wait_for_rows(7, 2)
        assert "gpuhooks: 1 simulated GPU" in node.task_epilog(7)

        with stuck(apps):
            hooks = [("prolog", 9), ("task-prolog", 8), ("task-epilog", 7), ("epilog", 7)]
            started = [node.start(name, node.variables(job)) for name, job in hooks]
            for (name, _), process in zip(hooks, started):
                # Slurm reads a hook's output to its end, but a TaskEpilog's is the job's own file.
                wait = process.wait if name == "task-epilog" else process.communicate
                wait(timeout=30 * cluster.SLOWNESS)
                process.stdout.close()
            assert [process.returncode for process in started] == [0, 1, 0, 0]  # 8 stays refused


def test_the_mount_of_these_tests_outlasts_sigkill(tmp_path):
    (folder := tmp_path / "mount").mkdir()
    with stuck(folder):
        process = subprocess.Popen(["cat", folder / "file"], stderr=subprocess.DEVNULL)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        process.kill()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
    process.wait()
