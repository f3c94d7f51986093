"""Signs that Jobstats runs here. It owns the AdminComment, and trusts any summary that it finds."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterable

from gpuhooks.admin.conf_edit import hook_lines
from gpuhooks.admin.launchers import settings_of
from gpuhooks.records import admin_comment
from gpuhooks.slurm.admin_comments import Commented
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.system import files

_MAX_SCRIPT_BYTES = 2**20
# Its scripts for the controller and the nodes, by the names under which its manual installs them.
_SCRIPTS = ("slurmctldepilog.sh", "gpustats_helper.sh", "jobstats_mail.sh")


def sign_in_files(conf: SlurmConf) -> str | None:
    if program := shutil.which("jobstats"):
        return f"there is {program}"
    for key in ("EpilogSlurmctld", "Prolog", "MailProg"):
        named = conf.all(key)
        named += [path for ours in map(settings_of, named) if ours for path in ours.chained]
        for script in (path for value in named for path in hook_lines.scripts_of(value, "prolog")):
            if os.path.basename(script) in _SCRIPTS or _runs_jobstats(script):
                return f"{key} runs {script}"
    return None


def _runs_jobstats(script: str) -> bool:
    with contextlib.suppress(OSError):  # a node may lack the controller's scripts
        text = files.read(os.path.realpath(script), _MAX_SCRIPT_BYTES)
        return settings_of(script) is None and bool(re.search(rb"(?m)^[^#\n]*jobstats", text))
    return False


def sign_in_rows(rows: Iterable[Commented]) -> str | None:
    for found in rows:
        if found.comment.startswith(admin_comment.PREFIX) and not admin_comment.ours(found.comment):
            return f"job {found.row.job_id} has its summary"
    return None
