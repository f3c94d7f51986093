"""gpuhooks node"""

from __future__ import annotations

import argparse

from gpuhooks.analysis.usage import peers, peers_page
from gpuhooks.cli import common, ledger_options
from gpuhooks.policy.purpose import Purpose
from gpuhooks.system.errors import InputError

HELP = "compare GPUs with the others of their model, the worst first; for admins"
EXAMPLE = """\
gpuhooks node
gpuhooks node 'n[1-64]'
gpuhooks node n17 --since 7d --json"""
_ROWS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="HOSTLIST", help="default: all nodes")
    parser.add_argument("--node", dest="named", metavar="HOSTLIST", help="the same, as an option")
    parser.set_defaults(node=None)
    parser.add_argument(
        "-n", type=int, metavar="COUNT", default=_ROWS,
        help=f"the GPUs in the table of many nodes; 0 is all (default: {_ROWS})",
    )  # fmt: skip
    ledger_options.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="the figures and the findings")


def run(args: argparse.Namespace) -> int:
    if args.n < 0:
        raise InputError("-n can't be negative; 0 gives all GPUs")
    period, config = ledger_options.period(args), common.config(args, Purpose.READING)
    ledgers = ledger_options.find_ledgers(args, config)
    nodelist = args.named if args.name is None else args.name
    report = peers.node_report(ledgers, nodelist, period, common.warn)
    if args.json:
        common.print_json(report.to_dict())
    else:
        common.print_lines(peers_page.page(report, args.n))
    return 1 if any(gpu.findings for gpu in report.gpus) else 0
