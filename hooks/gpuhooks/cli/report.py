"""gpuhooks report"""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
import time

from gpuhooks.analysis.report import listing, nodes
from gpuhooks.analysis.report.job import Run, build_report
from gpuhooks.analysis.report.search import Search
from gpuhooks.cli import common
from gpuhooks.policy.values import parse_duration
from gpuhooks.records.summary import RUNNING
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.output import replacing
from gpuhooks.system.text import printable

HELP = "what a job asked for, got and used"
EXAMPLE = """\
gpuhooks report                  # this job, else your latest
gpuhooks report 4242_7           # an array's element; 4242 gives a row for each
gpuhooks report 4242 --wait --html 4242.html
"""
_USUAL_WAIT = "10m"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", nargs="?", metavar="JOB", help="4242 or 4242_7 (default: this job, else your latest)"
    )
    parser.add_argument("--attempt", type=int, metavar="N", help="of a requeued job, from 0")
    parser.add_argument(
        "--earlier", type=int, default=0, metavar="N", help="the Nth run before the id's last"
    )
    parser.add_argument(
        "--wait",
        nargs="?",
        const=_USUAL_WAIT,
        metavar="TIME",
        help=f"until every node's final record is here, for at most TIME (default: {_USUAL_WAIT})",
    )
    parser.add_argument("--all", action="store_true", help="list every GPU and process")
    parser.add_argument(
        "--exact", action="store_true", help="read every sample for the phases, however many"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="write one page with pictures; - prints it")


@dataclass
class _Found:
    runs: list[Run] = field(default_factory=list)  # of one job, oldest first
    elements: dict[int, list[Run]] = field(default_factory=dict)  # or of a whole array


def run(args: argparse.Namespace) -> int:
    if not args.job and re.fullmatch(r"[0-9_]+|run-.*", args.wait or ""):
        args.job, args.wait = args.wait, _USUAL_WAIT  # as in `report --wait 4242`
    if args.json and args.html == "-":
        raise InputError("--json and --html - can't share standard output: give --html a file")
    patience = Deadline(parse_duration(args.wait) if args.wait else 0)
    search = common.search(args)
    found = _find(search, args)
    pause_s, announce = 0.1, functools.cache(common.warn)
    while args.wait and (awaited := _awaited(found, args)) and patience.left():
        announce(f"waiting for {awaited}")
        time.sleep(min(pause_s := min(5, pause_s * 1.5), patience.left()))
        search.look_again()
        found = _find(search, args)

    if found.elements:
        _show_array(args, found.elements)
    else:
        _show_job(args, found.runs, _choose(search, found.runs, args))
    if args.wait and (awaited := _awaited(found, args)):
        raise Failure(f"gave up after {args.wait} of waiting for {awaited}")
    return 0


def _this_job() -> str | None:
    job = os.environ.get("SLURM_JOB_ID", "")
    return job if re.fullmatch(r"[0-9]{1,10}", job) else None


def _find(search: Search, args: argparse.Namespace) -> _Found:
    one_run = args.attempt is not None or args.earlier
    if args.job and not one_run and (elements := search.elements(args.job)):
        return _Found(elements=elements)
    if job := args.job or _this_job():
        runs = search.runs_of(job)
        if runs or args.job or args.wait:
            return _Found(runs)
        # As in an editor or a notebook that runs in a job of its own.
        common.warn(f"this job ({job}) has no record here, so this is your latest")
    latest = search.recent(os.getuid(), 1)
    return _Found(search.runs_of(latest[0].nodes[0].job_id) if latest else [])


def _of_attempt(runs: list[Run], args: argparse.Namespace) -> list[Run]:
    return [run for run in runs if args.attempt in (None, run.nodes[0].attempt)]


def _awaited(found: _Found, args: argparse.Namespace) -> str | None:
    wanted = [runs[-1] for runs in found.elements.values()]
    wanted += _of_attempt(found.runs, args)[::-1][args.earlier :][:1]
    if not wanted:
        return "the first record"
    names = [name for run in wanted for name in nodes.missing(run.nodes)]
    # A job can't wait for its own end.
    others = (node for run in wanted for node in run.nodes if node.job_id != _this_job())
    names += [node.node for node in others if node.state == RUNNING]
    if names:
        return printable(nodes.fold(names))
    if listing.unrecorded(found.elements):
        return "more of the array's elements"
    return "more nodes" if any(run.missing_count for run in wanted) else None


def _choose(search: Search, all_runs: list[Run], args: argparse.Namespace) -> Run:
    if not all_runs:
        job = args.job or (args.wait and _this_job())
        raise search.no_record(job or None)
    job = all_runs[-1].nodes[0].job_id
    if not (runs := _of_attempt(all_runs, args)):
        there = ", ".join(map(str, sorted({run.nodes[0].attempt for run in all_runs})))
        raise Failure(f"no record of attempt {args.attempt} of job {job}, only of {there}")
    if not 0 <= args.earlier < len(runs):
        raise InputError(f"--earlier can be 0 to {len(runs) - 1} for this job")
    if not args.earlier and len(runs) > len(listing.attempts_of(runs, runs[-1])):
        common.warn(f"job {job} ran {len(runs)} times; this is the last (see --earlier)")
    return runs[-1 - int(args.earlier)]


def _show_job(args: argparse.Namespace, runs: list[Run], chosen: Run) -> None:
    report = build_report(chosen, exact=args.exact)
    others = listing.attempts_of(runs, chosen)
    attempts = [report if run is chosen else listing.plain_report(run) for run in others]
    report["attempts"] = [listing.attempt_part(attempt) for attempt in attempts]
    if args.html:
        from gpuhooks.analysis.report.html import job_html

        _write(args.html, job_html(chosen, report, attempts))
    if args.json:
        common.print_json(report)
    elif not args.html:
        common.print_page(report, sys.stdout, args.all)
        common.print_lines(["", *listing.attempt_lines(attempts)] if attempts[1:] else [])


def _show_array(args: argparse.Namespace, elements: dict[int, list[Run]]) -> None:
    report = listing.array_report(args.job, elements)
    if args.html:
        from gpuhooks.analysis.report.html import array_html

        _write(args.html, array_html(report))
    if args.json:
        common.print_json(report)
    elif not args.html:
        common.print_lines(listing.array_page(report))


def _write(path: str, html: str) -> None:
    with replacing(path) as file:
        file.write(html.encode())
    if path != "-":
        common.warn(f"wrote {printable(path)}")
