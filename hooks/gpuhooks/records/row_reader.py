"""Reads a file of rows that its user may have edited, or replaced with anything."""

from __future__ import annotations

import bisect
import contextlib
import csv
import gzip
import io
import itertools
import os
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_MIB = 2**20
_MAX_LINE, _MAX_COLUMNS = 2**16, 256
# Any file of the default size limit is read. A larger one must be packed no tighter than real rows.
_ALWAYS_BYTES, _MAX_RATIO = 128 * _MIB, 100
_SHORTEST_ROW = 32
_BLOCK, _BULK_BLOCK = 2**15, 2**18

Windows = Sequence[tuple[float, float]]
# Is given the header and some whole lines. It answers for them all, or leaves them with None.
Bulk = Callable[[list[str], str], "bytes | None"]


class _OverLimit(Exception):
    pass


def read(
    path: str, max_bytes: int, first_lines: int | None, near: Windows | None
) -> Iterator[dict[str, str]]:
    with _opened(path, max_bytes, is_read_whole=first_lines is None) as text:
        lines = _lines(text) if near is None else _lines_near(text, near)
        yield from _rows(itertools.islice(lines, first_lines), [])


def read_in_bulk(path: str, max_bytes: int, bulk: Bulk) -> Iterator[dict[str, str] | bytes]:
    """As `read`, but with the answers of `bulk` in place of the rows that it takes."""
    with _opened(path, max_bytes, is_read_whole=True, room=_ALWAYS_BYTES) as text:
        header: list[str] = []
        block = text.readline(_MAX_LINE)
        while block:
            is_whole = block[-1] == "\n"
            if is_whole and (taken := bulk(header, block)):
                yield taken
            else:
                yield from _rows(_lines(io.StringIO(block, newline="\n")), header)
            if not is_whole:  # The rest of its last line may have been written since.
                return
            block = text.read(_BULK_BLOCK if header else 0) + text.readline(_MAX_LINE)


@contextlib.contextmanager
def _opened(
    path: str, max_bytes: int, is_read_whole: bool, room: int = 0
) -> Iterator[io.TextIOBase]:
    # The packed file is in place before the plain one goes.
    for suffix in ("", ".gz"):
        try:
            fd = os.open(path + suffix, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
        except FileNotFoundError:
            continue
        try:
            if not stat.S_ISREG((status := os.fstat(fd)).st_mode):
                raise _OverLimit("is not a plain file")
            if status.st_size > max_bytes:
                raise _OverLimit(f"is larger than the limit of {max_bytes // _MIB:,} MiB")
            with open(fd, "rb", closefd=False) as raw:
                kept = None
                if suffix and is_read_whole:
                    limit = min(max(_ALWAYS_BYTES, _MAX_RATIO * status.st_size), max_bytes)
                    kept = _check_unpacked(raw, limit, room)
                    raw.seek(0)
                file = kept or (gzip.GzipFile(fileobj=raw) if suffix else raw)
                yield io.TextIOWrapper(file, "utf-8", "replace")
        except _OverLimit as error:
            raise Failure(f"{printable(path)}{suffix} {error}") from None
        except (EOFError, csv.Error, gzip.BadGzipFile, zlib.error) as error:
            raise Failure(f"{printable(path)}{suffix} is damaged: {error}") from None
        finally:
            os.close(fd)
        return
    yield io.StringIO()


def _check_unpacked(raw: BinaryIO, limit: int, room: int) -> io.BytesIO | None:
    """Unpacking is a hundred times as quick as parsing, so a bomb is found before the first row.

    Return the text if it is whole and fits in `room`, so that it need not be unpacked again.
    """
    size, lines, kept = 0, 0, io.BytesIO()
    member = zlib.decompressobj(wbits=31)
    while packed := member.unused_data or member.unconsumed_tail or raw.read(2**14):
        if member.eof:
            member = zlib.decompressobj(wbits=31)
        block = member.decompress(packed, _MIB)
        size, lines = size + len(block), lines + block.count(b"\n")
        if size > limit:
            raise _OverLimit(f"unpacks to more than its limit of {limit // _MIB:,} MiB")
        if lines > limit // _SHORTEST_ROW:
            raise _OverLimit(f"unpacks to more than its limit of {limit // _SHORTEST_ROW:,} lines")
        if size <= room:
            kept.write(block)
    kept.seek(0)
    return kept if member.eof and size <= room else None


def _lines(text: io.TextIOBase) -> Iterator[str]:
    return iter(lambda: text.readline(_MAX_LINE), "")


def _lines_near(text: io.TextIOBase, windows: Windows) -> Iterator[str]:
    """Of a block that touches no window, only one tick is parsed. That is twenty times as quick."""
    head = list(itertools.islice(_lines(text), 2))
    yield from head
    if not any(line.startswith("time,elapsed_s,") for line in head):  # Its columns were moved.
        yield from _lines(text)
    ends = [end for _, end in windows]
    while block := text.read(_BLOCK):
        lines = io.StringIO(block + text.readline(_MAX_LINE), newline="\n").readlines()
        try:
            first, last = (float(line.split(",", 2)[1]) for line in (lines[0], lines[-1]))
        except (IndexError, ValueError):  # It was edited.
            yield from lines
            continue
        at = bisect.bisect_left(ends, first)
        if lines[-1][-1] != "\n" or (at < len(windows) and windows[at][0] <= last):
            yield from lines
        else:  # The block may begin in the middle of its first tick.
            ticks = itertools.groupby(lines, lambda line: line.partition(",")[0])
            for _, tick in itertools.islice(ticks, 1, 2):
                yield from tick


def _rows(lines: Iterator[str], header: list[str]) -> Iterator[dict[str, str]]:
    """An empty `header` is filled from the first line that is no comment."""
    for line in lines:
        if line[-1] != "\n":
            if len(line) >= _MAX_LINE:
                raise _OverLimit("has a line that is longer than the limit of 64 KiB")
            return  # it is still being written
        if line[0] in "#\n":
            continue
        # Each line by itself, or an open quote could join them without end.
        cells = next(csv.reader([line[:-1]])) if '"' in line else line[:-1].split(",")
        if len(cells) > _MAX_COLUMNS:
            raise _OverLimit(f"has more than the limit of {_MAX_COLUMNS} columns")
        if header:
            yield dict(zip(header, itertools.chain(cells, itertools.repeat(""))))
        else:
            header += cells
