"""gpuhooks sweep report"""

from __future__ import annotations

import argparse
import itertools
import os
import re
import shlex
import sys
from pathlib import Path

from gpuhooks.cli import common
from gpuhooks.records import sweep as sweep_file
from gpuhooks.study.sweep import caption, compare, measure, numbers, page, plot, result_csv, table
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.study.sweep.result import FORMAT, MEASURED, Question, Study
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.output import replacing, same_file
from gpuhooks.system.text import printable

HELP = "time and energy for each setting, and the best settings"
# The options that change the figures, which the CSV records.
_RECORDED = ("phase", "max_slowdown", "node_watts", "keep_spoiled")
_FOR_TABLES = ("column", "unit", "where", "by", "decimal")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="DIR|TABLE",
        help="a sweep's folder, or a CSV table (- for stdin); several are overlaid in the figure",
    )
    add("--phase", metavar="NAME", help="compare this marked phase, and not the whole job")
    add(
        "--max-slowdown", default="5%", metavar="PCT", help="against the top setting (default: 5%%)"
    )
    add(
        "--node-watts",
        default="0",
        metavar=f"W|{MEASURED}",
        help="what each node draws besides its GPUs, or each run's own host energy",
    )
    add("--keep-spoiled", action="store_true", help="count spoiled runs too")
    add("--csv", nargs="?", const="-", metavar="FILE", help="the table, to FILE or to stdout")
    add("--plot", metavar="FILE", help="the figure, as .pdf, .png or .svg")
    add("--json", action="store_true", help="for scripts")
    add = parser.add_argument_group("for the figure").add_argument
    add("--label", action="append", default=[], metavar="NAME", help="once for each overlaid sweep")
    add("--relative", action="store_true", help="draw each sweep against its own reference, in %%")
    add("--caption", metavar="FILE", help="write the caption to FILE, and not under the figure")
    add = parser.add_argument_group("for a table of your own").add_argument
    add(
        "--column",
        action="append",
        default=[],
        metavar="ROLE=NAME",
        help=f"which column has the {', '.join(numbers.UNITS)}",
    )
    add("--unit", action="append", default=[], metavar="ROLE=UNIT", help="such as energy=Wh")
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="only these rows")
    add("--by", metavar="COLUMNS", help="those that tell experiments apart (default: guessed)")
    add("--decimal", choices=(".", ","), metavar="MARK", help=". or , (default: as the cells show)")


def run(args: argparse.Namespace) -> int:
    is_measured = args.node_watts.strip().lower() == MEASURED
    watts = "0" if is_measured else args.node_watts
    question = Question(
        phase=args.phase,
        max_slowdown_pct=_amount("--max-slowdown", args.max_slowdown, "%", "5%"),
        node_watts=_amount("--node-watts", watts, "w", f"400, nor `{MEASURED}`"),
        keep_spoiled=args.keep_spoiled,
        host_measured=is_measured,
    )
    sources = [
        os.path.dirname(name) or "." if os.path.basename(name) == sweep_file.FILE else name
        for name in args.sources
    ]
    _check_options(args, sources)
    studies = [
        (source, study)
        for source in sources
        for study in compare.studies(_runs(args, source, question), question)
    ]
    drawn = _labelled(studies, args.label) if args.plot else {}
    _show(studies, args)
    for source in sources:
        if not any(study.runs for its, study in studies if its == source):
            where = f" in {printable(source)}" if sources[1:] else ""
            raise Failure(f"there is no usable run{where}, so no best setting")
    if args.plot:
        _draw(drawn, args)
    return 0


def _amount(option: str, text: str, unit: str, example: str) -> float:
    if not (match := re.fullmatch(rf"(\d{{1,9}}\.?\d*|\.\d+) ?{unit}?", text.strip().lower())):
        raise InputError(f"{option}: '{printable(text, 40)}' is not an amount such as {example}")
    return float(match[1])


def _kind(path: str) -> str:
    return Path(path).suffix[1:].lower()


def _check_options(args: argparse.Namespace, sources: list[str]) -> None:
    if args.plot and _kind(args.plot) not in plot.KINDS:
        raise InputError("--plot takes a file whose name ends in .pdf, .png or .svg")
    if not args.plot and (args.label or args.relative or args.caption):
        raise InputError("--label, --relative and --caption are for the figure: add --plot FILE")
    if args.json and args.csv == "-":
        raise InputError("--json and --csv can't both have standard output: give --csv a file")
    if args.caption == "-":
        raise InputError("--caption needs a file")
    outputs = [path for path in (args.csv, args.plot, args.caption) if path]
    for path, source in itertools.product(outputs, sources):
        if same_file(path, source) or same_file(path, f"{source}/{sweep_file.FILE}"):
            raise InputError(f"{printable(path)} is the input: write to another file")
    for what, paths in (("source", sources), ("output file", outputs)):
        if len(set(map(os.path.realpath, paths))) < len(paths):
            raise InputError(f"one {what} is named twice")
    given = [_flag(name) for name in _FOR_TABLES if getattr(args, name) not in (None, [])]
    if given and all(map(os.path.isdir, sources)):
        raise InputError(f"{given[0]} is for a table, not a folder")
    if args.phase and not all(map(os.path.isdir, sources)):
        raise InputError("--phase is for a sweep's folder; in a table, use --where")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _runs(args: argparse.Namespace, source: str, question: Question) -> list[Measurement]:
    if os.path.isdir(source):
        return measure.measure_sweep(source, common.search(args), args.phase)
    return _of_table(args, source, question)


