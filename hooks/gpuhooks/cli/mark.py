"""gpuhooks mark. It imports little, since its own time counts towards the phase."""

from __future__ import annotations

import argparse
import sys

from gpuhooks.records import marks
from gpuhooks.study import this_job
from gpuhooks.study.marks import check_name, parse_metrics
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.errors import InputError

HELP = "inside a job: start or stop a phase, or note how much work was done"
EXAMPLE = """\
gpuhooks mark start solve
gpuhooks mark stop solve --count steps=500
gpuhooks mark --rate gflops=9120"""
_PATIENCE_S = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=(marks.START, marks.STOP))
    parser.add_argument("phase", nargs="?", metavar="PHASE")
    helps = {
        "--count": "work done, by the job or by this phase; amounts of one name add up",
        "--rate": "a speed, of the job or of this phase; rates of one name are averaged",
        "--metric": "a rate if its name looks like one, as gflops and images/s do; else an amount",
    }
    for option, text in helps.items():
        parser.add_argument(option, action="append", default=[], metavar="NAME=NUMBER", help=text)


def run(args: argparse.Namespace) -> int:
    if not (args.action or args.count or args.rate or args.metric):
        raise InputError("say what to mark: start PHASE, stop PHASE or --metric NAME=NUMBER")
    if args.action:
        if args.phase is None:
            raise InputError(f"name the phase, as in: gpuhooks mark {args.action} solve")
        check_name(args.phase)
    metrics = parse_metrics(args.count + args.rate + args.metric)
    rates = [
        *parse_metrics(args.rate),
        *filter(marks.looks_like_a_rate, parse_metrics(args.metric)),
    ]
    try:
        if not (job := this_job.find(args.root, args.node)):
            raise this_job.MarkNotKept("this is no job. To measure it, use `gpuhooks run`")
        at_s, counters = boot_time(), {}
        if args.action and any(verdict.get("has_inbox") for verdict in job.verdicts()):
            from gpuhooks.study.counters import Counters

            # Where a counter can't be read, the report goes by the samples and states its error.
            readings = Counters(job, lambda _: None).read()
            at_s, counters = readings.at_s, readings.counters_mj
        kind = args.action or marks.METRIC
        mark = this_job.new_mark(kind, args.phase, at_s, metrics, rates, counters)
        job.leave([mark], is_owed=kind == marks.STOP, patience_s=_PATIENCE_S)
    except this_job.MarkNotKept as error:
        # This is not the script's fault, and under `set -e` a failure would cost it its work.
        print(f"gpuhooks: the mark is not kept: {error}", file=sys.stderr)
    return 0
