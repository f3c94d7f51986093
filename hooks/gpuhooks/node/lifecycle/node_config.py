"""The config and the site, for work on the whole node that no hook has started."""

from __future__ import annotations

import contextlib
import os

from gpuhooks.node.control.claims import Claims
from gpuhooks.node.site import CONFIG_S, Site, is_disabled, site_for
from gpuhooks.policy import loader
from gpuhooks.policy.config import Config
from gpuhooks.system import files
from gpuhooks.system.data import replace
from gpuhooks.system.deadline import Deadline


def load(
    claims: Claims, slurm_conf: str | None, named: str | None, *, keep: bool = True
) -> loader.Loaded:
    """Unless one is named, it is the file that the hooks use, which their launchers may name.

    With `keep`, it becomes the last good config, as in a hook.
    """
    layout, patience = claims.layout, Deadline(CONFIG_S) if keep else None
    paths = [named]
    if named is None:
        paths = [claim.site.config_path for claim in claims.live()]
        with contextlib.suppress(OSError):  # no Prolog has had a config since the boot
            paths.insert(0, os.fsdecode(files.read(layout.hooks_config, 2**12)))
        if slurm_conf is None and not any(paths) and (last := loader.last_good(layout)):
            paths = [last.path]
    confs = (claim.job.slurm_conf for claim in claims.live())
    slurm_conf = slurm_conf or next(filter(None, confs), "/etc/slurm/slurm.conf")
    path = next(filter(None, paths), None)
    loaded = loader.load(layout, slurm_conf, path, patience)
    if path and not (named or loaded.config.path or loaded.error):  # the file has been moved
        loaded = loader.load(layout, slurm_conf, None, patience)
    if is_disabled(layout):  # a site's cron, or its HealthCheckProgram, may still run `recover`
        return replace(loaded, config=replace(loaded.config, mode="off"))
    return loaded


def site(claims: Claims, config: Config) -> Site:
    """With no config, go by what the claims and the journals remember of it."""
    configured = site_for(config, claims.layout, for_hook=True)
    if config.path:
        return configured
    for name in claims.live_ids() + claims.ended_ids():
        if claim := claims.load(name):
            return claim.site
    simulations = (journal.simulation for _, journal in claims.journals.readable())
    return replace(configured, simulation=next(simulations, None))
