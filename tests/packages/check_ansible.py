"""The role, under ansible-core on a local connection. `tests/packages/run` runs this."""

import json
import re
from pathlib import Path

import pytest

from support import package_node as node
from support.cluster import Cluster
from support.package_family import DIST, PARTS, family, run
from support.package_node import CONFIG, SLURM_CONF

ANSIBLE = {
    "PYTHONPATH": "/opt/ansible",
    "ANSIBLE_ROLES_PATH": "/src/packaging/ansible/roles",
    "ANSIBLE_HOME": "/tmp/ansible",
    "ANSIBLE_REMOTE_TMP": "/tmp/ansible",
}


@pytest.fixture
def cluster():
    with Cluster(SLURM_CONF.parent, node.site_hooks(), cgroups=False) as cluster:
        yield cluster


@pytest.fixture
def play(cluster, tmp_path):
    """Runs the manual's playbook, and returns the names of the tasks that changed something."""
    page = Path("/src/docs/admins/ansible.md").read_text()
    text = re.search(r"(?s)```yaml\n(.*?)```", page)[1]
    # On Debian, Ansible can't tell these by itself.
    text += "  module_defaults: {ansible.builtin.dnf: {use_backend: dnf4, releasever: '12'}}\n"
    (playbook := tmp_path / "site.yml").write_text(text)
    (inventory := tmp_path / "hosts").write_text(
        "[slurm]\nlocalhost ansible_connection=local ansible_become=false "
        "ansible_python_interpreter=/usr/bin/python3\n"
    )

    def play(*options, parts=PARTS, folder=DIST, check=True, **config):
        values = {
            "gpuhooks_package_files": [str(family.package(part, folder)) for part in parts],
            "gpuhooks_config": {"simulate": "4xh100", **config},
        }
        command = ("/opt/ansible/bin/ansible-playbook", "-i", inventory, "-e", json.dumps(values))
        done = cluster.run(*command, *options, playbook, env=ANSIBLE, timeout=600, check=check)
        changed = re.findall(r"\[gpuhooks : (.*)\] \*+\n(?:ok.*\n)*changed", done.stdout)
        return changed if check else done

    return play


def test_the_role_installs_configures_and_enables_and_then_changes_nothing(
    cluster, play, second_release
):
    conf = SLURM_CONF.read_text()
    assert play("--check") == ["Copy the packages", "Write the config"]
    assert (SLURM_CONF.read_text(), CONFIG.exists(), node.LAUNCHERS.exists()) == (
        conf,
        False,
        False,
    )

    assert play() == [
        "Copy the packages",
        f"Install with {family.installer}",
        "Write the config",
        "Enable the hooks",
        "Reconfigure Slurm",
    ]
    written = SLURM_CONF.read_text(), CONFIG.read_text()
    assert play() == play("--check") == []
    assert (SLURM_CONF.read_text(), CONFIG.read_text()) == written

    job = cluster.sbatch("--gres=gpu:1", script="true")
    cluster.wait(job)
    assert node.site_runs(job) == node.EACH_ONCE
    node.until(lambda: list(Path("/shared/gpuhooks").glob(f"0/{job}/*/summary.json")), "the copy")

    assert play(folder=second_release) == ["Copy the packages", f"Install with {family.installer}"]
    assert "-99/" in "".join(family.files())

    cluster.run("gpuhooks", "disable", "--yes", check=True)
    assert play("--check", folder=second_release) == ["Enable the hooks"]
    assert SLURM_CONF.read_text() == conf


def test_the_role_puts_no_bad_config_in_place(play):
    family.install(family.package())
    shipped, conf = CONFIG.read_text(), SLURM_CONF.read_text()
    done = play(parts=[""], check=False, mode="enforced")
    assert done.returncode and "enforced" in done.stdout
    assert (CONFIG.read_text(), SLURM_CONF.read_text()) == (shipped, conf)

    # In a playbook, as in any YAML 1.1, a bare `off` is false.
    play(parts=[""], mode=False)
    assert "mode off" in run("gpuhooks", "explain").stdout
