"""gpuhooks node"""

from __future__ import annotations

import argparse

from gpuhooks.analysis.usage import peers, peers_page
from gpuhooks.cli import common, ledger_options
from gpuhooks.policy.purpose import Purpose

HELP = "compare a node's GPUs with the others of their model, from the ledger; for admins"
EXAMPLE = """\
gpuhooks node n17
gpuhooks node n17 --since 7d --json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NODE", help="default: this node")
    ledger_options.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="the figures and the findings")


def run(args: argparse.Namespace) -> int:
    period, config = ledger_options.period(args), common.config(args, Purpose.READING)
    ledgers = ledger_options.find_ledgers(args, config)
    report = peers.node_report(ledgers, args.name or args.node, period, common.warn)
    if args.json:
        common.print_json(report.to_dict())
    else:
        common.print_lines(peers_page.page(report))
    return 1 if any(gpu.findings for gpu in report.gpus) else 0
