"""gpuhooks usage"""

from __future__ import annotations

import argparse
import sys

from gpuhooks.analysis.tariff import Tariff
from gpuhooks.analysis.usage import sums, sums_page
from gpuhooks.cli import common, ledger_options
from gpuhooks.policy.purpose import Purpose
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

HELP = "the cluster's GPU-hours, waste, energy, cost and CO2, from the ledger; for admins"
EXAMPLE = """\
gpuhooks usage --since 30d --by user --sort wasted
gpuhooks usage --by job --account physics --sort wasted -n 10
gpuhooks usage --since 2026-03-01 --until 2026-04-01 --by account,user --csv"""
_TABLE_ROWS = 50
_FILTERS = ("user", "account", "partition", "cluster")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ledger_options.add_arguments(parser)
    parser.add_argument(
        "--by",
        metavar="GROUP",
        default="user",
        help="user (the default), account, partition, node, cluster or job; or several: a,b",
    )
    parser.add_argument("--sort", choices=sums.SORTS, default="hours", help="default: hours")
    for name in _FILTERS:
        parser.add_argument(f"--{name}", metavar="NAMES", help=f"only these {name}s, with commas")
    parser.add_argument("--node", dest="nodes", metavar="LIST", help="only these, as in n[1-4]")
    parser.set_defaults(node=None)
    parser.add_argument(
        "-n",
        type=int,
        metavar="COUNT",
        help=f"the first rows only; 0 is all (default: {_TABLE_ROWS} in a table, else all)",
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="the rows, for a spreadsheet")
    formats.add_argument("--json", action="store_true", help="the rows and the total")


def run(args: argparse.Namespace) -> int:
    by, period, config = (
        _groups(args.by),
        ledger_options.period(args),
        common.config(args, Purpose.READING),
    )
    if (args.n or 0) < 0:
        raise InputError("-n can't be negative; 0 gives all rows")
    named = {name: getattr(args, name) for name in _FILTERS}
    query = sums.UsageQuery(
        period=period,
        by=by,
        sort=args.sort,
        only={name: text.split(",") for name, text in named.items() if text is not None},
        nodelist=args.nodes,
        limit=_TABLE_ROWS if args.n is None and not (args.csv or args.json) else args.n,
    )
    site = Tariff(**vars(config.usage))
    report = sums.usage(ledger_options.find_ledgers(args, config), query, site, common.warn)
    if args.json:
        common.print_json(report.to_dict())
    elif args.csv:
        sums_page.write_csv(report, sys.stdout)
    else:
        common.print_lines(sums_page.page(report))
    return 0


def _groups(text: str) -> list[str]:
    for group in (groups := text.split(",")):
        if group not in sums.GROUPS:
            choices = ", ".join(sums.GROUPS)
            raise InputError(f"--by can't be '{printable(group, 40)}': choose from {choices}")
    return groups
