"""The options with which `export` and `import` write rows."""

from __future__ import annotations

import argparse

from gpuhooks.analysis.convert import destination


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=destination.FORMATS,
        help="default: by the ending of FILE, and csv for standard output",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    parser.add_argument("--append", action="store_true", help="for sqlite: add to the table")
    parser.add_argument("--table", metavar="NAME", help="for sqlite (default: samples)")


def any_given(args: argparse.Namespace) -> bool:
    return bool(args.format or args.output or args.append or args.table)


def given(args: argparse.Namespace) -> destination.Destination:
    return destination.choose(args.output or "-", args.format, args.append, args.table)
