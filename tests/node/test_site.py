"""A failed look-up of `admin_group` takes nothing away from the admins."""

import shutil
import subprocess

import pytest

from support.site import as_user, until

pytestmark = [pytest.mark.root, pytest.mark.slow]
FAULTS = {
    "down": "import grp; grp.getgrnam = {}.__getitem__",
    "slow": "import grp, time; grp.getgrnam = lambda name: time.sleep(60)",
}


@pytest.fixture
def archive(node):
    (folder := node.folder / "archive").mkdir()
    folder.chmod(0o1777)
    node.configure(paths={"archive": str(folder)}, admin_group="bin", deadline="15s")
    return folder


def run_job(node, job):
    node.prolog(job, user="nobody")
    node.epilog(job, user="nobody")
    until(lambda: not node.processes(), "the filing to end")


def reads(user, root, job):
    (path,) = root.glob(f"*/{job}/*/summary.json")
    return subprocess.run(["cat", path], capture_output=True, **as_user(user)).returncode == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_the_gid_that_was_last_found_stands_in(node, archive, fault):
    run_job(node, 7)
    node.add_to_module("node/site.py", FAULTS[fault])
    run_job(node, 8)
    for root in (node.spool, archive):
        assert [reads("bin", root, job) for job in (7, 8)] == [True, True]
        assert not reads("daemon", root, 8)
    assert "admin_group_unknown" in node.logged()


def test_admins_still_see_a_running_jobs_processes(node, archive):
    node.prolog(7, user="nobody")
    node.configure(admin_group="renamed")
    with node.step(7, "cat") as step:
        until(lambda: "7" in node.cli("ps", 7, "--json", "--no-gpu").stdout, "its process")
        assert node.cli("ps", 7, "--no-gpu", user="daemon", check=False).returncode == 1
        node.cli("ps", 7, "--no-gpu", user="bin")
        step.stdin.close()


@pytest.mark.parametrize("lost", ["group", "config"])
def test_a_node_that_remembers_nothing_leaves_the_folders_as_they_are(node, archive, lost):
    run_job(node, 7)
    shutil.rmtree(node.layout().lib)
    if lost == "group":
        node.add_to_module("node/site.py", FAULTS["down"])
    else:
        node.config_path.write_text("rules: [{")
    run_job(node, 8)
    assert [reads("bin", root, 7) for root in (node.spool, archive)] == [True, True]


def test_a_group_that_is_taken_out_of_the_config_loses_its_access(node, archive):
    run_job(node, 7)
    node.configure(paths={"archive": str(archive)})
    run_job(node, 8)
    assert [reads("bin", root, 7) for root in (node.spool, archive)] == [False, False]
