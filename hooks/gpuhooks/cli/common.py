"""Options and look-ups that several commands share.

Each function imports what it needs, so that `ps` and `mark` start fast.
"""

from __future__ import annotations

import argparse
import os
import sys

from gpuhooks.policy.purpose import Purpose, config_for
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.layout import Layout, user_records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import TextIO

    from gpuhooks.analysis.report.model import JobReport
    from gpuhooks.analysis.report.search import Search
    from gpuhooks.analysis.tariff import Tariff
    from gpuhooks.policy.config import Config

_REQUESTS = {
    "gpu-clock": (
        "MHZ",
        "lock the SM clock: 1320, 1.32GHz, 900-1320, low, medium or high; auto lowers it where "
        "that saves energy, and default declines a site's auto",
    ),
    "gpu-slowdown": ("PERCENT", "the most that an auto clock may slow the job: 0%% to 50%%"),
    "gpu-mem-clock": ("MHZ", "lock the memory clock"),
    "gpu-power": ("WATTS", "limit power: 300, 300W or 70%%"),
    "gpu-profile": ("NAME", "use a profile from the config"),
    "gpu-filter": ("NAME", "show only the GPUs that pass a filter from the config"),
    "gpu-compute-mode": ("MODE", "default or exclusive"),
    "gpu-sample": ("TIME", "the sampling interval, 0.1s to 60s"),
    "gpu-mps": (None, "start a private MPS daemon"),
    "gpu-optional": (None, "run even if a request can't be met"),
}


def layout(args: argparse.Namespace) -> Layout:
    return Layout(args.root, args.node)


def named_config(args: argparse.Namespace) -> str | None:
    if args.config and not os.path.exists(args.config):
        raise InputError(f"{args.config}: no such file")
    return os.path.abspath(args.config) if args.config else None


def slurm_conf() -> str:
    from gpuhooks.slurm.conf import find_slurm_conf

    return os.path.abspath(find_slurm_conf(os.environ))


def config(args: argparse.Namespace, purpose: Purpose) -> Config:
    return config_for(purpose, layout(args), slurm_conf(), named_config(args), warn)


def add_simulate_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--simulate", metavar="GPUS", help="use simulated GPUs, such as 4xh100 or 2xa100,display"
    )


def add_request_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("requests, as for sbatch")
    for name, (metavar, text) in _REQUESTS.items():
        if metavar:
            group.add_argument(f"--{name}", metavar=metavar, help=text)
        else:
            group.add_argument(f"--{name}", action="store_const", const="1", help=text)


def request_options(args: argparse.Namespace) -> dict[str, str]:
    given = {name: getattr(args, name.replace("-", "_")) for name in _REQUESTS}
    return {name: value for name, value in given.items() if value is not None}


def warn(message: str) -> None:
    print(f"gpuhooks: {message}", file=sys.stderr)


def search(args: argparse.Namespace) -> Search:
    from gpuhooks.analysis.report.search import Search
    from gpuhooks.slurm.enquiry import Enquiry

    complaints: list[str] = []
    site = config_for(
        Purpose.CARRYING_ON, layout(args), slurm_conf(), named_config(args), complaints.append
    )
    for complaint in complaints:
        warn(complaint)
    paths, unusable = site.paths, bool(complaints) and site.path is None
    roots = [paths.spool or layout(args).default_spool, user_records(), paths.archive]
    found = Search(
        [root for root in roots if root],
        warn,
        paths.archive,
        config_is_unusable=unusable,
        slurm=Enquiry(slurm_conf(), warn),
    )
    if os.getuid() == 0 and site.admin_group and paths.archive and paths.archive in found.roots:
        from gpuhooks.node.filing.access import join_admins_if_squashed
        from gpuhooks.node.site import admin_gid

        join_admins_if_squashed(paths.archive, admin_gid(site))
    return found


def tariff(args: argparse.Namespace) -> Tariff:
    """It is asked beside `search`, which has told of any trouble with the config."""
    from gpuhooks.analysis.tariff import Tariff

    where = (layout(args), slurm_conf(), named_config(args))
    return Tariff(**vars(config_for(Purpose.CARRYING_ON, *where, lambda _: None).usage))


def collect_seldom() -> None:
    """For a command that builds a great deal and drops little, which Python would keep scanning."""
    import gc

    gc.set_threshold(100_000)


def print_json(value: object) -> None:
    import json

    print(json.dumps(value, indent=2, default=vars, allow_nan=False))


def print_lines(lines: Iterable[str], file: TextIO | None = None) -> None:
    for line in lines:
        (file or sys.stdout).write(f"{line}\n")


def print_page(report: JobReport, file: TextIO, everything: bool = False) -> None:
    import contextlib

    from gpuhooks.analysis.report.page import page

    unicode = (file.encoding or "").lower().replace("-", "") == "utf8"
    with contextlib.redirect_stdout(file):  # widths and colour go by standard output
        print_lines(page(report, unicode=unicode, everything=everything))


def need_node_owner(args: argparse.Namespace) -> Layout:
    """The node's state is private to the account that runs the hooks."""
    node = layout(args)
    nearest = node.private
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if not os.access(nearest, os.R_OK | os.X_OK) or os.stat(nearest).st_uid != os.geteuid() != 0:
        raise Failure(f"only root can do that: {nearest} is not yours")
    return node
