"""gpuhooks mark. It imports little, since its own time counts towards the phase."""

from __future__ import annotations

import argparse
import math
import sys

from gpuhooks.records import marks
from gpuhooks.study import this_job
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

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
        _check_name(args.phase)
    metrics = _metrics(args.metric)
    if not (job := this_job.find(args)):
        raise InputError("this is no job: use mark in a job script, or under `gpuhooks run`")
    try:
        job.leave(args.action or marks.METRIC, args.phase, metrics)
    except InputError:
        raise
    except (Failure, OSError) as error:
        # No fault of the script's, which under `set -e` would lose its work to a failure here.
        print(f"gpuhooks: the mark is not kept: {error}", file=sys.stderr)
    return 0


def _check_name(name: str) -> None:
    if not marks.is_name(name):
        raise InputError(
            f"'{printable(name, 80)}' is not a name: "
            f"write 1 to {marks.MAX_NAME_CHARS} printable characters"
        )


def _metrics(words: list[str]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for word in words:
        name, _, text = word.rpartition("=")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not name or not abs(value) <= marks.MAX_VALUE:
            raise InputError(f"'{printable(word, 80)}' is not a metric such as gflops=9120")
        _check_name(name)
        if name in metrics:
            raise InputError(f"the metric {name} is given twice")
        metrics[name] = value
    if len(metrics) > marks.MAX_METRICS:
        raise InputError(f"one mark takes up to {marks.MAX_METRICS} metrics: use several")
    return metrics
