"""gpuhooks import"""

from __future__ import annotations

import argparse
import datetime
import re

from gpuhooks.analysis.convert import dmon, importing, query_gpu
from gpuhooks.cli import common, output_options
from gpuhooks.policy.values import parse_duration
from gpuhooks.system.errors import InputError
from gpuhooks.system.output import same_file
from gpuhooks.system.text import printable

HELP = "sum up or convert a saved log of nvidia-smi or dcgmi dmon"
EXAMPLE = """\
gpuhooks import dmon.txt
gpuhooks import dmon.txt --start 2026-03-01T14:00 --interval 5s -o study.db --append
gpuhooks import noheader.csv --columns timestamp,index,power.draw
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="or - for standard input")
    parser.add_argument(
        "--interval", metavar="TIME", help="between rows (default: from its times, else 1s)"
    )
    parser.add_argument(
        "--start", metavar="TIME", help="of rows that have no date, such as 2026-03-01T14:00"
    )
    parser.add_argument(
        "--columns", metavar="NAMES", help="of rows that have no header, such as gpu,pwr,gtemp"
    )
    parser.add_argument(
        "--gpus", type=int, metavar="N", help="how many take turns in rows that name no GPU"
    )
    output_options.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    interval_s = parse_duration(args.interval) if args.interval else None
    if interval_s == 0:
        raise InputError("--interval must be more than 0")
    if args.gpus is not None and args.gpus < 1:
        raise InputError("--gpus must be at least 1")
    destination = None
    if output_options.any_given(args):
        destination = output_options.given(args)
        _check_output(args, destination.path)
    is_bare = bool(args.interval) and not args.interval.strip()[-1].isalpha()
    source = importing.Source(
        args.file, _columns(args.columns), interval_s, _start(args.start), args.gpus, is_bare
    )
    summary = importing.import_file(source, destination, common.warn)
    if args.json:
        common.print_json(summary.to_dict())
    elif not destination or destination.path != "-":
        common.print_lines(importing.page(summary))
    return 0


def _check_output(args: argparse.Namespace, path: str) -> None:
    if args.json and path == "-":
        raise InputError("--json and the rows can't share standard output: add -o FILE")
    if same_file(args.file, path):
        raise InputError(f"{printable(path)} is the file to be read: name another")


def _columns(text: str | None) -> list[str]:
    if text is None:
        return []
    names = re.findall(r"[^\s,#]+", re.sub(r"\[[^][]*\]", "", text).lower())
    is_dmons = ("gpu" in names or names[:1] == ["entity"]) and all(map(dmon.NAME.fullmatch, names))
    if len(set(names)) < len(names) or not (is_dmons or query_gpu.is_header(names)):
        raise InputError(
            "--columns takes each name once: dmon's with gpu among them (gpu,pwr,sm), those of "
            "--query-gpu (timestamp,index,power.draw), or entity and then dcgmi's (entity,POWER)"
        )
    return names


def _start(text: str | None) -> datetime.datetime | None:
    if not text:
        return None
    try:
        return datetime.datetime.fromisoformat(re.sub("Z$", "+00:00", text)).astimezone()
    except (ValueError, OverflowError):
        shown = printable(text, 40)
        raise InputError(f"--start {shown}: write it as 2026-03-01T14:00:00") from None
