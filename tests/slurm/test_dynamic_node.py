"""A node that is in no file, as `slurmd -Z` makes one: the Prolog gets UUIDs, and tasks numbers."""

import json
import re

import pytest

from support.cluster import Cluster, public_folder
from support.mps import exports
from support.site import ALLOW, MINORS
from support.slurm_site import Lab

ODD = {"odd": [{"devices": [MINORS.index(1), MINORS.index(3)]}]}
HIDE_ODD = [{"match": {"devices": "odd"}, "hide": True}, {"match": {}, "allow": ALLOW}]
# With no gres.conf to say otherwise, the hooks look for the device files in /dev.
OWN_DEV = """\
mount -t tmpfs -o mode=755 test /mnt
cp -a /dev/null /dev/zero /dev/urandom "$0"/nvidia? /mnt
mkdir /mnt/shm
mount --rbind /dev/shm /mnt/shm
mount --move /mnt /dev
exec "$@"
"""


class DynamicCluster(Cluster):
    def _configure(self, *args):
        super()._configure(*args)
        text = self.conf.read_text()
        self._entries = dict(re.findall(r"(?m)^NodeName=(n\d) (.*)", text))
        self._write("slurm.conf", re.sub(r"(?m)^NodeName=.*", "", text) + "MaxNodeCount=4")
        (self.folder / "gres.conf").unlink()

    def _start_slurmd(self, node):
        entry = f"{self._entries[node]} CPUs=16"
        slurmd = ["slurmd", "-D", "-Z", "-N", node, "--conf", entry]
        self._spawn(node, ["unshare", "-m", "sh", "-ec", OWN_DEV, f"{self.folder}/dev", *slurmd])


@pytest.mark.slurm
@pytest.mark.parametrize("confined", [True, False])
def test_each_task_is_shown_its_own_gpus_under_a_real_slurmd(installation, confined):
    with public_folder() as folder:
        lab = Lab(folder, installation)
        lab.slurm = DynamicCluster(folder, lab.conf_lines, cgroups=confined)
        if lab.slurm.version < (26, 5):
            pytest.skip("slurmd finds a dynamic node's GPUs by itself from 26.05")
        detected = [f"h100|16|0-15|(null)|/dev/nvidia{n}|{lab.uuid(n)}" for n in range(4)]
        (folder / "fake_gpus.conf").write_text("".join(f"{x}|nvidia_gpu_env\n" for x in detected))
        with lab.running(), lab.for_one_test():
            lab.write_command("show", 'echo "$SLURM_PROCID:$CUDA_VISIBLE_DEVICES"')
            lab.start("-wn1", "--gres=gpu:1")
            for how, kept in (("hide", [2]), ("gpu-filter", [1, 3])):
                lab.configure(filters=ODD, **({"rules": HIDE_ODD} if how == "hide" else {}))
                options = ("-wn1", "-n3", "--gpus-per-task=1", f"--comment={how}=odd")
                _, state, output = lab.batch(*options, script="./show; srun ./show | sort")
                shown = [lab.uuid(minor) if minor in kept else "" for minor in (1, 2, 3)]
                assert (state, re.findall(r"(?m)^\d:(.*)", output)) == (
                    "COMPLETED",
                    [",".join(filter(None, shown)), *shown],
                ), output
            found = json.loads(lab.cli("doctor", "--json", check=False).stdout)
            assert [r["level"] for r in found if r["check"] == "gres.conf"] == ["ok"]


@pytest.fixture
def node(node):
    (node.folder / "slurm.conf").write_text(f"{node.conf_lines}GresTypes=gpu\n")
    (node.folder / "gres.conf").unlink()
    return node


@pytest.mark.parametrize("gres_conf", [None, "AutoDetect=nvml"])
def test_a_tasks_numbers_are_read_by_the_prologs_pairs(node, gres_conf):
    if gres_conf:
        (node.folder / "gres.conf").write_text(gres_conf)
    node.configure(filters=ODD, rules=HIDE_ODD)
    first, hidden, last = (node.sim().uuids[index] for index in (1, 2, 0))
    node.prolog(7, "1,2,3", CUDA_VISIBLE_DEVICES=f"{first},{hidden},{last}")

    def shown(names, of_step=None):
        step = {"SLURM_STEP_ID": 0, "SLURM_STEP_GPUS": of_step} if of_step else {}
        output = node.task_prolog(7, "1,2,3", CUDA_VISIBLE_DEVICES=names, **step)
        return exports(output)["CUDA_VISIBLE_DEVICES"]

    assert shown("1,2,3") == shown("0,1,2") == f"{first},{last}"  # the second is in a cgroup
    assert shown("2,3", "2,3") == shown("0,1", "2,3") == shown(last, "3") == last
    assert shown("0", "2") == ""


@pytest.mark.parametrize(
    ("release", "gres_conf", "level"),
    [
        ("26.05", None, "ok"),
        ("25.11", None, "fail"),
        ("26.05", "AutoDetect=off", "fail"),
        ("25.11", "AutoDetect=nvml", "ok"),
        ("25.05", "AutoDetect=nvml", "fail"),
    ],
)
def test_doctor_knows_which_releases_name_the_gpus(node, release, gres_conf, level):
    if gres_conf:
        (node.folder / "gres.conf").write_text(gres_conf)
    (node.folder / "slurmd").write_text(f"#!/bin/sh\necho slurm {release}.1\n")
    (node.folder / "slurmd").chmod(0o755)
    done = node.cli("doctor", "--json", env={"PATH": str(node.folder)}, check=False)
    assert min(r["level"] for r in json.loads(done.stdout) if r["check"] == "gres.conf") == level
