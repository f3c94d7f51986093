"""Turns the bytes of someone's own CSV table into a header and rows of cells."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Mapping
from itertools import islice

from gpuhooks.study.sweep import columns
from gpuhooks.system import decoding
from gpuhooks.system.errors import InputError

Row = tuple[int, list[str]]  # with the number of its line

MAX_BYTES, _MAX_ROWS, _MAX_COLUMNS, _MAX_CELLS = 16 * 2**20, 50_000, 1000, 2_000_000
_HEADER_WITHIN = 100
_MAX_CELL_CHARS = 1000  # the rest of a longer cell, such as a remark, tells us nothing
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum|mean|average):*")


def read(data: bytes, chosen: Mapping[str, str]) -> tuple[str, list[str], list[Row], list[str]]:
    """The delimiter, the header, the rows of data, and the lines that are totals or remarks."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError("it is a workbook or an archive: save the table as CSV")
    if len(data) > MAX_BYTES:
        raise InputError("it is larger than the limit of 16 MiB")
    if not (text := decoding.decode(data).replace("\0", "").rstrip("\x1a")).strip():
        raise InputError("it is empty")
    # The header is the first row, under any delimiter, that names all that is needed.
    where, nearest = "it has no header", list(columns.NEEDS)
    for delimiter in sorted(",;\t|", key=text.count, reverse=True):
        for number, cells in islice(rows := _rows(text, delimiter), _HEADER_WITHIN):
            header = [cell.lstrip("# ") for cell in cells]
            if not (lacks := columns.lacking(columns.candidates(header, chosen))):
                return delimiter, header, *_data(rows, header)
            if len(lacks) < len(nearest) and header[1:]:
                where, nearest = f"the header on line {number} has no column", lacks
    raise InputError(f"{where} for {', nor for '.join(nearest)}; see --column ROLE=NAME")


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if len(cells) > _MAX_COLUMNS and any(cells[_MAX_COLUMNS:]):
                raise csv.Error(f"it has more than the limit of {_MAX_COLUMNS:,} columns")
            bare = (cell[:_MAX_CELL_CHARS].strip("\ufeff\u200b") for cell in cells[:_MAX_COLUMNS])
            yield reader.line_num, [" ".join(cell.split()) for cell in bare]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from None


def _data(rows: Iterator[Row], header: list[str]) -> tuple[list[Row], list[str]]:
    kept, skipped, size = [], [], 0
    for number, cells in rows:
        if (size := size + max(len(header), len(cells))) > _MAX_CELLS:
            raise InputError(f"it has more than the limit of {_MAX_CELLS:,} cells")
        filled = [cell for cell in cells if cell.strip("-=: ")]
        if not filled or filled[0].startswith("#") or filled == [*filter(None, header)]:
            continue
        if not (filled[1:] or filled[0][0].isdigit()) or _TOTAL.fullmatch(filled[0]):
            skipped.append(str(number))
        elif any(cells[len(header) :]):
            counts = f"line {number} has {len(cells)} cells, and the header {len(header)}"
            raise InputError(f"{counts}: a cell with the delimiter in it needs quotes")
        else:
            kept.append((number, cells + [""] * (len(header) - len(cells))))
        if len(kept) + len(skipped) > _MAX_ROWS:
            raise InputError(f"it has more than the limit of {_MAX_ROWS:,} rows")
    if not kept:
        raise InputError("it has a header, but no rows")
    return kept, skipped
