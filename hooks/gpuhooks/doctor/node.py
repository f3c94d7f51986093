"""Runs all checks, and holds those of the config, the driver, the mapping and the folders."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from gpuhooks.control.claims import Claims, Site
from gpuhooks.deadline import Call, Deadline
from gpuhooks.doctor import hooks
from gpuhooks.doctor.result import FAIL, OK, WARN, Result
from gpuhooks.entry import site_config
from gpuhooks.errors import Failure, InputError
from gpuhooks.gpu.device import Inventory
from gpuhooks.gpu.driver import Driver
from gpuhooks.layout import Layout
from gpuhooks.policy.config import Config, parse_config
from gpuhooks.records import store
from gpuhooks.slurm import mapping
from gpuhooks.slurm.conf import read_slurm_conf

_LOW_SPACE_BYTES = 64 * 2**20


def check_node(layout: Layout, slurm_conf: str, config_path: str | None) -> list[Result]:
    results: list[Result] = []
    try:
        conf = read_slurm_conf(slurm_conf)
        for settings in hooks.our_launchers(conf, "Prolog").values():
            config_path = config_path or settings["config"]
    except InputError as error:
        conf = None
        results.append(Result(FAIL, "slurm.conf", str(error), "set SLURM_CONF to its path"))
    config = _check_config(config_path or site_config.find_config(slurm_conf), results)
    site = site_config.site_for(config, layout)
    if config.admin_group and site.admin_gid is None:
        message = f"there is no group {config.admin_group}, so only root can read all records"
        results.append(Result(FAIL, "config", message, "correct admin_group"))
    if conf:
        results += hooks.check_launchers(conf, layout.root)
        results += hooks.check_flags(conf, config.deadline_s, config.mode == "enforce")
        results += hooks.check_plugin(conf)
    inventory = _check_driver(site, results)
    if conf and inventory:
        results += _check_mapping(slurm_conf, layout.node, inventory)
    for name, folder in (("state", layout.run), ("spool", site.spool), ("log", site.log)):
        results.append(_check_folder(name, folder))
    results.append(_check_archive(site.archive))
    if os.access(layout.private, os.R_OK):
        results += _check_state(layout)
    return results


def _check_config(path: str | None, results: list[Result]) -> Config:
    if path is None:
        fix = "to allow settings, put a gpuhooks.yaml beside slurm.conf"
        results.append(Result(WARN, "config", "there is none, so the hooks only observe", fix))
        return Config()
    try:
        config = parse_config(path, site_config.read_trusted)
    except InputError as error:
        untrusted = "is not trusted" in str(error)
        fix = "chown root and chmod go-w that path" if untrusted else "correct that line"
        fix += "; until then the hooks keep to the last good config"
        results.append(Result(FAIL, "config", str(error), fix))
        return Config()
    results.append(Result(OK, "config", f"{path}, mode {config.mode}"))
    if config.matches_qos:
        message = "a rule matches on qos, which Slurm passes to hooks only from 26.05"
        results.append(
            Result(WARN, "config", message, "before that, match on partition or account")
        )
    return config


def _check_driver(site: Site, results: list[Result]) -> Inventory | None:
    try:
        inventory = Driver(site.simulation).inventory(Deadline(site.deadline_s))
    except (Failure, OSError) as error:
        fix = "install or reload the NVIDIA driver, until nvidia-smi works"
        results.append(Result(FAIL, "driver", str(error), fix))
        return None
    for index, why in inventory.unreadable.items():
        fix = "look for an Xid in dmesg; drain the node, and reset the GPU or reboot"
        results.append(Result(FAIL, "driver", f"GPU {index} can't be read: {why}", fix))
    if site.simulation:
        message = f"{len(inventory.gpus)} SIMULATED GPUs"
        results.append(Result(WARN, "driver", message, "for real ones, remove `simulate`"))
    else:
        results.append(Result(OK, "driver", f"{len(inventory.gpus)} GPUs"))
    return inventory


def _check_mapping(slurm_conf: str, node: str, inventory: Inventory) -> Iterator[Result]:
    fix = "make gres.conf and the node's Gres= agree with `gpuhooks devices`, then restart slurmd"
    try:
        slots = mapping.node_slots(slurm_conf, node, inventory)
    except Failure as error:
        yield Result(FAIL, "gres.conf", str(error), f"{fix}; if {node} is not its name, add --node")
        return
    for slot in slots:
        if slot.doubt:
            yield Result(FAIL, "gres.conf", f"Slurm's GPU {slot.position}: {slot.doubt}", fix)
        elif slot.gpu:
            numbers = f"minor {slot.gpu.minor}, NVML index {slot.gpu.nvml_index}"
            yield Result(OK, "gres.conf", f"Slurm's GPU {slot.position} is {slot.uuid} ({numbers})")
    if not slots:
        yield Result(FAIL, "gres.conf", f"Slurm gives {node} no GPUs", fix)


def _check_folder(name: str, folder: str) -> Result:
    nearest = folder
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    try:
        if not (nearest != folder and os.stat(nearest).st_mode & stat.S_ISVTX):
            site_config.check_trusted(nearest)
    except InputError as error:
        return Result(FAIL, name, str(error), "chown root and chmod go-w that path")
    space = os.statvfs(nearest)
    if space.f_flag & os.ST_RDONLY:
        return Result(FAIL, name, f"{folder} is read-only", "mount it for writing")
    if space.f_bavail * space.f_frsize < _LOW_SPACE_BYTES:
        return Result(FAIL, name, f"{folder} is nearly full", "make room; see `gpuhooks prune`")
    if name != "log" and (closed := hooks.unreachable_by_users(nearest)):
        return Result(FAIL, name, f"users can't reach {folder}", f"chmod o+rx {closed}")
    return Result(OK, name, folder)


def _check_archive(archive: str | None) -> Result:
    if archive is None:
        fix = "set paths.archive to a shared folder"
        return Result(WARN, "archive", "there is none, so records stay on their nodes", fix)
    make = f"install -d -m 1777 {archive}"
    try:
        mode = Call(lambda: os.stat(archive).st_mode).result(Deadline(5), archive)
    except Failure as error:
        return Result(FAIL, "archive", str(error), "repair the mount; records wait in the spool")
    except OSError as error:
        return Result(FAIL, "archive", f"{archive}: {error.strerror}", make)
    if mode & 0o002 and not mode & stat.S_ISVTX:
        return Result(FAIL, "archive", "users can remove each other's records", make)
    if not mode & 0o002:
        fix = f"{make}, or make a folder in it for each uid, owned by that user"
        return Result(WARN, "archive", "users can't make their folders there", fix)
    return Result(OK, "archive", archive)


def _check_state(layout: Layout) -> Iterator[Result]:
    for uuid in Claims(layout).journals.dirty():
        yield Result(FAIL, "state", f"{uuid} is dirty", "run `gpuhooks recover`")
    if waiting := len(store.Index(layout.outbox).entries()):
        fix = "look for archive_failed in the node's log, then run `gpuhooks recover`"
        yield Result(WARN, "archive", f"{waiting} records are not archived yet", fix)
