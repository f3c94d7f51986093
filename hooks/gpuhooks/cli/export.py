"""gpuhooks export"""

from __future__ import annotations

import argparse
import re

from gpuhooks.analysis.convert import exported
from gpuhooks.analysis.convert.exported import Record
from gpuhooks.analysis.report import listing, nodes
from gpuhooks.analysis.report.job import Run
from gpuhooks.analysis.report.search import Search
from gpuhooks.cli import common, outputs
from gpuhooks.records import rows
from gpuhooks.slurm import hostlist
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

HELP = "write jobs' samples as CSV, Parquet, SQLite or dmon's text"
EXAMPLE = """\
gpuhooks export 4242 -o 4242.csv
gpuhooks export 4242 4243 -o study.db --append --table clocks
gpuhooks export 4242 --format dmon -o 'dmon-%j-%N.txt'
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobs", nargs="+", metavar="JOB", help="4242, 4242_7 or a whole array")
    outputs.add_arguments(parser)
    parser.add_argument("--processes", action="store_true", help="the processes' rows instead")
    parser.add_argument("--nodes", metavar="LIST", help="only these nodes, such as 'n[1-4]'")
    parser.add_argument("--attempt", type=int, metavar="N", help="only this one (default: all)")
    parser.epilog = "In FILE, %j is the job's id and %N the node's name, for a file each."


def run(args: argparse.Namespace) -> int:
    outputs.settle(args)
    search = common.search(args)
    found = (run for job in args.jobs for run in _runs(search, job, args.attempt))
    runs = list({tuple(sorted(run.folders.values())): run for run in found}.values())
    records = exported.records_of(runs)
    if args.nodes:
        records = [(run, node) for run, node in records if hostlist.contains(args.nodes, node.node)]
        if not records:
            there = nodes.fold(node.node for run in runs for node in run.nodes)
            raise InputError(printable(f"no record is of {args.nodes}, only of {there}"))
    for run in runs:
        missing = nodes.missing(run.nodes)
        if missing := [n for n in missing if not args.nodes or hostlist.contains(args.nodes, n)]:
            job = run.nodes[0].job_id
            common.warn(printable(f"job {job} has no record of {nodes.fold(missing)} here"))

    by_path: dict[str, list[Record]] = {}
    for record in records:
        by_path.setdefault(_path(args.output, record), []).append(record)
    name = rows.PROCESSES if args.processes else rows.SAMPLES
    for path, its in by_path.items():
        numbers = exported.first_numbers(its) if args.format == "dmon" else {}
        if len(numbers) > 1 and not args.processes:
            common.warn(
                f"dmon's text names no node, so each next node's GPUs are numbered "
                f"{[*numbers.values()][1]} higher; for a file a node, put %N in -o FILE"
            )
        outputs.write(exported.table_of(its, name, common.warn, numbers), args, path)
    return 0


def _runs(search: Search, job: str, attempt: int | None) -> list[Run]:
    found = list(search.elements(job).values()) or [search.runs_of(job)]
    if not found[0]:
        raise search.no_record(job)
    runs = [run for its in found for run in listing.attempts_of(its, its[-1])]
    if len(runs) < sum(map(len, found)):
        common.warn(f"the id {job} has come round again; only its last job is exported")
    if not (runs := [run for run in runs if attempt in (None, run.nodes[0].attempt)]):
        raise Failure(f"no record of attempt {attempt} of job {job}")
    return runs


def _path(pattern: str, record: Record) -> str:
    node = record[1]
    # A record in the archive is its user's to edit, and must not choose where we write.
    name = re.sub(r"[^\w.-]|^\.", "_", node.node)
    return re.sub("%([jN%])", lambda m: {"j": node.job_id, "N": name, "%": "%"}[m[1]], pattern)
