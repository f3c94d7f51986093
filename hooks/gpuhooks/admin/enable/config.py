"""The keys that `enable` sets in gpuhooks.yaml, and `disable` takes out."""

from __future__ import annotations

import contextlib
import os

from gpuhooks.admin import jobstats
from gpuhooks.admin.conf_edit import config_keys, marks
from gpuhooks.admin.conf_edit.config_keys import ARCHIVE, SACCT
from gpuhooks.admin.doctor.access import nearest_existing
from gpuhooks.admin.enable.plan import Plan, read
from gpuhooks.policy import loader
from gpuhooks.slurm import admin_comments
from gpuhooks.slurm.clients import Clients
from gpuhooks.slurm.conf import SlurmConf
from gpuhooks.system.errors import EXPECTED, Failure

_NEW_CONFIG = "# See gpuhooks.yaml(5).\nversion: 1\nmode: observe\n"
_ANSWER_S = 10.0


def put_in(plan: Plan, config: str, archive: str | None, sacct_on: SlurmConf | None) -> None:
    """With `sacct_on`, offer accounting.sacct if that cluster can do with it."""
    is_offered = sacct_on is not None and _may_offer(plan, config, sacct_on)
    if not (archive or is_offered):
        return
    new = (old := read(config)) or _NEW_CONFIG
    said = [f"paths.archive: {archive}"] if archive else []
    if archive:
        new = config_keys.with_key(config, new, ARCHIVE, archive)
    if is_offered:
        try:
            new = config_keys.with_key(config, new, SACCT, "true")
        except Failure as error:
            plan.notes.append(str(error))
        else:
            said.append("accounting.sacct: true")
            plan.notes.append(
                "there is a slurmdbd and no sign of Jobstats, so this sets accounting.sacct: each "
                "GPU job's use and energy go into its AdminComment, for reportseff and for whoever "
                "may see the job in sacct. To decline, add --no-sacct, or set that key to false"
            )
    if old is None:
        plan.write(config, new, why=f", with {' and '.join(said)}")
    else:
        plan.edit(config, old, new)


def _may_offer(plan: Plan, config: str, conf: SlurmConf) -> bool:
    if not admin_comments.has_slurmdbd(conf):
        return False
    try:
        if (text := read(config)) is not None:
            loader.load_untrusted(config)
            if config_keys.has(text, SACCT):
                return False
        folder = nearest_existing(os.path.dirname(os.path.realpath(config)))
        if os.statvfs(folder).f_flag & os.ST_RDONLY:  # it is for the host that can write there
            return False
    except EXPECTED:  # `enable` tells of a faulty config anyway
        return False
    sign = jobstats.sign_in_files(conf)
    if not sign and conf.get("EpilogSlurmctld"):  # only the controller may have that script
        with contextlib.suppress(Failure):
            clients = Clients(conf.path, _ANSWER_S, by_path=True)
            sign = jobstats.sign_in_rows(admin_comments.read(clients, ("-a", "-S", "now-1hour")))
    if sign:
        plan.notes.append(f"accounting.sacct is left off, since Jobstats seems to run here: {sign}")
    return not sign


def take_out(plan: Plan, config: str) -> None:
    """The archive's folders stay, with their records."""
    if (old := read(config)) and marks.has_marks(old):
        if (new := config_keys.without_keys(old)) == _NEW_CONFIG:
            plan.remove(config)
        else:
            plan.edit(config, old, new)
