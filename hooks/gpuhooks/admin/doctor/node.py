"""Runs all checks, and holds those of the config, the driver, the mapping and the folders."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from gpuhooks.admin.doctor import launchers, slurm
from gpuhooks.admin.doctor.access import closed_to_users, nearest_existing
from gpuhooks.admin.doctor.archive import check_archive
from gpuhooks.admin.doctor.containers import check_containers
from gpuhooks.admin.doctor.driver import check_driver
from gpuhooks.admin.doctor.governor import check_governor
from gpuhooks.admin.doctor.mapping import check_mapping, has_amd_gpus
from gpuhooks.admin.doctor.meter import check_meter
from gpuhooks.admin.doctor.paths import check_paths
from gpuhooks.admin.doctor.programs import check_programs
from gpuhooks.admin.doctor.result import AS_ROOT, FAIL, MAKE_TRUSTED, OK, WARN, Result
from gpuhooks.admin.doctor.rules import check_rules
from gpuhooks.admin.doctor.sacct import check_sacct
from gpuhooks.admin.doctor.units import check_units
from gpuhooks.node.capture.service import comes_up
from gpuhooks.node.control.claims import Claims
from gpuhooks.node.filing.sink import ARCHIVE, queued
from gpuhooks.node.logs import crashes
from gpuhooks.node.site import site_for
from gpuhooks.policy import loader
from gpuhooks.policy.config import Config
from gpuhooks.policy.trust import Untrusted, check_trusted
from gpuhooks.slurm.conf import SlurmConf, read_slurm_conf
from gpuhooks.system import files
from gpuhooks.system.errors import InputError
from gpuhooks.system.layout import Layout

_LOW_SPACE_BYTES = 64 * 2**20


def check_node(layout: Layout, slurm_conf: str, config_path: str | None) -> list[Result]:
    results: list[Result] = []
    try:
        conf = read_slurm_conf(slurm_conf)
        for written in launchers.our_launchers(conf, "Prolog").values():
            config_path = config_path or written.config
    except InputError as error:
        conf = None
        results.append(Result(FAIL, "slurm.conf", str(error), "set SLURM_CONF to its path"))
    config = _check_config(layout, slurm_conf, config_path, results)
    site = site_for(config, layout)
    if config.admin_group and site.admin_gid is None:
        message = (
            f"there is no group {config.admin_group}, so admins may be shut out of new records"
        )
        results.append(Result(FAIL, "config", message, "correct admin_group"))
    if conf:
        results += launchers.check_launchers(conf, layout.root)
        results += slurm.check_flags(conf, config.deadline_s, config.mode == "enforce")
        results += slurm.check_plugin(conf)
        results += check_containers(conf, layout.root, slurm.plugin_paths(conf))
        results += _check_name(conf, layout.node)
        results += check_rules(conf, config)
        results += check_programs(conf, config, layout.node)
        results += check_sacct(conf, config, layout)
    inventory = check_driver(site, results, has_amd_gpus(conf, layout.node))
    if conf and inventory:
        results += check_mapping(conf, layout.node, inventory)
        results += check_governor(conf, config, layout.node, inventory.gpus)
    if inventory:
        results += check_meter(site, inventory.gpus)
    for name, folder in (("state", layout.run), ("spool", site.spool), ("log", site.log)):
        results.append(_check_folder(name, folder))
    results += check_archive(site.archive)
    results += check_paths(config, layout.node)
    results += check_units(layout.root)
    if os.access(layout.private, os.R_OK):
        results += _check_state(layout)
    elif os.path.exists(layout.private):
        results.append(Result(WARN, "state", "claims and dirty GPUs are not checked", AS_ROOT))
    return results


def _check_config(
    layout: Layout, slurm_conf: str, named: str | None, results: list[Result]
) -> Config:
    """Return the config that the hooks go by."""
    if (path := named or loader.find_config(slurm_conf)) is None:
        fix = "to allow settings, put a gpuhooks.yaml beside slurm.conf"
        results.append(Result(WARN, "config", "there is none, so the hooks only observe", fix))
        return Config()
    if closed := closed_to_users(path, stat.S_IROTH):
        message = f"users can't read {path}, so their reports miss the archive"
        results.append(Result(WARN, "config", message, f"chmod o+rX {closed}"))
        if not os.access(path, os.R_OK):
            return Config()
    if not os.path.lexists(path):
        message = f"{path} is missing, so the hooks only observe"
        results.append(Result(FAIL, "config", message, "put it back"))
        return Config()
    loaded = loader.load(layout, slurm_conf, named)
    config = loaded.config
    if loaded.error:
        fix = MAKE_TRUSTED if isinstance(loaded.error, Untrusted) else "correct that line"
        fix += "; until then the hooks keep to the last good config"
        results.append(Result(FAIL, "config", str(loaded.error), fix))
        return config
    results.append(Result(OK, "config", f"{path}, mode {config.mode}"))
    return config


def _check_name(conf: SlurmConf, node: str) -> Iterator[Result]:
    """State is kept by node name, so under a wrong one all would look well."""
    try:
        if conf.node(node) is None:
            fix = "unless it is a dynamic node, add --node with Slurm's name for it"
            yield Result(WARN, "slurm.conf", f"it lists no node {node}", fix)
    except InputError as error:
        yield Result(FAIL, "slurm.conf", str(error), "correct that line")


def _check_folder(name: str, folder: str) -> Result:
    nearest = nearest_existing(folder)
    try:
        if not (nearest != os.path.normpath(folder) and os.stat(nearest).st_mode & stat.S_ISVTX):
            check_trusted(nearest)
    except InputError as error:
        return Result(FAIL, name, str(error), MAKE_TRUSTED)
    if not os.path.isdir(nearest):
        return Result(FAIL, name, f"{nearest} is not a folder", "move it away")
    space = os.statvfs(nearest)
    if space.f_flag & os.ST_RDONLY:
        return Result(FAIL, name, f"{folder} is read-only", "mount it for writing")
    if space.f_bavail * space.f_frsize < _LOW_SPACE_BYTES:
        return Result(FAIL, name, f"{folder} is nearly full", "make room; see `gpuhooks prune`")
    if name != "log" and (closed := closed_to_users(nearest)):
        return Result(FAIL, name, f"users can't reach {folder}", f"chmod o+rx {closed}")
    if name != "log" and not files.has_acls(nearest):
        message = f"{folder} has no POSIX ACLs, so users own their files there, and can fill it"
        return Result(WARN, name, message, "use a file system that has them, such as xfs or tmpfs")
    return Result(OK, name, folder)


def _check_state(layout: Layout) -> Iterator[Result]:
    claims, fix = Claims(layout), "run `gpuhooks recover`"
    for uuid in claims.journals.dirty():
        yield Result(FAIL, "state", f"{uuid} is dirty", fix)
    refused = [
        *map(claims.problem, claims.live_ids()),
        *map(claims.journals.problem, claims.journals.journalled()),
    ]
    for problem in filter(None, refused):
        yield Result(FAIL, "state", problem, "its job's Epilog will put the GPUs back without it")
    if recent := crashes.load(layout).recent():
        message = f"gpuhooks has crashed in the last 24 hours: {recent[-1].error}"
        yield Result(WARN, "state", message, "see `gpuhooks status`")
    if any(claim.sampled for claim in claims.live()) and not comes_up(layout):
        yield Result(FAIL, "state", "jobs are running, but the sampler is not", fix)
    if waiting := len(queued(layout, ARCHIVE)):
        fix = "look for archive_failed in the node's log, then run `gpuhooks recover`"
        yield Result(WARN, "archive", f"{waiting} records are not archived yet", fix)
