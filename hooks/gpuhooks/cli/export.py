"""gpuhooks export"""

from __future__ import annotations

import argparse

from gpuhooks.analysis.convert import exporting
from gpuhooks.cli import common, output_options

HELP = "write jobs' samples as CSV, Parquet, SQLite or dmon's text"
EXAMPLE = """\
gpuhooks export 4242 -o 4242.csv
gpuhooks export 4242 4243 -o study.db --append --table clocks
gpuhooks export 4242 --format dmon -o 'dmon-%j-%N.txt'
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobs", nargs="+", metavar="JOB", help="4242, 4242_7 or a whole array")
    output_options.add_arguments(parser)
    parser.add_argument("--processes", action="store_true", help="the processes' rows instead")
    parser.add_argument("--nodes", metavar="LIST", help="only these nodes, such as 'n[1-4]'")
    parser.add_argument("--attempt", type=int, metavar="N", help="only this one (default: all)")
    parser.epilog = "In FILE, %j is the job's id and %N the node's name, for a file each."


def run(args: argparse.Namespace) -> int:
    destination = output_options.given(args)
    search = common.search(args)
    records = exporting.select(search, args.jobs, args.attempt, args.nodes, common.warn)
    exporting.write(records, destination, args.processes, common.warn)
    return 0
