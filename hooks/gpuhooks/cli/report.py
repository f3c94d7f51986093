"""gpuhooks report"""

from __future__ import annotations

import argparse
import re
import sys
from dataclasses import replace

from gpuhooks.analysis.report import accounted, cost, listing
from gpuhooks.analysis.report.array import array_report
from gpuhooks.analysis.report.job import full_report
from gpuhooks.analysis.report.lookup import Lookup, Query
from gpuhooks.analysis.report.model import ArrayReport, JobReport
from gpuhooks.cli import common
from gpuhooks.policy.values import parse_duration
from gpuhooks.study import this_job
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.output import replacing
from gpuhooks.system.text import duration, printable

HELP = "what a job asked for, got and used"
EXAMPLE = """\
gpuhooks report                  # this job, else your latest
gpuhooks report 4242_7           # an array's element; 4242 gives a row for each
gpuhooks report 4242 --wait --html 4242.html
"""
_USUAL_WAIT = "10m"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job",
        nargs="?",
        metavar="JOB",
        help="4242, 4242_7 or 4242+1 (default: this job, else your latest)",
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


def run(args: argparse.Namespace) -> int:
    common.collect_seldom()
    if not args.job and re.fullmatch(r"[0-9_]+|run-.*", args.wait or ""):
        args.job, args.wait = args.wait, _USUAL_WAIT  # as in `report --wait 4242`
    if args.json and args.html == "-":
        raise InputError("--json and --html - can't share standard output: give --html a file")
    wait_s = parse_duration(args.wait) if args.wait else 0
    query = Query(args.job, args.attempt, args.earlier, will_wait=bool(args.wait))
    lookup = look_up(args, query, wait_s, each_process=args.all or args.json)
    if lookup.elements:
        _show_array(args, array_report(args.job, lookup.elements))
    elif lookup.accounted:
        _show_accounted(args, lookup)
    else:
        _show_job(args, lookup)
    if args.wait:
        check_arrived(lookup, wait_s)
    return 0


def look_up(
    args: argparse.Namespace, query: Query, wait_s: float, *, each_process: bool = True
) -> Lookup:
    patience = Deadline(wait_s)
    if (job := this_job.find(args.root, args.node)) and query.job in (None, job.id):
        job.wait_until_collected()
        if not job.under_slurm and not query.will_wait:  # Another run may have begun since.
            query = replace(query, job=job.id)
    search = common.search(args)
    search.each_process = each_process
    lookup = Lookup(search, query)
    if query.will_wait:
        lookup.wait(patience)
    return lookup


def check_arrived(lookup: Lookup, wait_s: float) -> None:
    if awaited := lookup.awaited():
        raise Failure(f"gave up after {duration(wait_s)} of waiting for {awaited}")


def job_report(args: argparse.Namespace, lookup: Lookup, exact: bool) -> JobReport:
    if not lookup.accounted:
        report = full_report(lookup.runs, lookup.choose(), exact)
    else:
        report = accounted.job_report(lookup.accounted[-1])
        if lookup.accounted[-1].figures.unlisted:  # The cost would be that of some GPUs.
            return report
    return cost.with_cost(report, common.tariff(args))


def _show_job(args: argparse.Namespace, lookup: Lookup) -> None:
    report = job_report(args, lookup, args.exact)
    if args.html:
        from gpuhooks.analysis.report.html import job_html

        _write(args.html, job_html(lookup.choose(), report))
    _print_job(args, report)


def _show_accounted(args: argparse.Namespace, lookup: Lookup) -> None:
    if lookup.is_accounted_array:
        _show_array(args, accounted.elements_report(args.job, lookup.accounted))
        return
    report = job_report(args, lookup, args.exact)
    if args.html:
        raise Failure(
            f"--html draws the samples of job {report.label}, and only its summary in sacct is "
            "here: leave --html out, or run this where its records are"
        )
    _print_job(args, report)


def _print_job(args: argparse.Namespace, report: JobReport) -> None:
    if args.json:
        common.print_json(report.to_dict())
    elif not args.html:
        common.print_page(report, sys.stdout, args.all)


def _show_array(args: argparse.Namespace, report: ArrayReport) -> None:
    report = cost.array_with_cost(report, common.tariff(args))
    if args.html:
        from gpuhooks.analysis.report.html import array_html

        _write(args.html, array_html(report))
    if args.json:
        common.print_json(report.to_dict())
    elif not args.html:
        common.print_lines(listing.array_page(report))


def _write(path: str, html: str) -> None:
    with replacing(path) as file:
        file.write(html.encode())
    if path != "-":
        common.warn(f"wrote {printable(path)}")
