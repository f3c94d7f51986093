"""Sums up a saved file of dmon's or pmon's output, and converts it if asked."""

from __future__ import annotations

import contextlib
import datetime
import gzip
import io
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from gpuhooks.analysis.convert import dmon
from gpuhooks.analysis.convert.destination import Destination
from gpuhooks.analysis.convert.dmon_rows import DmonRows, GpuFigures
from gpuhooks.analysis.json_form import JsonObject, fields_of
from gpuhooks.analysis.report.formatting import count
from gpuhooks.system import decoding
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable, table

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_NULS = 2**30


@dataclass(frozen=True)
class Source:
    """The file, and what the user says of it where the file itself does not tell."""

    path: str  # A dash is standard input.
    columns: Sequence[str] = ()
    interval_s: float | None = None
    start: datetime.datetime | None = None


@dataclass(frozen=True)
class ImportSummary:
    rows: int
    skipped_lines: int
    simulated: bool
    gpus: list[GpuFigures]

    def to_dict(self) -> JsonObject:
        return fields_of(self)


def import_file(
    source: Source, destination: Destination | None, warn: Callable[[str], None]
) -> ImportSummary:
    reader = dmon.Reader(printable(source.path), source.columns)
    with contextlib.ExitStack() as stack:
        spill = None
        if destination:
            spill = stack.enter_context(tempfile.TemporaryFile(dir=destination.scratch))
        rows = DmonRows(reader.path, source.interval_s, source.start, spill)
        rows.read(reader.rows(_lines(source.path)))
        gpus = rows.figures()
        if reader.skipped:
            why = "; ".join(reader.why_skipped)
            if reader.skipped > len(reader.why_skipped):
                why += "; ..."
            warn(f"{reader.path}: skipped {count(reader.skipped, 'line')}: {why}")
        if source.start and rows.dated:
            warn("the rows have their own dates, so --start is not used")
        if any(gpu.interval_assumed and gpu.energy_j for gpu in gpus):
            warn("the rows give no interval, so energy assumes one a second (see --interval)")
        if destination:
            destination.write(rows.table(reader.path, reader.simulated), warn)
    return ImportSummary(sum(gpu.samples for gpu in gpus), reader.skipped, reader.simulated, gpus)


def _lines(path: str) -> Iterator[str]:
    try:
        with contextlib.ExitStack() as stack:
            if path == "-":
                file = cast(io.BufferedReader, sys.stdin.buffer)
            else:
                file = stack.enter_context(open(path, "rb"))
            if file.peek(2).startswith(_GZIP_MAGIC):
                file = cast(io.BufferedReader, gzip.GzipFile(fileobj=file))
            yield from _within_limits(decoding.as_text(file), printable(path))
    except OSError as error:
        raise InputError(f"{printable(path)}: {error.strerror or error}") from None
    except (EOFError, zlib.error) as error:  # The gzip file is cut short, or damaged.
        raise InputError(f"{printable(path)}: {error}") from None


def _within_limits(text: io.TextIOBase, name: str) -> Iterator[str]:
    """logrotate's copytruncate leaves as many NUL bytes as the file was long, which are no line."""
    hole, nuls = "\0" * dmon.MAX_LINE, 0
    while line := text.readline(dmon.MAX_LINE):
        if line == hole:
            if (nuls := nuls + len(line)) > _MAX_NULS:
                raise InputError(f"{name}: it has more than the limit of 1 GiB of NUL bytes")
            continue
        if len(line) == dmon.MAX_LINE and line[-1] != "\n":
            line = line.replace("\0", "") + text.readline(dmon.MAX_LINE).replace("\0", "")
            if len(line) >= dmon.MAX_LINE:
                raise InputError(f"{name}: a line is longer than the limit of 64 KiB")
        yield line


def page(summary: ImportSummary) -> list[str]:
    rows: list[Sequence[object]] = [("GPU", "Samples", "Mean W", "~Joules", "Util %", "Peak MiB")]
    rows += [
        (g.nvml_index, g.samples, g.power_mean_w, g.energy_j, g.util_mean_pct, g.memory_peak_mib)
        for g in summary.gpus
    ]
    lines = table(rows, right=range(6))
    if summary.simulated:
        lines.append("These GPUs were simulated.")
    return lines
