"""Checks that the hooks can tell which GPUs Slurm's numbers stand for."""

from __future__ import annotations

import os
from collections.abc import Iterator

from gpuhooks.admin.doctor.result import FAIL, OK, Result
from gpuhooks.admin.doctor.slurm import is_at_least
from gpuhooks.hardware.device import Inventory
from gpuhooks.slurm import mapping
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.slurm.conf_file import MIB, read_lines
from gpuhooks.slurm.gres import read_gres
from gpuhooks.system.errors import Failure


def check_mapping(conf: SlurmConf, node: str, inventory: Inventory) -> Iterator[Result]:
    fix = "make gres.conf and the node's Gres= agree with `gpuhooks devices`, then restart slurmd"
    try:
        if _only_slurmd_knows(conf, node):
            message = "slurmd finds the GPUs itself, and gives the hooks their UUIDs"
            yield Result(OK, "gres.conf", message)
            return
        slots = mapping.node_slots(conf.path, node, inventory)
    except Failure as error:
        yield Result(FAIL, "gres.conf", str(error), fix)
        return
    for slot in slots:
        if slot.doubt:
            yield Result(FAIL, "gres.conf", f"Slurm's GPU {slot.position}: {slot.doubt}", fix)
        elif slot.gpu:
            numbers = f"minor {slot.gpu.minor}, NVML index {slot.gpu.nvml_index}"
            yield Result(OK, "gres.conf", f"Slurm's GPU {slot.position} is {slot.uuid} ({numbers})")
    if not slots:
        yield Result(FAIL, "gres.conf", f"Slurm gives {node} no GPUs", fix)


def _only_slurmd_knows(conf: SlurmConf, node: str) -> bool:
    """Whether the files leave the order open, on a Slurm whose UUIDs make up for that."""
    gres = read_gres(conf, node)
    is_dynamic = gres.counts is None
    if gres.autodetect == "full" or (is_dynamic and gres.autodetect in ("nvml", "nvidia")):
        return is_at_least(conf, "25.11")
    if not is_dynamic or gres.autodetect or gres.devices:
        return False
    exists = os.path.exists(gres.path)
    lines = read_lines(gres.path, MIB, conf.get("ClusterName")) if exists else []
    is_off = any(dict(line.pairs()).get("autodetect", "").lower() == "off" for line in lines)
    return not is_off and is_at_least(conf, "26.05")
