"""Checks that jobs' summaries can reach the accounting database, and that they do."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from gpuhooks.admin import jobstats
from gpuhooks.admin.doctor.result import FAIL, OK, WARN, Result
from gpuhooks.node.filing.sink import SACCT, queued
from gpuhooks.policy.config import Config
from gpuhooks.records import admin_comment
from gpuhooks.slurm import admin_comments
from gpuhooks.slurm.clients import Clients
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout

_ANSWER_S = 10.0
_OVERDUE_S = 900
_TURN_OFF = "set `accounting: {sacct: false}`"


def check_sacct(conf: SlurmConf, config: Config, layout: Layout) -> Iterator[Result]:
    if not admin_comments.has_slurmdbd(conf):
        if config.sacct:
            message = "accounting.sacct is on, but slurm.conf names no slurmdbd"
            yield Result(WARN, "sacct", message, _TURN_OFF)
        return
    if not config.sacct or config.mode == "off":
        why = "the mode is off" if config.sacct else "accounting.sacct is off"
        yield Result(OK, "sacct", f"jobs get no summary there, since {why}")
        return
    clients = Clients(conf.path, _ANSWER_S)
    try:
        library = admin_comments.library_instead_of_sacctmgr(clients)
        rows = admin_comments.read(clients, ("-a", "-S", "now-1day", "-N", layout.node))
    except Failure as error:
        fix = f"let this node's sacct and sacctmgr reach slurmdbd, or {_TURN_OFF}"
        yield Result(FAIL, "sacct", f"summaries can't be stored: {error}", fix)
        return
    ours = sum(bool(admin_comment.ours(found.comment)) for found in rows)
    others = sum(bool(found.comment) for found in rows) - ours
    message = f"{ours:,} of this node's jobs of the last day have our summary"
    if library:
        message += f"; sacctmgr 22.05 would turn it to lower case, so {library} stores it"
    yield Result(OK, "sacct", message)
    if sign := jobstats.sign_in_files(conf) or jobstats.sign_in_rows(rows):
        message = f"Jobstats seems to run here, and would take our figures for its own: {sign}"
        yield Result(WARN, "sacct", message, _TURN_OFF)
    elif others:
        message = f"{others:,} have an AdminComment of the site's own, and so get no summary"
        yield Result(WARN, "sacct", message, "keep the site's notes in SystemComment instead")
    if os.access(layout.lib, os.R_OK) and (late := sum(map(_is_overdue, queued(layout, SACCT)))):
        fix = "look for sacct_failed in the node's log, then run `gpuhooks recover`"
        yield Result(WARN, "sacct", f"{late:,} summaries have waited for over 15 minutes", fix)


def _is_overdue(entry: str) -> bool:
    try:
        return time.time() - os.lstat(entry).st_mtime > _OVERDUE_S
    except FileNotFoundError:
        return False
