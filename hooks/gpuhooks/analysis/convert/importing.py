"""Sums up a saved log of nvidia-smi's or dcgmi's, and converts it if asked."""

from __future__ import annotations

import collections
import contextlib
import datetime
import gzip
import io
import itertools
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from gpuhooks.analysis.convert import dcgm, dmon, log_reader, query_gpu, unnamed_gpus
from gpuhooks.analysis.convert.destination import Destination
from gpuhooks.analysis.convert.dmon_block import Block
from gpuhooks.analysis.convert.dmon_rows import DmonRows
from gpuhooks.analysis.convert.gpu_log import GpuFigures
from gpuhooks.analysis.convert.log_reader import MAX_LINE, LogReader
from gpuhooks.analysis.json_form import JsonObject, fields_of
from gpuhooks.analysis.report.formatting import count
from gpuhooks.system import decoding
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable, table

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_NULS = 2**30
_KINDS = (dmon.Reader, dcgm.Reader, query_gpu.Reader)
_LOOK_AHEAD = 100


@dataclass(frozen=True)
class Source:
    """The file, and what the user says of it where the file itself does not tell."""

    path: str  # A dash is standard input.
    columns: Sequence[str] = ()
    interval_s: float | None = None
    start: datetime.datetime | None = None
    gpu_count: int | None = None
    interval_is_bare: bool = False  # dmon's is in seconds, and dcgmi's in milliseconds.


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
    reader, lines = _reader_for(source)
    if source.interval_is_bare and not isinstance(reader, dmon.Reader):
        raise InputError("--interval needs a unit for this log, as in 2000ms or 2s")
    found: Iterable[log_reader.Row | Block]
    if isinstance(reader, query_gpu.Reader):
        found = unnamed_gpus.told_apart(reader.rows(lines), reader, source.gpu_count, warn)
    elif source.gpu_count:
        raise InputError("--gpus is for a log of --query-gpu whose rows name no GPU")
    elif isinstance(reader, dmon.Reader):
        found = reader.rows_and_blocks(lines)
    else:
        found = reader.rows(lines)
    with contextlib.ExitStack() as stack:
        spill = None
        if destination:
            spill = stack.enter_context(tempfile.TemporaryFile(dir=destination.scratch))
        rows = DmonRows(reader, source.interval_s, source.start, spill)
        batches, is_written = rows.read(found), False
        if destination and destination.format == "parquet" and destination.scratch:
            # DuckDB has a thread of its own, and a plain file can be begun again.
            is_written = rows.write_early(batches, lambda table: destination.write(table, warn))
        collections.deque(batches, maxlen=0)
        gpus = rows.figures()
        if reader.skipped:
            why = "; ".join(reader.why_skipped)
            if reader.skipped > len(reader.why_skipped):
                why += "; ..."
            warn(f"{reader.path}: skipped {count(reader.skipped, 'line')}: {why}")
        if source.start and rows.dated:
            warn("the rows have their own dates, so --start is not used")
        if any(
            gpu.interval_assumed and gpu.energy_j and gpu.energy_source == "power" for gpu in gpus
        ):
            warn("the rows give no interval, so energy assumes one a second (see --interval)")
        if destination and not is_written:
            destination.write(rows.table(reader.path, reader.simulated), warn)
    return ImportSummary(sum(gpu.samples for gpu in gpus), reader.skipped, reader.simulated, gpus)


def _reader_for(source: Source) -> tuple[LogReader, Iterator[str]]:
    """The first header tells the kind of log, unless it is a single query ahead of another log."""
    path, lines = printable(source.path), _lines(source.path)
    if "gpu" in source.columns:
        return dmon.Reader(path, source.columns), lines
    if "entity" in source.columns:
        return dcgm.Reader(path, source.columns[1:]), lines
    if source.columns:
        return query_gpu.Reader(path, source.columns), lines
    probes, seen = [kind(path) for kind in _KINDS], set()
    held: list[str] = []
    chars, last = 0, log_reader.MAX_ROWLESS_LINES
    for line in lines:
        held.append(line)
        bare = log_reader.LITTER.sub("", line).rstrip()
        if bare and (kinds := [type(probe) for probe in probes if probe.take_header(bare)]):
            seen.update(kinds)
            last = min(last, len(held) + (_LOOK_AHEAD if kinds == [query_gpu.Reader] else 0))
        if len(held) >= last or (chars := chars + len(line)) > log_reader.MAX_ROWLESS_CHARS:
            break
    kind = next((kind for kind in _KINDS if kind in seen), dmon.Reader)
    return kind(path), itertools.chain(held, lines)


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
    hole, nuls = "\0" * MAX_LINE, 0
    while line := text.readline(MAX_LINE):
        if line == hole:
            if (nuls := nuls + len(line)) > _MAX_NULS:
                raise InputError(f"{name}: it has more than the limit of 1 GiB of NUL bytes")
            continue
        if len(line) == MAX_LINE and line[-1] != "\n":
            line = line.replace("\0", "") + text.readline(MAX_LINE).replace("\0", "")
            if len(line) >= MAX_LINE:
                raise InputError(f"{name}: a line is longer than the limit of 64 KiB")
        yield line


def page(summary: ImportSummary) -> list[str]:
    rows: list[Sequence[object]] = [("GPU", "Samples", "Mean W", "~Joules", "Util %", "Peak MiB")]
    rows += [
        (g.label, g.samples, g.power_mean_w, g.energy_j, g.util_mean_pct, g.memory_peak_mib)
        for g in summary.gpus
    ]
    lines = table(rows, right=range(6))
    if summary.simulated:
        lines.append("These GPUs were simulated.")
    return lines
