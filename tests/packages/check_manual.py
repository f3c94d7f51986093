"""The README's install commands, word for word, at a site that has hooks of its own."""

import json
import re
import subprocess
from pathlib import Path

from support import package_node as node
from support.cluster import Cluster
from support.package_family import DIST, family, run
from support.package_node import CONFIG, SLURM_CONF

# A login node has none of a compute node's state.
ON_A_LOGIN_NODE = "for top in /run /var/lib /var/spool; do mount -t tmpfs none $top/gpuhooks; done"


def install_commands():
    readme = Path("/src/README.md").read_text()
    block = re.search(r"(?ms)^ *apt install .*?^ *gpuhooks report.*?$", readme)[0]
    commands = [line.strip() for line in block.splitlines()]
    if family.installer == "dnf":
        page = Path("/src/docs/admins/install.md").read_text()
        commands[0] = re.search(r"dnf install [^`\n]*", page)[0]
    return commands


def test_the_readme_leads_to_a_report_on_a_login_node_in_five_commands_and_back_again():
    *commands, report = install_commands()
    assert len(commands) < 5
    assert not any(re.search(r"[;&|]", line.partition("#")[0]) for line in (*commands, report))

    with Cluster(SLURM_CONF.parent, node.site_hooks(), cgroups=False) as cluster:
        conf = SLURM_CONF.read_text()
        Path("/shared").mkdir()

        def type_in(command, *before):
            argv = (
                *before,
                "sh",
                "-ec",
                f"cd {DIST.parent if 'dist/' in command else DIST}; {command}",
            )
            with cluster.popen(*argv, stdin=subprocess.PIPE) as process:
                out, err = process.communicate("y\n", timeout=300)
            assert process.returncode == 0, f"{command}\n{out}{err}\n{cluster.logs()}"
            return out

        def check_the_sites_scripts():
            job = cluster.sbatch("--gres=gpu:1", script="true")
            assert cluster.wait(job)["JobState"] == "COMPLETED"
            assert node.site_runs(job) == node.EACH_ONCE
            cluster.wait_idle()

        check_the_sites_scripts()
        type_in(commands[0])
        with CONFIG.open("a") as file:
            file.write("simulate: 4xh100\n")  # this machine has no GPU
        for command in commands[1:]:
            type_in(command)
        shown = type_in(f"{ON_A_LOGIN_NODE}; {report}", "unshare", "--mount")
        job = re.search(r"Job (\d+)", shown)[1]
        assert "H100" in shown and "Energy" in shown, shown

        assert cluster.wait(job)["JobState"] == "COMPLETED"
        assert node.site_runs(job) == node.EACH_ONCE
        flags = re.search(r"PrologFlags.*", cluster.run("scontrol", "show", "config").stdout)[0]
        assert "Contain" in flags and "DeferBatch" in flags
        results = json.loads(cluster.run("gpuhooks", "doctor", "--json", check=True).stdout)
        assert [r["message"] for r in results if r["level"] != "ok"] == ["4 SIMULATED GPUs"]

        # An erase without `disable` costs the site nothing either.
        family.purge()
        check_the_sites_scripts()

        family.install(family.package())
        run("gpuhooks", "disable", "--yes")
        assert SLURM_CONF.read_text() == conf
