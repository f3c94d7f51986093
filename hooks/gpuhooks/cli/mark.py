"""gpuhooks mark. It imports little, since its own time counts towards the phase."""

from __future__ import annotations

import argparse
import sys

from gpuhooks.records import marks
from gpuhooks.study import this_job
from gpuhooks.study.marks import check_name, parse_metrics
from gpuhooks.system.errors import InputError

HELP = "inside a job: start or stop a phase, or note how much work was done"
EXAMPLE = """\
gpuhooks mark start solve
gpuhooks mark stop solve --metric steps=500
gpuhooks mark --metric gflops=9120"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=(marks.START, marks.STOP))
    parser.add_argument("phase", nargs="?", metavar="PHASE")
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME=NUMBER",
        help="work done by the job, or with a phase by that phase; values of one name add up",
    )


def run(args: argparse.Namespace) -> int:
    if not args.action and not args.metric:
        raise InputError("say what to mark: start PHASE, stop PHASE or --metric NAME=NUMBER")
    if args.action:
        if args.phase is None:
            raise InputError(f"name the phase, as in: gpuhooks mark {args.action} solve")
        check_name(args.phase)
    metrics = parse_metrics(args.metric)
    if not (job := this_job.find(args.root, args.node)):
        raise InputError("this is no job: use mark in a job script, or under `gpuhooks run`")
    try:
        job.leave(args.action or marks.METRIC, args.phase, metrics)
    except this_job.MarkNotKept as error:
        # This is not the script's fault, and under `set -e` a failure would cost it its work.
        print(f"gpuhooks: the mark is not kept: {error}", file=sys.stderr)
    return 0
