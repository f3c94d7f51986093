"""gpuhooks jobs"""

from __future__ import annotations

import argparse
import os

from gpuhooks.analysis.report import listing
from gpuhooks.analysis.report.cost import with_cost
from gpuhooks.analysis.report.job import report_without_marks
from gpuhooks.analysis.report.kept_rows import recent_rows
from gpuhooks.cli import common, ledger_options
from gpuhooks.system.errors import InputError

HELP = "your recent jobs"
EXAMPLE = """\
gpuhooks jobs
gpuhooks jobs --since 7d --name 'power-*'
"""
_USUAL_COUNT = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since", metavar="TIME", help="only those started since: 12h, 7d or 2026-03-01"
    )
    parser.add_argument("--name", metavar="PATTERN", help="only those so named; * and ? match any")
    parser.add_argument(
        "-n", type=int, metavar="COUNT", help=f"default: {_USUAL_COUNT}, or all with --since"
    )
    parser.add_argument("--all-users", action="store_true", help="all that you may read")
    parser.add_argument("--json", action="store_true", help="a list of reports")


def run(args: argparse.Namespace) -> int:
    common.collect_seldom()
    if args.n is not None and args.n < 0:
        raise InputError("-n can't be negative")
    since = ledger_options.moment("--since", args.since) if args.since else 0
    count = _USUAL_COUNT if args.n is None and not args.since else args.n
    uid = None if args.all_users else os.getuid()
    search = common.search(args)
    search.each_process = args.json
    if args.json:
        runs, tariff = search.recent(uid, count, since, args.name), common.tariff(args)
        common.print_json([with_cost(report_without_marks(run), tariff).to_dict() for run in runs])
    elif rows := recent_rows(search, uid, count, since, args.name):
        common.print_lines(listing.row_lines(rows, without=() if args.all_users else ("User",)))
    elif args.since or args.name:
        common.warn("no job matches")
    else:
        whose = "" if args.all_users else " of yours"
        common.warn(f"no job{whose} has a record here{whose and '; see --all-users'}")
    return 0
