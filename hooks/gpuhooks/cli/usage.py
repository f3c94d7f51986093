"""gpuhooks usage"""

from __future__ import annotations

import argparse
import os
import pwd
import sys

from gpuhooks.analysis.tariff import Tariff
from gpuhooks.analysis.usage import ledgers, own, running, sums, sums_page
from gpuhooks.analysis.usage.query import GROUPS, SORTS, UsageQuery
from gpuhooks.cli import common, ledger_options
from gpuhooks.node.site import admin_gid
from gpuhooks.policy.config import Config
from gpuhooks.policy.purpose import Purpose
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.output import replacing
from gpuhooks.system.text import printable

HELP = "GPU-hours, use, energy, cost and CO2: the cluster's for admins, else your own"
EXAMPLE = """\
gpuhooks usage --since 30d --by user --sort unused
gpuhooks usage --mine --by job --running
gpuhooks usage --by name,profile --sort name
gpuhooks usage --since 2026-03-01 --until 2026-04-01 --by account,user --csv
gpuhooks usage --since 2026-03-01 --until 2026-04-01 --html march.html"""
_TABLE_ROWS = 50
_FILTERS = {
    "user": "users", "account": "accounts", "partition": "partitions", "cluster": "clusters",
    "qos": "QOS", "name": "job names", "profile": "profiles",
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ledger_options.add_arguments(parser)
    parser.add_argument(
        "--by", metavar="GROUP", help=f"{', '.join(GROUPS)}; or several: a,b (default: user)"
    )
    parser.add_argument("--sort", choices=SORTS, help="default: hours, and dates in order")
    parser.add_argument("--mine", action="store_true", help="your own jobs, from their records")
    parser.add_argument("--running", action="store_true", help="also running jobs, so far")
    for name, what in _FILTERS.items():
        parser.add_argument(f"--{name}", metavar="NAMES", help=f"only these {what}, with commas")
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
    formats.add_argument("--html", metavar="FILE", help="write one page for a meeting; - prints it")


def run(args: argparse.Namespace) -> int:
    query, config = _query(args), common.config(args, Purpose.READING)
    found, tariff = _ledgers(args, config, query), Tariff(**vars(config.usage))
    if args.html is not None:
        from gpuhooks.analysis.usage.html import usage_html
        from gpuhooks.analysis.usage.overview import overview

        with replacing(args.html) as file:
            file.write(usage_html(overview(found, query, tariff, common.warn)).encode())
        if args.html != "-":
            common.warn(f"wrote {printable(args.html)}")
        return 0
    report = sums.usage(found, query, tariff, common.warn)
    if (args.json or args.csv) and found.scope == ledgers.OWN and not args.mine:
        common.warn("these are only your own jobs, as you can't read the ledger")
    if args.json:
        common.print_json(report.to_dict())
    elif args.csv:
        sums_page.write_csv(report, sys.stdout)
    else:
        common.print_lines(sums_page.page(report))
    return 0


def _query(args: argparse.Namespace) -> UsageQuery:
    is_page = args.html is not None
    by = args.by.split(",") if args.by is not None else [] if is_page else ["user"]
    for group in by:
        if group not in GROUPS:
            choices = ", ".join(GROUPS)
            raise InputError(f"--by can't be '{printable(group, 40)}': choose from {choices}")
    if (args.n or 0) < 0:
        raise InputError("-n can't be negative; 0 gives all rows")
    if args.html == "":
        raise InputError("--html needs a file's name, or - to print the page")
    if args.mine and args.ledger:
        raise InputError("--mine reads your records and no ledger: with --ledger, use --user")
    if args.running and args.ledger:
        raise InputError("--ledger reads that ledger alone, which has no running jobs")
    named = {name: getattr(args, name) for name in _FILTERS}
    return UsageQuery(
        period=ledger_options.period(args),
        by=by,
        sort=args.sort or ("name" if by[:1] in (["month"], ["day"]) else "hours"),
        only={name: text.split(",") for name, text in named.items() if text is not None},
        nodelist=args.nodes,
        limit=_TABLE_ROWS if args.n is None and not (args.csv or args.json or is_page) else args.n,
    )


def _ledgers(args: argparse.Namespace, config: Config, query: UsageQuery) -> ledgers.Ledgers:
    def with_running(found: ledgers.Ledgers) -> ledgers.Ledgers:
        return running.added_to(found, config.paths.archive, common.warn) if args.running else found

    # An admin's bill must fail, and not shrink to that admin's own jobs.
    is_admin = (
        args.ledger or os.getuid() == 0 or admin_gid(config) in (os.getgid(), *os.getgroups())
    )
    try:
        found = None if args.mine else ledger_options.find_ledgers(args, config)
    except (ledgers.Closed, ledgers.Missing) as error:
        if is_admin:
            is_yet_to_come = isinstance(error, ledgers.Missing) and not config.paths.ledger
            found = ledgers.Ledgers([], ledgers.CLUSTER, None)
            if is_yet_to_come and (found := with_running(found)).entries:  # so it is mounted
                return found
            raise
        found = None
    if found and (is_admin or found.node_folders):
        return with_running(found)
    if set(query.only.get("user", ())) - {_my_name()}:
        raise Failure("other users' jobs are in the ledger, for root and the config's admin_group")
    search = common.search(args)
    has_archive = search.archive in search.roots
    return with_running(own.find(search.roots, has_archive, query.period, common.warn))


def _my_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
