"""Checks that the hooks can tell which GPUs Slurm's numbers stand for."""

from __future__ import annotations

import os
from collections.abc import Iterator

from gpuhooks.admin.doctor.result import FAIL, OK, WARN, Result
from gpuhooks.admin.doctor.slurm import is_at_least
from gpuhooks.hardware.device import Inventory
from gpuhooks.hardware.device_files import gpu_minor
from gpuhooks.hardware.vendors import vendor_of
from gpuhooks.slurm import mapping
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.slurm.conf_file import MIB, read_lines
from gpuhooks.slurm.gres import read_gres
from gpuhooks.system.errors import Failure


def check_mapping(conf: SlurmConf, node: str, inventory: Inventory) -> Iterator[Result]:
    fix = "make gres.conf and the node's Gres= agree with `gpuhooks devices`, then restart slurmd"
    try:
        if inventory.vendor == "nvidia" and _only_slurmd_knows(conf, node):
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
            index = "NVML index" if inventory.vendor == "nvidia" else "index"
            numbers = f"minor {slot.gpu.minor}, {index} {slot.gpu.nvml_index}"
            yield Result(OK, "gres.conf", f"Slurm's GPU {slot.position} is {slot.uuid} ({numbers})")
    if not slots:
        yield Result(FAIL, "gres.conf", f"Slurm gives {node} no GPUs", fix)
    elif inventory.vendor == "amd":
        yield from _check_rocm_order(conf, slots)


def _check_rocm_order(conf: SlurmConf, slots: list[mapping.Slot]) -> Iterator[Result]:
    """Without a device cgroup, Slurm hands ROCm its own numbers, which may be other GPUs'."""
    astray = next((s for s in slots if s.gpu and s.gpu.runtime_index != s.position), None)
    if astray and astray.gpu and not _constrains_devices(conf):
        message = (
            f"Slurm's GPU {astray.position} is ROCm's GPU {astray.gpu.runtime_index}, so a job "
            "may compute on a GPU that is not the one that it is given, and recorded on"
        )
        fix = "use task/cgroup with ConstrainDevices=yes, or list each File in ROCm's order"
        yield Result(WARN, "gres.conf", message, fix)


def _constrains_devices(conf: SlurmConf) -> bool:
    path = os.path.join(os.path.dirname(conf.path), "cgroup.conf")
    try:
        lines = read_lines(path, MIB, conf.get("ClusterName"))
        said = dict(pair for line in lines for pair in line.pairs()).get("constraindevices", "")
    except Failure:  # there is none
        return False
    return "cgroup" in (conf.get("TaskPlugin") or "") and said.lower() in ("yes", "true", "1")


def has_amd_gpus(conf: SlurmConf | None, node: str) -> bool:
    """By the driver, or else by gres.conf, since the driver may be what is missing."""
    if vendor_of(None) == "amd":
        return True
    try:
        gres = read_gres(conf, node) if conf else None
    except Failure:  # the check of the mapping reports it
        return False
    files = [file for device in gres.devices for file in device.files] if gres else []
    if any(gpu_minor(file) is not None for file in files):
        return False
    return bool(gres and gres.autodetect == "rsmi") or any(gpu_minor(f, "amd") for f in files)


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
