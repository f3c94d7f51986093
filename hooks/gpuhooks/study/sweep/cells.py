"""Turns the bytes of someone's own CSV table into a header and rows of cells."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Mapping

from gpuhooks.study.sweep import columns
from gpuhooks.system import decoding
from gpuhooks.system.errors import InputError

Row = tuple[int, list[str]]  # with the number of its line

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100
MAX_BYTES, _MAX_ROWS, _MAX_COLUMNS, _MAX_CELLS = 16 * 2**20, 50_000, 1000, 2_000_000
_MAX_CELL_CHARS = 1000  # the rest of a longer cell, such as a remark, tells us nothing
_SUMMARY_ROW = re.compile(r"(grand |sub)?(totals?|sum|mean|average)\b", re.IGNORECASE)


def read(
    data: bytes, chosen: Mapping[str, str], notes: list[str]
) -> tuple[str, list[str], list[Row]]:
    """The delimiter, the header and the rows of data."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError("it is a workbook or an archive: save the table as CSV")
    if len(data) > MAX_BYTES:
        raise InputError("it is larger than the limit of 16 MiB")
    text = decoding.decode(data).replace("\0", "").rstrip("\x1a")
    delimiter, header, rows = _split(text, chosen)
    if not (rows := list(_data_rows(rows, header, notes))):
        raise InputError("it has a header, but no rows")
    return delimiter, header, rows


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


def _split(text: str, chosen: Mapping[str, str]) -> tuple[str, list[str], list[Row]]:
    """The header is the first row, under any delimiter, that names all that is needed."""
    nearest: tuple[int, list[str]] = (0, list(columns.NEEDS))
    for delimiter in sorted(_DELIMITERS, key=text.count, reverse=True):
        rows = _rows(text, delimiter)
        for _, (number, cells) in zip(range(_HEADER_WITHIN), rows):
            header = [cell.lstrip("# ") for cell in cells]
            if not (lacks := columns.lacking(columns.candidates(header, chosen))):
                return delimiter, header, _within_limits(rows, len(header))
            if len(lacks) < len(nearest[1]) and header[1:]:
                nearest = number, lacks
    if not text.strip():
        raise InputError("it is empty")
    where = f"the header on line {nearest[0]} has no column" if nearest[0] else "it has no header"
    raise InputError(f"{where} for {', nor for '.join(nearest[1])}; see --column ROLE=NAME")


def _within_limits(rows: Iterator[Row], width: int) -> list[Row]:
    kept, size = [], 0
    for number, cells in rows:
        if (size := size + max(width, len(cells))) > _MAX_CELLS:
            raise InputError(f"it has more than the limit of {_MAX_CELLS:,} cells")
        if any(cells):
            kept.append((number, cells))
        if len(kept) > _MAX_ROWS:
            raise InputError(f"it has more than the limit of {_MAX_ROWS:,} rows")
    return kept


def _data_rows(rows: list[Row], header: list[str], notes: list[str]) -> Iterator[Row]:
    skipped = []
    for number, cells in rows:
        filled = [cell for cell in cells if cell.strip("-=: ")]
        if not filled or filled[0].startswith("#") or filled == [name for name in header if name]:
            continue
        is_prose = len(filled) == 1 and not filled[0][0].isdigit()
        if is_prose or _SUMMARY_ROW.fullmatch(filled[0].rstrip(":")):
            skipped.append(str(number))
        elif any(cells[len(header) :]):
            raise InputError(
                f"line {number} has {len(cells)} cells, and the header {len(header)}: "
                "a cell with the delimiter in it needs quotes"
            )
        else:
            yield number, cells + [""] * (len(header) - len(cells))
    if skipped:
        notes.append(f"skipped as totals or remarks: line {', '.join(skipped[:20])}")
