"""gpuhooks sweep report"""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
from pathlib import Path

from gpuhooks.cli import common
from gpuhooks.records import sweep as sweep_file
from gpuhooks.study.sweep import columns, compare, measure, page, plot, table
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.study.sweep.result import FORMAT, Question, Study
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.output import replacing, same_file
from gpuhooks.system.text import printable

HELP = "time and energy for each setting, and the best settings"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="DIR|TABLE", help="a sweep's folder, or a CSV table (- for stdin)")
    add("--phase", metavar="NAME", help="compare this marked phase, and not the whole job")
    add(
        "--max-slowdown", default="5%", metavar="PCT", help="against the top setting (default: 5%%)"
    )
    add("--node-watts", default="0", metavar="W", help="what each node draws besides its GPUs")
    add("--keep-spoiled", action="store_true", help="count spoiled runs too")
    add("--csv", nargs="?", const="-", metavar="FILE", help="the table, to FILE or to stdout")
    add("--plot", metavar="FILE", help="the figure, as .pdf, .png or .svg")
    add("--json", action="store_true", help="for scripts")
    add = parser.add_argument_group("for a table of your own").add_argument
    add(
        "--column",
        action="append",
        default=[],
        metavar="ROLE=NAME",
        help=f"which column has the {', '.join(columns.UNITS)}",
    )
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="only these rows")
    add("--by", metavar="COLUMNS", help="those that tell experiments apart (default: guessed)")
    add("--decimal", choices=(".", ","), metavar="MARK", help=". or , (default: as the cells show)")


def run(args: argparse.Namespace) -> int:
    question = Question(
        phase=args.phase,
        max_slowdown_pct=_amount("--max-slowdown", args.max_slowdown, "%", "5%"),
        node_watts=_amount("--node-watts", args.node_watts, "w", "400"),
        keep_spoiled=args.keep_spoiled,
    )
    _check_outputs(args)
    if os.path.basename(args.source) == sweep_file.FILE:
        args.source = os.path.dirname(args.source) or "."
    runs = _of_sweep(args) if os.path.isdir(args.source) else _of_table(args)
    studies = compare.studies(runs, question)
    if args.plot and len(studies) > 1:
        one = " ".join(f"--where '{name}={value}'" for name, value in studies[0].group.items())
        raise InputError(
            printable(f"a plot is of one of the {len(studies)} experiments: add {one}")
        )
    _show(studies, args)
    if not any(each.runs for each in studies):
        raise Failure("there is no usable run, so no best setting")
    if args.plot:
        with replacing(args.plot) as file:
            file.write(plot.figure(studies[0], _kind(args.plot)))
    return 0


def _amount(option: str, text: str, unit: str, example: str) -> float:
    if not (match := re.fullmatch(rf"(\d{{1,9}}\.?\d*|\.\d+) ?{unit}?", text.strip().lower())):
        raise InputError(f"{option}: '{printable(text, 40)}' is not an amount such as {example}")
    return float(match[1])


def _kind(path: str) -> str:
    return Path(path).suffix[1:].lower()


def _check_outputs(args: argparse.Namespace) -> None:
    if args.plot and _kind(args.plot) not in plot.KINDS:
        raise InputError("--plot takes a file whose name ends in .pdf, .png or .svg")
    if args.json and args.csv == "-":
        raise InputError("--json and --csv can't both have standard output: give --csv a file")
    for path in filter(None, (args.csv, args.plot)):
        if same_file(path, args.source) or same_file(path, f"{args.source}/{sweep_file.FILE}"):
            raise InputError(f"{printable(path)} is the input: write to another file")


def _of_sweep(args: argparse.Namespace) -> list[Measurement]:
    if args.column or args.where or args.by is not None or args.decimal:
        raise InputError("--column, --where, --by and --decimal are for a table, not a folder")
    return measure.measure_sweep(args.source, common.search(args), args.phase)


def _pairs(option: str, form: str, pairs: list[str]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise InputError(f"write {option} {form}")
    return {name.strip(): value.strip() for name, _, value in (p.partition("=") for p in pairs)}


def _of_table(args: argparse.Namespace) -> list[Measurement]:
    if args.phase:
        raise InputError("--phase is for a sweep's folder; in a table, use --where")
    chosen = _pairs("--column", "ROLE=NAME", args.column)
    if not chosen.keys() <= columns.UNITS.keys():
        raise InputError(f"--column: the roles are {', '.join(columns.UNITS)}")
    by = None if args.by is None else [name.strip() for name in args.by.split(",") if name.strip()]
    choices = table.Choices(chosen, _pairs("--where", "COLUMN=VALUE", args.where), by, args.decimal)
    found, notes = table.read(args.source, choices)
    for note in notes:
        common.warn(printable(note))
    return found


def _show(studies: list[Study], args: argparse.Namespace) -> None:
    if args.csv == "-":
        page.write_csv(studies, sys.stdout)
        common.print_lines(page.notes(studies), sys.stderr)
        return
    if args.csv:
        page.write_csv(studies, text := io.StringIO())
        with replacing(args.csv) as file:
            file.write(text.getvalue().encode())
    if args.json and len(studies) > 1:
        common.print_json({"format": FORMAT, "experiments": [each.to_dict() for each in studies]})
    elif args.json:
        common.print_json(studies[0].to_dict())
    else:
        common.print_lines(page.overview(studies) if len(studies) > 1 else page.page(studies[0]))