def _pairs(option: str, form: str, pairs: list[str]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise InputError(f"write {option} {form}")
    return {name.strip(): value.strip() for name, _, value in (p.partition("=") for p in pairs)}


def _of_table(args: argparse.Namespace, source: str, question: Question) -> list[Measurement]:
    chosen = _pairs("--column", "ROLE=NAME", args.column)
    if not chosen.keys() <= numbers.UNITS.keys():
        raise InputError(f"--column: the roles are {', '.join(numbers.UNITS)}")
    units = _pairs("--unit", "ROLE=UNIT", args.unit)
    for role, unit in units.items():
        if role not in numbers.UNITS or not numbers.scale(role, unit):
            shown = printable(f"{role}={unit}", 40)
            raise InputError(f"--unit {shown}: give a role and a unit of it, as in time=ms")
    by = None if args.by is None else [name.strip() for name in args.by.split(",") if name.strip()]
    choices = table.Choices(
        chosen, _pairs("--where", "COLUMN=VALUE", args.where), by, args.decimal, units
    )
    found, notes = table.read(source, choices, question)
    for note in notes:
        common.warn(printable(note))
    return found


def _command(args: argparse.Namespace) -> str:
    """One that gives the same figures again, also if a default has changed by then."""
    words = ["gpuhooks", "sweep", "report", *args.sources]
    for name in (*_RECORDED, *_FOR_TABLES):
        value = getattr(args, name)
        for each in value if isinstance(value, list) else [value]:
            if each not in (None, False):
                words.append(_flag(name) if each is True else f"{_flag(name)}={each}")
    return shlex.join(words)


def _show(studies: list[tuple[str, Study]], args: argparse.Namespace) -> None:
    by_source: dict[str, list[Study]] = {}
    for source, study in studies:
        by_source.setdefault(source, []).append(study)
    if args.csv:
        text = result_csv.text(studies, _command(args))
        if args.csv == "-":
            sys.stdout.write(text)
        else:
            with replacing(args.csv) as file:
                file.write(text.encode())
    if args.json and studies[1:]:
        experiments = [{**study.to_dict(), "source": source} for source, study in studies]
        common.print_json({"format": FORMAT, "experiments": experiments})
    elif args.json:
        common.print_json(studies[0][1].to_dict())
    else:
        for number, (source, its) in enumerate(by_source.items()):
            heading = [*[""] * bool(number), f"{printable(source)}:"] if len(by_source) > 1 else []
            if args.csv != "-":
                common.print_lines(
                    [*heading, *(page.overview(its) if its[1:] else page.page(its[0]))]
                )
            elif notes := page.notes(its):
                common.print_lines([*heading, *notes], sys.stderr)


def _labelled(studies: list[tuple[str, Study]], labels: list[str]) -> dict[str, Study]:
    if len(studies) > plot.MAX_STUDIES:
        group = next((study.group for _, study in studies if study.group), {})
        one = " ".join(f"--where '{name}={value}'" for name, value in group.items())
        limit = f"a figure holds up to {plot.MAX_STUDIES} sweeps or experiments, not {len(studies)}"
        raise InputError(printable(f"{limit}: add {one}" if one else limit))
    if not labels:
        names = {source: os.path.basename(os.path.abspath(source)) for source, _ in studies}
        is_clear = len(set(names.values())) == len(names)
        for source, study in studies:
            own = [names[source] if is_clear else source] * (len(names) > 1 or not study.group)
            labels = [*labels, ", ".join([*own, *(f"{k}={v}" for k, v in study.group.items())])]
    if not len(studies) == len(labels) == len(set(labels)):
        raise InputError(f"give a different --label for each of the {len(studies)} sweeps")
    return {label: study for label, (_, study) in zip(labels, studies)}


def _draw(studies: dict[str, Study], args: argparse.Namespace) -> None:
    for label in [label for label, study in studies.items() if not study.runs]:
        common.warn(printable(f"{label} has no usable run, and is not in the figure"))
        del studies[label]
    words = caption.caption(studies, args.relative)
    drawn = plot.figure(studies, _kind(args.plot), "" if args.caption else words, args.relative)
    with replacing(args.plot) as file:
        file.write(drawn)
    if args.caption:
        with replacing(args.caption) as file:
            file.write(f"{words}\n".encode())
