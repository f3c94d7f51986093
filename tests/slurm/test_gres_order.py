"""The order of slurmd's gpu list. Each case is checked against us, and against a real slurmd."""

import os
import re
import subprocess
from typing import NamedTuple

import pytest

from gpuhooks.hardware.device import Gpu, Inventory, MigDevice
from gpuhooks.slurm import hostlist
from gpuhooks.slurm.mapping import node_slots

A100, V100 = "NVIDIA A100-SXM4-40GB", "Tesla V100-SXM2-16GB"
# Models and minor numbers, in NVML's order.
FOUR = ((A100, 2), (A100, 10), (A100, 0), (A100, 1))
MIXED = ((V100, 3), (A100, 1), (V100, 0), (A100, 2))
MI250X = "AMD Instinct MI250X"
DIES = ((MI250X, 136), (MI250X, 137), (MI250X, 128), (MI250X, 130))  # in PCI order
# The compute instances' caps on the sliced GPU, minor 0, by GPU instance in NVML's order.
SLICES = {2: 22, 1: 13}


class Case(NamedTuple):
    gres: str
    gres_conf: str  # @ is the folder of device files
    order: str  # minors, and the caps of slices
    gpus: tuple = FOUR
    sliced: bool = False
    order_in_22_05: str = ""


CASES = {
    "range": Case("gpu:3", "Name=gpu File=@nvidia[0-2]", "0 1 2"),
    "gaps": Case("gpu:3", "Name=gpu File=@nvidia[0,2,10]", "0 2 10"),
    "unsorted range": Case("gpu:3", "Name=gpu File=@nvidia[10,0-1]", "10 0 1"),
    "unsorted lines": Case("gpu:2", "Name=gpu File=@nvidia2\nName=gpu File=@nvidia1", "2 1"),
    "cut to the count": Case("gpu:2", "Name=gpu File=@nvidia[2,1,0]", "2 1"),
    "links do not sort": Case(
        "gpu:2", "Name=gpu File=@nvidia0 Links=0,-1\nName=gpu File=@nvidia1 Links=-1,0", "0 1"
    ),
    "letter case": Case("gpu:a100:2", "nodename=n1 NAME=gpu tYpE=A100 FILE=@nvidia[1,0]", "1 0"),
    "host lists": Case(
        "gpu:2",
        "NodeName=n[01-02] Name=gpu File=@nvidia0\nNodeName=m1,n[0-3] Name=gpu File=@nvidia[1-2]",
        "1 2",
    ),
    "lines for all nodes first": Case(
        "gpu:2", "NodeName=n1 Name=gpu File=@nvidia0\nName=gpu File=@nvidia1", "1 0"
    ),
    "include": Case(
        "gpu:3", "Name=gpu File=@nvidia2\nInclude ten\nName=gpu File=@nvidia0", "2 10 0"
    ),
    "types in slurm.conf's order": Case(
        "gpu:b:1,gpu:a:2,gpu:b:1",
        "Name=gpu Type=a File=@nvidia[0-1]\nName=gpu Type=b File=@nvidia[2,10]",
        "2 10 0 1",
    ),
    "types only in gres.conf": Case(
        "gpu:3",
        "Name=gpu Type=b File=@nvidia2\nName=gpu Type=a File=@nvidia0\n"
        "Name=gpu Type=b File=@nvidia1",
        "2 0 1",
    ),
    "multiple files": Case(
        "gpu:2", "Name=gpu MultipleFiles=@nvidia1,@renderD128\nName=gpu File=@nvidia0", "1 0"
    ),
    "slices by their files": Case(
        "gpu:3",
        "Name=gpu MultipleFiles=@nvidia0,@nvidia-caps/nvidia-cap[21-22]\nName=gpu File=@nvidia1\n"
        "Name=gpu MultipleFiles=@nvidia0,@nvidia-caps/nvidia-cap12,@nvidia-caps/nvidia-cap13",
        "cap22 1 cap13",
        sliced=True,
    ),
    "shards on some": Case(
        "gpu:3,shard:4",
        "Name=shard Count=4 File=@nvidia[0-1]\nName=gpu File=@nvidia[2,1,0]",
        "2 1 0",
    ),
    "mps on some": Case(
        "gpu:3,mps:100", "Name=gpu File=@nvidia[2,1,0]\nName=mps Count=100 File=@nvidia0", "2 1 0"
    ),
    "mps on all": Case("gpu:2,mps:200", "Name=gpu File=@nvidia[1,0]\nName=mps Count=200", "1 0"),
    "nvml": Case("gpu:4", "AutoDetect=nvml", "2 10 0 1"),
    "nvidia": Case("gpu:4", "AutoDetect=nvidia", "0 1 2 10"),
    "nvml takes the low minors": Case("gpu:3", "AutoDetect=nvml", "2 0 1"),
    "nvml reorders files": Case(
        "gpu:3", "AutoDetect=nvml\nName=gpu File=@nvidia[0,1,10]", "10 0 1"
    ),
    "nvml with a type": Case("gpu:A100:4", "AutoDetect=nvml\nName=gpu Type=A100", "2 10 0 1"),
    "nvml with two types": Case("gpu:a100:2,gpu:v100:2", "AutoDetect=nvml", "3 1 0 2", MIXED),
    "nvml with one of two types": Case("gpu:v100:2", "AutoDetect=nvml", "3 0", MIXED),
    "nvml with a type that it does not find": Case(
        "gpu:big:4", "AutoDetect=nvml\nName=gpu Type=big File=@nvidia[10,2,1,0]", "0 1 2 10"
    ),
    "nvml gives the type to other files": Case(
        "gpu:a100:3", "AutoDetect=nvml\nName=gpu Type=a100 File=@nvidia[1,2,10]", "2 1 10"
    ),
    "nvml with shards": Case("gpu:4,shard:8", "AutoDetect=nvml", "2 10 0 1"),
    "nvml with slices": Case(
        "gpu:a100-sxm4:3,gpu:3g.20gb:2",
        "AutoDetect=nvml",
        "2 10 1 cap13 cap22",
        sliced=True,
        order_in_22_05="cap22 2 cap13 10 1",
    ),
    "render nodes": Case("gpu:3", "Name=gpu File=@renderD[137,128,130]", "137 128 130", DIES),
    "rsmi": Case("gpu:4", "AutoDetect=rsmi", "136 137 128 130", DIES),
    "rsmi with a type": Case("gpu:mi250x:4", "AutoDetect=rsmi", "136 137 128 130", DIES),
    "rsmi takes the low minors": Case("gpu:3", "AutoDetect=rsmi", "136 128 130", DIES),
    "rsmi reorders files": Case(
        "gpu:3", "AutoDetect=rsmi\nName=gpu File=@renderD[128,130,137]", "137 128 130", DIES
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


def write_site(folder, case):
    offered = dict.fromkeys(item.partition(":")[0] for item in case.gres.split(","))
    (folder / "slurm.conf").write_text(
        "ClusterName=lab\nSlurmctldHost=localhost(127.0.0.1)\nSlurmUser=root\n"
        "AuthType=auth/none\nCredType=cred/none\n"
        "SlurmdParameters=config_overrides\nSelectType=select/cons_tres\n"
        "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\n"
        f"SlurmdSpoolDir={folder}/spool\nGresTypes={','.join(offered)}\n"
        f"NodeName=DEFAULT Gres={case.gres}\nNodeName=n1 NodeHostname=localhost CPUs=1\n"
    )
    (folder / "gres.conf").write_text(case.gres_conf.replace("@", f"{folder}/") + "\n")
    (folder / "ten").write_text(f"Name=gpu File={folder}/nvidia10\n")


def inventory(case):
    if case.gpus is DIES:
        dies = [
            Gpu(i, minor, f"GPU-{minor}", "", name, device_file=f"/dev/dri/renderD{minor}")
            for i, (name, minor) in enumerate(DIES)
        ]
        return Inventory(dies, vendor="amd")
    slices = [MigDevice(f"MIG-cap{cap}", "3g.20gb", gi, 0) for gi, cap in SLICES.items()]
    return Inventory(
        [
            Gpu(
                i, minor, f"GPU-{minor}", "", name, mig_devices=slices * (case.sliced and not minor)
            )
            for i, (name, minor) in enumerate(case.gpus)
        ]
    )


@each_case
def test_we_rebuild_the_order(tmp_path, case):
    write_site(tmp_path, case)

    def order(env):
        slots = node_slots(str(tmp_path / "slurm.conf"), "n1", inventory(case), env)
        assert [slot.position for slot in slots] == list(range(len(slots)))
        return " ".join(slot.uuid[4:] for slot in slots)

    assert order({"SLURM_JOB_START_TIME": "1"}) == case.order
    assert order({}) == (case.order_in_22_05 or case.order)


def write_fake_gpus(folder, case, slices_have_links):
    """What slurmd's plugin would report. slurmd reads this file in its place."""

    def links(index):
        return ",".join("-1" if i == index else "0" for i in range(len(case.gpus)))

    rows = []
    for index, (name, minor) in enumerate(case.gpus):
        name, file = name.lower().replace(" ", "_"), f"{folder}/nvidia{minor}"
        if case.gpus is DIES:
            rows.append((name, links(index), f"{folder}/renderD{minor}"))
        elif case.sliced and minor == 0:
            for place, cap in enumerate(SLICES.values()):
                files = f"{file},{folder}/nvidia-caps/nvidia-cap[{cap - 1}-{cap}]"
                rows.append(("nvidia_a100_3g.20gb", slices_have_links and links(place), files))
        else:
            rows.append((name, "=nvml" in case.gres_conf and links(index), file))
    (folder / "fake_gpus.conf").write_text(
        "".join(f"{name}|1|0|{link or '(null)'}|{files}\n" for name, link, files in rows)
    )


def slurmd_orders(folder):
    """The list of each GRES that `slurmd -G` prints."""
    # Even -G loads a cgroup plugin, and the one for v2 would set up a scope on this host.
    (folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}\n")
    (folder / "nvidia-caps").mkdir()
    names = [f"nvidia{minor}" for minor in (0, 1, 2, 3, 10)]
    names += [f"renderD{minor}" for _, minor in DIES]
    for name in names + [f"nvidia-caps/nvidia-cap{n}" for n in (12, 13, 21, 22)]:
        (folder / name).touch()
    output = subprocess.run(
        ["slurmd", "-G", "-N", "n1"],
        env={**os.environ, "SLURM_CONF": str(folder / "slurm.conf")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=30,
    ).stdout
    print(output)
    orders = {}
    for name, count, text in re.findall(r"Gres Name=(\w+) .* Count=(\d+) .* File=(\S+)", output):
        files = [path.rpartition("/")[2] for path in hostlist.expand(text)]
        if len(files) > 1 and count == "1":  # MultipleFiles
            files = files[-1:] if "cap" in files[-1] else files[:1]
        orders.setdefault(name, []).extend(re.sub("nvidia-?|renderD", "", file) for file in files)
    return {name: " ".join(devices) for name, devices in orders.items()}


@pytest.mark.slurm
@each_case
def test_slurmd_has_that_order_for_gpus_and_their_shares(tmp_path_factory, case):
    folder = tmp_path_factory.mktemp("g")  # a line of fake_gpus.conf holds 255 characters
    write_site(folder, case)
    if "AutoDetect" in case.gres_conf:
        write_fake_gpus(folder, case, slices_have_links=False)
    offered = {item.partition(":")[0] for item in case.gres.split(",")}
    assert slurmd_orders(folder) == dict.fromkeys(offered, case.order)


@pytest.mark.slurm
def test_slurmd_mixes_slices_with_gpus_when_they_have_links_as_in_22_05(tmp_path_factory):
    folder, case = tmp_path_factory.mktemp("g"), CASES["nvml with slices"]
    write_site(folder, case)
    write_fake_gpus(folder, case, slices_have_links=True)
    assert slurmd_orders(folder) == {"gpu": case.order_in_22_05}
