"""gpuhooks import"""

from __future__ import annotations

import argparse
import codecs
import contextlib
import datetime
import gzip
import io
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any

from gpuhooks.analysis.convert import dmon
from gpuhooks.analysis.convert.imported import Imported
from gpuhooks.analysis.report.parts import Report
from gpuhooks.analysis.report.words import count
from gpuhooks.cli import common, outputs
from gpuhooks.policy.values import parse_duration
from gpuhooks.system.errors import InputError
from gpuhooks.system.output import same_file
from gpuhooks.system.text import printable, table

HELP = "sum up or convert the saved output of nvidia-smi dmon or pmon"
EXAMPLE = """\
gpuhooks import dmon.txt
gpuhooks import dmon.txt --start 2026-03-01T14:00 --interval 5s -o study.db --append
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="or - for standard input")
    parser.add_argument(
        "--interval", metavar="TIME", help="dmon's -d (default: from its times, else 1s)"
    )
    parser.add_argument(
        "--start", metavar="TIME", help="of rows that have no date, such as 2026-03-01T14:00"
    )
    parser.add_argument(
        "--columns", metavar="NAMES", help="of rows that have no header, such as gpu,pwr,gtemp"
    )
    outputs.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    interval_s = parse_duration(args.interval) if args.interval else None
    if interval_s == 0:
        raise InputError("--interval must be more than 0")
    if converting := bool(args.format or args.output or args.append or args.table):
        outputs.settle(args)
        _check_output(args)
    reader = dmon.Reader(printable(args.file), _columns(args.columns))
    with contextlib.ExitStack() as stack:
        spill = None
        if converting:
            spill = stack.enter_context(
                tempfile.TemporaryFile(dir=outputs.scratch_for(args.output))
            )
        imported = Imported(interval_s, _start(args.start), spill)
        imported.read(reader.rows(_lines(args.file)))
        figures = imported.figures()
        if reader.skipped:
            more = "; ..." * (reader.skipped > len(reader.why_skipped))
            why = "; ".join(reader.why_skipped) + more
            common.warn(f"{reader.path}: skipped {count(reader.skipped, 'line')}: {why}")
        if args.start and imported.dated:
            common.warn("the rows have their own dates, so --start is not used")
        if any(gpu["interval_assumed"] and gpu["energy_j"] for gpu in figures):
            common.warn(
                "the rows give no interval, so energy assumes one a second (see --interval)"
            )
        if converting:
            outputs.write(imported.table(reader.path, reader.simulated), args, args.output)
    if args.output != "-":
        _print_summary(figures, reader, args.json)
    return 0


def _check_output(args: argparse.Namespace) -> None:
    if args.json and args.output == "-":
        raise InputError("--json and the rows can't share standard output: add -o FILE")
    if same_file(args.file, args.output):
        raise InputError(f"{printable(args.output)} is the file to be read: name another")


def _columns(text: str | None) -> list[str]:
    names = re.findall(r"[^\s,#]+", (text or "").lower())
    valid = all(map(dmon.NAME.fullmatch, names)) and len(set(names)) == len(names)
    if text is not None and not (valid and "gpu" in names):
        raise InputError("--columns takes dmon's names, each once and gpu among them: gpu,pwr,sm")
    return names


def _start(text: str | None) -> datetime.datetime | None:
    try:
        start = text and datetime.datetime.fromisoformat(re.sub("Z$", "+00:00", text)).astimezone()
    except (ValueError, OverflowError):
        raise InputError(
            f"--start {printable(text or '', 40)}: write it as 2026-03-01T14:00:00"
        ) from None
    return start or None


def _lines(path: str) -> Iterator[str]:
    try:
        with contextlib.ExitStack() as stack:
            raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = gzip.GzipFile(fileobj=raw)
            # PowerShell's > writes UTF-16.
            wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", "replace")
            yield from iter(lambda: text.readline(dmon.MAX_LINE), "")
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        raise InputError(f"{printable(path)}: {why}") from None


def _print_summary(figures: list[Report], reader: dmon.Reader, as_json: bool) -> None:
    if as_json:
        rows = sum(gpu["samples"] for gpu in figures)
        about = {"skipped_lines": reader.skipped, "simulated": reader.simulated}
        common.print_json({"rows": rows, **about, "gpus": figures})
        return
    keys = ("nvml_index", "samples", "power_mean_w", "energy_j", "util_mean_pct", "memory_peak_mib")
    heading = ("GPU", "Samples", "Mean W", "~Joules", "Util %", "Peak MiB")
    common.print_lines(table([heading, *([g[key] for key in keys] for g in figures)], range(6)))
    common.print_lines(["These GPUs were simulated."] * reader.simulated)
