"""A simulated node that is examined through `gpuhooks health`, run in the test's own process."""

import importlib
import json
import shutil

import yaml

from gpuhooks.cli.main import main
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.node.health import seen
from gpuhooks.policy.config_file import parse_config
from gpuhooks.system.layout import Layout
from support.workers import wait_for_workers

# Else each command's child would import these anew, which is most of its time.
for name in ("simulator.library", "nvidia.backend", "nvidia.vitals", "nvidia.kernel_lines"):
    importlib.import_module(f"gpuhooks.hardware.{name}")


class Ward:
    def __init__(self, folder, monkeypatch, capsys, gpus="2xh100", **health):
        self.folder, self._capsys, self._gpus = folder, capsys, gpus
        self.layout = Layout(str(folder / "root"), "n1")
        self.layout.create()
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        monkeypatch.setenv("SLURMD_NODENAME", "n1")
        self.configure(**health)
        simulate = parse_config(str(folder / "gpuhooks.yaml")).simulate
        self.sim = Node(simulate.at(self.layout.simulator, "n1"))
        self.set_gres(count := len(self.sim.cards), f"Name=gpu File=/dev/nvidia[0-{count - 1}]")

    def configure(self, deadline="30s", **health):
        simulate = {"gpus": self._gpus, "timing": "instant"}
        config = {"version": 1, "deadline": deadline, "simulate": simulate, "health": health}
        (self.folder / "gpuhooks.yaml").write_text(yaml.safe_dump(config))
        (self.folder / "gpuhooks.yaml").chmod(0o644)

    def set_gres(self, count, gres_conf):
        (self.folder / "slurm.conf").write_text(f"GresTypes=gpu\nNodeName=n1 Gres=gpu:{count}\n")
        (self.folder / "gres.conf").write_text(f"{gres_conf}\n")

    def run(self, *argv):
        """The exit code, and what was printed."""
        return main([*map(str, argv)]), self._capsys.readouterr()

    def health(self, *options):
        status, printed = self.run("health", "--json", *options)
        found = json.loads(printed.out)
        assert status == (found["state"] == "sick")
        return found

    def found(self, *options):
        """The level of each check that fails, by the index of each GPU that has one."""
        health = self.health(*options)
        assert health["problems"] == []
        assert "unknown" not in {gpu["state"] for gpu in health["gpus"]}
        return {
            gpu["index"]: {reason["check"]: reason["level"] for reason in gpu["reasons"]}
            for gpu in health["gpus"]
            if gpu["state"] != "healthy"
        }

    def events(self):
        wait_for_workers(self.layout.events)
        log = self.folder / "root/var/log/gpuhooks/n1.log"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def reboot(self):
        self.sim.reboot()
        shutil.rmtree(self.layout.private)

    def let_pass(self, seconds):
        """Make all that has been seen of the GPUs this much older."""
        for its in seen.everyone(self.layout):
            its.at_s -= seconds
            its.contained_s = its.contained_s and its.contained_s - seconds
            its.fabric_starting_s = its.fabric_starting_s and its.fabric_starting_s - seconds
            its.xids_s = {xid: at_s - seconds for xid, at_s in its.xids_s.items()}
            for count in its.counts.values():
                count.at_s -= seconds
            seen.save(self.layout, its)
