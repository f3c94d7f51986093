"""The options with which `export` and `import` write rows."""

from __future__ import annotations

import argparse
import os
import sys

from gpuhooks.analysis.convert import dmon_text, writers
from gpuhooks.analysis.convert.table import Table
from gpuhooks.cli import common
from gpuhooks.system.errors import InputError
from gpuhooks.system.output import replacing
from gpuhooks.system.text import printable

_BY_ENDING = {
    ".csv": "csv", ".dmon": "dmon", ".txt": "dmon", ".log": "dmon", ".parquet": "parquet",
    ".db": "sqlite", ".sqlite": "sqlite", ".sqlite3": "sqlite",
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=("csv", "dmon", "sqlite", "parquet"),
        help="default: by the ending of FILE, and csv for standard output",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    parser.add_argument("--append", action="store_true", help="for sqlite: add to the table")
    parser.add_argument("--table", metavar="NAME", help="for sqlite (default: samples)")


def settle(args: argparse.Namespace) -> None:
    """Fill in `format` and `output`, and refuse what can't work before any row is read."""
    args.output = args.output or "-"
    if not args.format:
        ending = os.path.splitext(args.output)[1].lower()
        for_sqlite = args.append or args.table is not None
        otherwise = "sqlite" if for_sqlite else "csv" if args.output == "-" else None
        args.format = _BY_ENDING.get(ending, otherwise)
    if not args.format:
        name = printable(args.output)
        raise InputError(f"{name} names no format: add --format csv, dmon, sqlite or parquet")
    if args.format != "sqlite" and (args.append or args.table is not None):
        raise InputError("--append and --table are for --format sqlite")
    if args.table is not None and not (args.table and args.table.isprintable()):
        raise InputError("--table needs a name of printable characters")
    binary = args.format == "sqlite" or (args.format == "parquet" and sys.stdout.isatty())
    if binary and args.output == "-":
        raise InputError(f"--format {args.format} needs a file: add -o FILE")


def scratch_for(path: str) -> str | None:
    """A folder for temporary files as large as the output, or None for the usual one."""
    folder = os.path.dirname(os.path.realpath(path))
    plain = path != "-" and (os.path.isfile(path) or not os.path.exists(path))
    return folder if plain and os.access(folder, os.W_OK) else None


def write(table: Table, args: argparse.Namespace, path: str) -> None:
    if args.format == "sqlite":
        if count := writers.write_sqlite(table, path, args.table or table.name, args.append):
            common.warn(f"{count:,} rows of the same runs were there already, and are replaced")
        return
    with replacing(path) as file:
        if args.format == "parquet":
            writers.write_parquet(table, file, scratch_for(path))
        else:
            (dmon_text.write if args.format == "dmon" else writers.write_csv)(table, file)
