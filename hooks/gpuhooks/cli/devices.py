"""gpuhooks devices"""

from __future__ import annotations

import argparse
import sys

from gpuhooks.admin.devices import page
from gpuhooks.admin.devices.selection import filter_named, select
from gpuhooks.admin.inventory import read_inventory
from gpuhooks.cli import common
from gpuhooks.policy import migparted
from gpuhooks.policy.purpose import Purpose
from gpuhooks.system import schema
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

HELP = "list this node's GPUs, or those that a mig-parted file or a filter selects"
EXAMPLE = """\
gpuhooks devices --clocks
gpuhooks devices -f /etc/nvidia-mig-manager/config.yaml -c all-1g.5gb --assert"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", help="a mig-parted file, or - for standard input")
    parser.add_argument(
        "-c", "--selected-config", metavar="NAME", help="which of the file's configs, if several"
    )
    parser.add_argument("--filter", metavar="NAME", help="a filter from gpuhooks.yaml")
    parser.add_argument(
        "--assert",
        dest="check_layout",
        action="store_true",
        help="exit 1 unless the node's MIG layout is that of the config",
    )
    parser.add_argument("--clocks", action="store_true", help="add valid clocks and power limits")
    parser.add_argument("--json", action="store_true", help="print JSON, which explain can read")
    common.add_simulate_option(parser)


def run(args: argparse.Namespace) -> int:
    mig = _mig_config(args)
    config = common.config(args, Purpose.READING)
    wanted = filter_named(config, args.filter)
    inventory = read_inventory(config, common.layout(args), args.simulate)
    selection = select(inventory, wanted, mig, check_layout=args.check_layout)

    if args.json:
        sys.stdout.write(schema.dumps(selection.gpus))
    elif selection.gpus:
        common.print_lines(page.gpu_table(selection.gpus))
        if args.clocks:
            common.print_lines(page.valid_settings(selection.gpus))
    else:
        common.warn(f"none of this node's {len(inventory.gpus)} GPUs is selected")
    if mig and args.check_layout and not (selection.problems or args.json):
        print(f"\nThe MIG layout matches {printable(mig.name)}.")
    sys.stdout.flush()
    for problem in selection.problems:
        common.warn(printable(problem))
    return 1 if selection.problems else 0


def _mig_config(args: argparse.Namespace) -> migparted.MigConfig | None:
    if args.file is not None:
        return migparted.choose(migparted.load(args.file), args.selected_config, args.file)
    if args.selected_config is not None or args.check_layout:
        raise InputError("-c and --assert need a mig-parted file: add -f FILE")
    return None
