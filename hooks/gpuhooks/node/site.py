"""What the config says of a job and its files, fixed at the job's start."""

from __future__ import annotations

from typing import TYPE_CHECKING, Optional

from gpuhooks.hardware.device import Simulation
from gpuhooks.system.data import dataclass
from gpuhooks.system.layout import Layout

if TYPE_CHECKING:
    from gpuhooks.policy.config import Config


@dataclass
class Site:
    """The config's say on a job, fixed at its start."""

    spool: str
    log: str
    archive: Optional[str] = None
    admin_gid: Optional[int] = None
    simulation: Optional[Simulation] = None
    deadline_s: float = 10.0
    drain_unrestored: bool = False
    command_lines: bool = False
    max_processes: int = 1000
    max_bytes: int = 256 * 2**20
    orphan_check_s: float = 300.0
    gpm: bool = True
    ledger: Optional[str] = None
    textfile: Optional[str] = None
    dcgm_mapping: Optional[str] = None

    def ship_arguments(self) -> list[str]:
        gid = "" if self.admin_gid is None else str(self.admin_gid)
        return [self.log, self.archive or "", gid, self.ledger or "", self.textfile or ""]


def site_for(config: Config, layout: Layout) -> Site:
    from gpuhooks.policy.loader import admin_gid

    simulate, capture = config.simulate, config.capture
    return Site(
        spool=config.paths.spool or layout.default_spool,
        log=config.paths.log or layout.default_log,
        archive=config.paths.archive,
        admin_gid=admin_gid(config),
        simulation=(
            Simulation(layout.simulator, layout.node, simulate.gpus, simulate.minors)
            if simulate
            else None
        ),
        deadline_s=config.deadline_s,
        drain_unrestored=config.drain_unrestored,
        command_lines=capture.command_lines,
        max_processes=capture.max_processes,
        max_bytes=capture.max_bytes,
        orphan_check_s=capture.orphan_check_s,
        gpm=capture.gpm,
        ledger=config.paths.ledger,
        textfile=config.paths.textfile,
        dcgm_mapping=config.paths.dcgm_mapping,
    )
