"""gpuhooks top"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import re

from gpuhooks.admin.top.sight import Source
from gpuhooks.analysis.top.page import page
from gpuhooks.cli import common
from gpuhooks.policy.purpose import Purpose
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable, terminal_width

HELP = "running jobs, live, from a login node: the most wasteful first"
EXAMPLE = """\
gpuhooks top           # your jobs; to an admin, all
gpuhooks top 4242      # each of its GPUs and processes
gpuhooks top --json"""

_FIRST_LOOK_S = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", metavar="JOB", nargs="?", help="a job, an array or an element such as 4242_7"
    )
    parser.add_argument("--json", action="store_true", help="print once, as JSON")
    parser.add_argument("--once", action="store_true", help="print once, also on a terminal")


def run(args: argparse.Namespace) -> int:
    common.collect_seldom()
    job = None if args.job is None else _job_id(args.job)
    is_live = terminal_width() and os.environ.get("TERM") != "dumb" and not (args.json or args.once)
    with contextlib.closing(_source(args, job)) as source:
        sight = Call(source.look).result(Deadline(_FIRST_LOOK_S), "the archive")
        if is_live and importlib.util.find_spec("rich"):
            from gpuhooks.admin.top.screen import watch

            with contextlib.suppress(KeyboardInterrupt):
                if watch(source, sight, until_it_ends=job is not None):
                    print(f"Job {job} has ended, or sends no more figures.")
            return 0
    view = sight.view()
    if args.json:
        common.print_json(view.to_dict())
    elif view.jobs or view.silent_nodes or view.warnings or not job:
        common.print_lines(page(view))
    if job and not view.jobs:
        raise Failure(f"no figures of a running job {job} that you may see")
    if is_live:
        common.warn("for a live screen, install slurm-gpu-hooks-analysis, which has rich")
    return 0


def _job_id(text: str) -> str:
    if re.fullmatch(r"run-[0-9-]{1,60}", text):
        return text
    if not re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?", text):
        raise InputError(f"'{printable(text, 80)}' is not a job id such as 4242 or 4242_7")
    return "_".join(str(int(number)) for number in text.split("_"))


def _source(args: argparse.Namespace, job: str | None) -> Source:
    from gpuhooks.node.site import admin_gid

    config, slurm_conf = common.config(args, Purpose.READING), common.slurm_conf()
    # This only chooses where to look. What may be seen there is up to the files' modes.
    gid = admin_gid(config)
    is_admin = os.getuid() == 0 or gid in (os.getegid(), *os.getgroups())
    if archive := config.paths.archive:
        from gpuhooks.admin.top.archive import ArchiveSource
        from gpuhooks.node.filing.access import join_admins_if_squashed
        from gpuhooks.slurm.conf import read_or_empty

        source = ArchiveSource(archive, job, read_or_empty(slurm_conf).cluster, is_admin)
        if os.getuid() == 0:
            join_admins_if_squashed(archive, gid)
        return source
    from gpuhooks.admin.top.step import StepSource

    spool = config.paths.spool or common.layout(args).default_spool
    return StepSource(slurm_conf, spool, job, is_admin)
