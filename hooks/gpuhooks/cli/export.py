"""gpuhooks export"""

from __future__ import annotations

import argparse
import os
import re

from gpuhooks.analysis.convert import exporting
from gpuhooks.analysis.convert.destination import Destination
from gpuhooks.cli import common, output_options
from gpuhooks.records import sweep as sweep_file
from gpuhooks.study.sweep import export as sweep_export
from gpuhooks.system.errors import InputError
from gpuhooks.system.output import same_file
from gpuhooks.system.text import printable

HELP = "write jobs' samples, or a whole sweep, as CSV, Parquet, SQLite or dmon's text"
EXAMPLE = """\
gpuhooks export 4242 -o 4242.csv
gpuhooks export 4242 4243 -o study.db --append --table clocks
gpuhooks export 4242 --format dmon -o 'dmon-%j-%N.txt'
gpuhooks export sweep-job -o study.db
gpuhooks export sweep-job -o 'study-%t.parquet'
"""
_TABLES = {
    "samples": "only the samples",
    "processes": "the processes' rows instead",
    "runs": "of a sweep: a row for each run",
    "phases": "of a sweep: a row for each phase of each run",
    "metrics": "of a sweep: a row for each count or rate",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "jobs", nargs="+", metavar="JOB|DIR", help="4242, 4242_7, a whole array or a sweep's folder"
    )
    output_options.add_arguments(parser)
    tables = parser.add_mutually_exclusive_group()
    for name, text in _TABLES.items():
        tables.add_argument(f"--{name}", dest="rows", action="store_const", const=name, help=text)
    parser.add_argument("--nodes", metavar="LIST", help="only these nodes, such as 'n[1-4]'")
    parser.add_argument("--attempt", type=int, metavar="N", help="only this one (default: all)")
    parser.epilog = (
        "In FILE, %j is the job's id and %N the node's name, for a file each. For a sweep, %r is "
        "the run and %t the table. SQLite, or %t, gives its samples, runs, phases and metrics."
    )


def run(args: argparse.Namespace) -> int:
    destination = output_options.given(args)
    if any(map(_is_sweep, args.jobs)):
        _export_sweeps(args, destination)
        return 0
    if args.rows not in (None, "samples", "processes"):
        raise InputError(f"--{args.rows} is for a sweep's folder, not for a job")
    search = common.search(args)
    records = exporting.select(search, args.jobs, args.attempt, args.nodes, common.warn)
    exporting.write(records, destination, args.rows == "processes", common.warn)
    return 0


def _is_sweep(name: str) -> bool:
    """Many people keep a job's output in a folder that is named after its id."""
    is_job = re.fullmatch(r"[0-9]+([_+][0-9]+)?|run-[0-9-]+", name)
    return not is_job and (os.path.isdir(name) or os.path.basename(name) == sweep_file.FILE)


def _export_sweeps(args: argparse.Namespace, destination: Destination) -> None:
    if others := [name for name in args.jobs if not _is_sweep(name)]:
        raise InputError(f"{printable(others[0], 80)} is no sweep's folder: export jobs separately")
    if args.nodes or args.attempt is not None:
        raise InputError("--nodes and --attempt are for jobs, not for a sweep's folder")
    given = [name if os.path.isdir(name) else os.path.dirname(name) or "." for name in args.jobs]
    folders = {os.path.realpath(folder): folder for folder in given}.values()
    if any(same_file(destination.path, f"{folder}/{sweep_file.FILE}") for folder in folders):
        raise InputError(f"{printable(destination.path)} is the input: write to another file")
    names, search = sweep_export.tables_for(destination, args.rows), common.search(args)
    runs = [run for folder in folders for run in sweep_export.runs_of(folder, search, common.warn)]
    sweep_export.write(runs, names, destination, common.warn)
