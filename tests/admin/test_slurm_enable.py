"""A site with hooks of its own enables ours under a real Slurm, and backs out in mid-job."""

import json
import re

import pytest

from support.cluster import NODES, public_folder
from support.slurm_site import REQUEST, Lab

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

SCRIPTS = ("prolog.d/10-a", "prolog.d/20-b", "prolog.d/30-c", "task-prolog.sh", "epilog.sh")
IN_ORDER = ["prolog.d/30-c", "prolog.d/20-b", "prolog.d/10-a", "task-prolog.sh", "epilog.sh"]


class OwnHooks(Lab):
    def _set_up(self):
        (self.folder / "prolog.d").mkdir()
        for name in SCRIPTS:
            self.add_script(name)
        return (
            f"Prolog={self.folder}/prolog.d/*\nEpilog={self.folder}/epilog.sh\n"
            f"TaskProlog={self.folder}/task-prolog.sh\nPrologFlags=Contain\n"
        )

    def add_script(self, name):
        log = f"{self.folder}/work/ran/$SLURM_JOB_ID"
        (self.folder / name).write_text(f"#!/bin/sh\necho {name} >>{log}\nprintf 'export SITE=1'\n")
        (self.folder / name).chmod(0o755)

    def ran(self, job):
        return (self.work / "ran" / job).read_text().split()

    def reconfigure(self):
        """Return the flags. slurmd reads the file some time after the controller has."""

        def counts():
            logs = (self.folder / f"slurm-log/{node}.log" for node in NODES)
            return [log.read_text().count("differs from hardware") for log in logs]

        before = counts()
        self.slurm.run("scontrol", "reconfigure", check=True)
        self.until(lambda: all(map(int.__gt__, counts(), before)), "slurmd to read slurm.conf")
        shown = self.slurm.run("scontrol", "show", "config", check=True).stdout
        return set(re.search(r"PrologFlags += (\S+)", shown)[1].split(","))


def test_all_of_the_sites_scripts_run_once_and_in_order_throughout(installation):
    def run_job():
        job, state, output = lab.batch(
            "-wn1", "--gres=gpu:1", REQUEST, script="echo $SITE", user=None
        )
        assert (state, output.split()[-1]) == ("COMPLETED", "1"), lab.slurm.logs()
        return job

    with public_folder() as folder, OwnHooks(folder, installation).running() as lab:
        (lab.work / "ran").mkdir()
        original = lab.slurm.conf.read_bytes()
        assert lab.ran(run_job()) == IN_ORDER

        for node in NODES:
            done = lab.cli("enable", "--yes", "--json", "--archive", folder / "archive", node=node)
            assert json.loads(done.stdout)["changed"] == (node == NODES[0])
        assert lab.reconfigure() == {"Alloc", "Contain", "DeferBatch"}
        lab.add_script("prolog.d/40-later")
        wanted = ["prolog.d/40-later", *IN_ORDER]
        job = run_job()
        assert lab.ran(job) == wanted
        on_login_node = lab.cli("report", "--wait", "--root", folder / "login").stdout
        assert f"Job {job} " in on_login_node

        running = lab.start("-wn1", "--gres=gpu:1", REQUEST, user=None)
        assert lab.changed()
        assert "run this again" in lab.cli("disable", "--yes").stdout
        assert (lab.slurm.conf.read_bytes(), lab.changed()) == (original, {})
        assert lab.ran(run_job()) == wanted
        assert lab.reconfigure() == {"Alloc", "Contain"}
        assert lab.finish(running) == "COMPLETED"
        assert lab.ran(running) == wanted
        assert "remove" in lab.cli("disable", "--yes").stdout
        lab.slurm.wait_idle()
        lab.assert_at_rest(*NODES)
