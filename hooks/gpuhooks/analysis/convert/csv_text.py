"""Rows as CSV, either for a user or on their way to DuckDB."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from gpuhooks.analysis.convert.table import TEXT, Cell, Table
from gpuhooks.records.rows import safe_cell


def blocks(table: Table, is_final: bool) -> Iterator[bytes]:
    """The header and then the rows. With `is_final`, no text is left that could be a formula."""
    texts = [at for at, kind in enumerate(table.columns.values()) if is_final and kind == TEXT]

    def safe(row: Sequence[Cell]) -> Sequence[object]:
        cells: list[object] = list(row)
        for at in texts:
            cells[at] = safe_cell(cells[at])
        return cells

    yield _lines([list(table.columns)])
    found = table.in_bulk(is_final) if table.in_bulk else table.rows
    for kind, parts in itertools.groupby(found, type):
        if kind is bytes:
            yield from cast("Iterator[bytes]", parts)
        else:
            while batch := list(itertools.islice(parts, 1000)):
                yield _lines(map(safe, batch))


def start(cells: Sequence[Cell], is_final: bool) -> bytes:
    """The first cells of a line, with the comma after them."""
    return _lines([[*(map(safe_cell, cells) if is_final else cells), None]])[:-1]


def _lines(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
