"""gpuhooks report"""

from __future__ import annotations

import argparse
import os
import sys

from gpuhooks.analysis.job import build_report
from gpuhooks.cli import common
from gpuhooks.errors import Failure, InputError

HELP = "what a job asked for, got and used"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", nargs="?", metavar="JOB", help="default: your latest job")
    parser.add_argument("--attempt", type=int, metavar="N", help="of a requeued job, from 0")
    parser.add_argument(
        "--earlier", type=int, default=0, metavar="N", help="the Nth run before the id's last"
    )
    parser.add_argument("--all", action="store_true", help="list every GPU and process")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    search = common.search(args)
    runs = search.runs_of(args.job) if args.job else search.recent(os.getuid(), 1)
    runs = [run for run in runs if args.attempt in (None, run.nodes[0].attempt)]
    if not runs:
        what = f"of job {args.job} that you may read" if args.job else "of any job of yours"
        looked = "".join(f"; looked in {root}" for root in search.roots)
        elsewhere = "" if search.archive else "; with no archive, records stay on the job's nodes"
        raise Failure(f"no record {what}{looked}{elsewhere}")
    if not 0 <= args.earlier < len(runs):
        raise InputError(f"--earlier can be 0 to {len(runs) - 1} for this job")
    if runs[1:] and not args.earlier:
        common.warn(f"job {args.job} ran {len(runs)} times; this is the last (see --earlier)")
    report = build_report(runs[-1 - args.earlier])
    if args.json:
        common.print_json(report)
    else:
        common.print_page(report, sys.stdout, args.all)
    return 0
