"""gpuhooks setup"""

from __future__ import annotations

import argparse
import os
import sys

from gpuhooks.admin.launchers import SLURM_KEYS
from gpuhooks.admin.setup import Setup, access_faults, slurm_conf_lines, write_launchers
from gpuhooks.cli import common

HELP = "write the launchers and print their lines, for a slurm.conf that you edit yourself"
EXAMPLE = """\
gpuhooks setup /opt/gpuhooks/hooks
gpuhooks setup /opt/gpuhooks/hooks --chain-prolog '/etc/slurm/prolog.d/*'"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=folder, help="where the launchers go")
    for name, key in SLURM_KEYS.items():
        parser.add_argument(
            f"--chain-{name}",
            metavar="PATH",
            type=os.path.abspath,
            action="append",
            default=[],
            help=f"also run the site's own {key}; repeat it for several",
        )
    parser.add_argument(
        "--python",
        metavar="PATH",
        type=os.path.abspath,
        default=os.path.realpath(sys.executable),
        help="the interpreter for the hooks, which every user must be able to run",
    )
    parser.add_argument("--json", action="store_true", help="print the lines as JSON")


def folder(path: str) -> str:
    if not path or (os.path.exists(path) and not os.path.isdir(path)):
        raise argparse.ArgumentTypeError(f"'{path}' is not a folder")
    return os.path.abspath(path)


def run(args: argparse.Namespace) -> int:
    chained = {name: getattr(args, f"chain_{name}".replace("-", "_")) for name in SLURM_KEYS}
    setup = Setup(args.folder, args.python, args.root, common.named_config(args), chained)
    write_launchers(setup, common.warn)
    lines = slurm_conf_lines(setup)
    if args.json:
        common.print_json(lines)
    else:
        common.print_lines(f"{key}={value}" for key, value in lines.items())
    for fault in access_faults(setup):
        common.warn(fault)
    return 0
