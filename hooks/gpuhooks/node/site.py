"""What the config says of a job and its files, fixed at the job's start."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from gpuhooks.hardware.device import Simulation
from gpuhooks.policy.health import Health
from gpuhooks.system import files
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import Call, Deadline, TimedOut
from gpuhooks.system.layout import Layout

if TYPE_CHECKING:
    from gpuhooks.policy.config import Config

CONFIG_S = 3.0  # then its mount is taken to hang, and the last good config stands in
_LOOK_UP_S = 1.0  # after that, the last gid that was found stands in


@dataclass
class Site:
    spool: str
    log: str
    archive: str | None = None
    admin_gid: int | None = None
    simulation: Simulation | None = None
    deadline_s: float = 60.0
    command_lines: bool = False
    max_processes: int = 1000
    max_bytes: int = 256 * 2**20
    orphan_check_s: float = 300.0
    gpm: bool = True
    ledger: str | None = None
    textfile: str | None = None
    dcgm_mapping: str | None = None
    admins_unknown: bool = False  # there is no config to be had, or its group's gid is not
    admin_gid_is_fresh: bool = True  # else it is the last one that a look-up found
    slurm_conf: str | None = None  # where a hook or `recover` knew it
    health: Health = field(default_factory=Health)
    config_path: str | None = None  # of the node's own config, and never of a draft
    config_crc32: int | None = None
    sacct: bool = False
    host_energy: bool = True
    acpi_meter: str | None = None  # with_gpus | without_gpus, if the site vouches for this node's
    simulated_meter: str | None = None

    @property
    def exports(self) -> bool:
        return bool(self.textfile or self.dcgm_mapping)

    def readers(self, uid: int) -> files.Readers:
        return files.Readers(uid, self.admin_gid, self.admins_unknown)


def site_for(config: Config, layout: Layout, *, for_hook: bool = False) -> Site:
    simulate, capture = config.simulate, config.capture
    gid = found = admin_gid(config)
    if for_hook and config.admin_group:
        gid = _remembered_gid(layout, config.admin_group, gid)
    return Site(
        spool=config.paths.spool or layout.default_spool,
        log=config.paths.log or layout.default_log,
        archive=config.paths.archive,
        admin_gid=gid,
        admin_gid_is_fresh=found is not None,
        admins_unknown=gid is None and (config.admin_group is not None or config.path is None),
        simulation=simulate.at(layout.simulator, layout.node) if simulate else None,
        deadline_s=config.deadline_s,
        command_lines=capture.command_lines,
        max_processes=capture.max_processes,
        max_bytes=capture.max_bytes,
        orphan_check_s=capture.orphan_check_s,
        gpm=capture.gpm,
        ledger=config.paths.ledger,
        textfile=config.paths.textfile,
        dcgm_mapping=config.paths.dcgm_mapping,
        health=config.health,
        config_path=config.path if for_hook else None,
        config_crc32=config.crc32,
        sacct=config.sacct,
        host_energy=config.host_energy.enabled,
        acpi_meter=config.host_energy.acpi_meter_of(layout.node),
        simulated_meter=simulate.meter if simulate else None,
    )


def config_now(layout: Layout, site: Site) -> Config:
    """The node's config as it is at this moment, for whoever is about to act on a job or a node.

    It never raises or hangs: the last good config stands in.
    """
    from gpuhooks.policy import loader  # an Epilog mostly does without

    path = site.config_path
    if path is None and (last := loader.last_good(layout)):
        path = last.path
    slurm_conf = site.slurm_conf or "/etc/slurm/slurm.conf"
    return loader.load(layout, slurm_conf, path, Deadline(CONFIG_S)).config


def is_disabled(layout: Layout) -> bool:
    """Whether the hooks were taken out of Slurm here, and neither `enable` nor a Prolog has run."""
    return os.path.lexists(layout.disabled)


def admin_gid(config: Config) -> int | None:
    """None also if the directory service is slow, or is down and so knows no such group."""
    if (name := config.admin_group) is None:
        return None
    if name.isdecimal():
        return int(name)

    def look_up() -> int | None:
        import grp

        try:
            return grp.getgrnam(name).gr_gid
        except KeyError:
            return None

    try:
        return Call(look_up).result(Deadline(_LOOK_UP_S))
    except TimedOut:
        return None


def _remembered_gid(layout: Layout, group: str, found: int | None) -> int | None:
    """Keep the gid that was found. If none was, return the last one that this group had."""
    last = None
    with contextlib.suppress(OSError):  # there has been no look-up yet
        gid, _, name = os.fsdecode(files.read(layout.last_admin_gid, 2**12)).partition(" ")
        last = int(gid) if name == group and gid.isdecimal() else None
    if found not in (None, last):
        with contextlib.suppress(OSError):  # on a full disk, the next Prolog tries again
            files.make_folder(layout.lib, 0o700)
            files.write(layout.last_admin_gid, f"{found} {group}")
    return last if found is None else found
