"""gpuhooks report"""

from __future__ import annotations

import argparse
import os
import sys

from gpuhooks.analysis.job import build_report
from gpuhooks.cli import common
from gpuhooks.errors import Failure

HELP = "what a job asked for, got and used"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", nargs="?", metavar="JOB", help="default: your latest job")
    parser.add_argument("--attempt", type=int, metavar="N", help="of a requeued job, from 0")
    parser.add_argument("--all", action="store_true", help="list every GPU and process")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    search = common.search(args)
    runs = search.runs_of(args.job) if args.job else search.recent(os.getuid(), 1)
    runs = [run for run in runs if args.attempt in (None, run.nodes[0].attempt)]
    if not runs:
        what = f"of job {args.job} that you may read" if args.job else "of any job of yours"
        raise Failure(f"no record {what}" + "".join(f"; looked in {r}" for r in search.roots))
    if runs[1:]:
        common.warn(f"job {args.job} ran {len(runs)} times; this is the last (see --attempt)")
    report = build_report(runs[-1])
    if args.json:
        common.print_json(report)
    else:
        common.print_page(report, sys.stdout, args.all)
    return 0
