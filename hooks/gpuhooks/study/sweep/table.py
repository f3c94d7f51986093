"""Reads a CSV table of someone's own results: a row for each run, or for each setting."""

from __future__ import annotations

import contextlib
import csv
import io
import os
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpuhooks.records.sweep import Point
from gpuhooks.study.sweep import columns, numbers
from gpuhooks.study.sweep.columns import Column
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.study.sweep.plan import MAX_RUNS
from gpuhooks.system import decoding
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

Row = tuple[int, list[str]]  # with the number of its line

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100
_MAX_BYTES, _MAX_ROWS, _MAX_COLUMNS, _MAX_CELLS = 16 * 2**20, 50_000, 1000, 2_000_000
_MAX_CELL_CHARS = 1000  # the rest of a longer cell, such as a remark, tells us nothing
_SUMMARY_ROW = re.compile(r"(grand |sub)?(totals?|sum|mean|average)\b", re.IGNORECASE)
_OF_A_REPEAT = {
    "repeat", "repeats", "repetition", "rep", "replicate", "run", "runs", "trial", "sample", "seed",
    "iteration", "iter", "id", "job", "index", "date", "timestamp", "host", "node", "temp",
    "temperature", "note", "notes", "comment", "comments",
}  # fmt: skip


@dataclass(frozen=True)
class Choices:
    """What the user says of a table, where its header would not tell."""

    columns: Mapping[str, str] = field(default_factory=dict)  # names, by role
    where: Mapping[str, str] = field(default_factory=dict)
    by: Sequence[str] | None = None
    decimal: str | None = None


def read(path: str, choices: Choices) -> tuple[list[Measurement], list[str]]:
    """Return the runs, and notes on how the table was understood. A dash is standard input."""
    if path != "-" and not os.path.exists(path):
        raise InputError(f"{printable(path)}: no such folder or table")
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    try:
        return _parse(data, choices)
    except InputError as error:
        raise InputError(printable(f"{path}: {error}")) from None


def _parse(data: bytes, choices: Choices) -> tuple[list[Measurement], list[str]]:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError("it is a workbook or an archive: save the table as CSV")
    if len(data) > _MAX_BYTES:
        raise InputError("it is larger than the limit of 16 MiB")
    text = decoding.decode(data).replace("\0", "").rstrip("\x1a")
    delimiter, header, rows = _split(text, choices.columns)
    for name in choices.columns.values():
        _position(header, name)
    notes: list[str] = []
    rows = list(_data_rows(rows, header, notes))
    if not rows:
        raise InputError("it has a header, but no rows")
    used = _columns(header, rows, choices.columns)
    notes.insert(0, _understood(used))
    for name, wanted in choices.where.items():
        at = _position(header, name)
        known = list(dict.fromkeys(cells[at] for _, cells in rows))
        rows = [row for row in rows if _folded(row[1][at]) == _folded(wanted)]
        if not rows:
            raise InputError(f"no row has {name}={wanted}: choose from {', '.join(known[:12])}")
    cells = (row[column.at] for _, row in rows for column in used.values())
    mark = choices.decimal or numbers.decimal_mark(cells, delimiter)
    runs = [_run(row, used, mark) for row in rows]
    if len({tuple(run.point.swept()) for run in runs}) > 1:
        raise InputError("its power limits are partly watts and partly percentages")
    if choices.by is None:
        taken = {column.at for column in used.values()}
        spare = [at for at in range(len(header)) if at not in taken]
        by = [at for at in spare if _names_experiments(header[at], [r[at] for _, r in rows], runs)]
    else:
        by = [_position(header, name) for name in choices.by]
    for at in by:
        spelled = Counter(row[at] for _, row in rows)
        usual = {_folded(cell): cell for cell, _ in reversed(spelled.most_common())}
        for run, (_, row) in zip(runs, rows):
            run.group[header[at]] = usual[_folded(row[at])]
        others = (cell for cell in spelled if usual[_folded(cell)] != cell)
        notes += [f"'{cell}' is taken as '{usual[_folded(cell)]}'" for cell in others][:5]
    if (settings := len({(*run.group.values(), run.point) for run in runs})) > MAX_RUNS:
        raise InputError(f"it has more than the limit of {MAX_RUNS:,} settings")
    if settings < len(runs):
        notes.append("rows with the same setting are taken as repeats; --by COLUMN parts them")
    return runs, notes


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
    nearest: tuple[int, list[str]] = (0, columns.lacking({}))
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


def _folded(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).casefold().rstrip(".")


def _columns(header: list[str], rows: list[Row], chosen: Mapping[str, str]) -> dict[str, Column]:
    """An empty column does not count. A row of units beneath the header is taken from `rows`."""
    found = {}
    for role, named in columns.candidates(header, chosen).items():
        if filled := [c for c in named if not all(numbers.is_unknown(r[c.at]) for _, r in rows)]:
            found[role] = filled
    if lacks := columns.lacking(found):
        raise InputError(f"the column for {lacks[0]} is empty")
    used = columns.settle(found)
    units = {role: rows[0][1][column.at].strip("[]()") for role, column in used.items()}
    units = {role: unit for role, unit in units.items() if not numbers.is_unknown(unit)}
    if rows[1:] and all(columns.scale(role, unit) for role, unit in units.items()):
        del rows[0]
        used |= {role: replace(used[role], unit=unit) for role, unit in units.items()}
    return used


def _position(header: list[str], name: str) -> int:
    names = [cell.casefold() for cell in header]
    if name.casefold() not in names:
        raise InputError(f"it has no column {name}: choose from {', '.join(filter(None, header))}")
    return names.index(name.casefold())


def _understood(used: Mapping[str, Column]) -> str:
    usual = {"time": "seconds", "energy": "joules", "power": "watts"}
    phrases = [
        f"{role}={column.name}"
        + (f" (as {usual[role]})" if role in usual and not column.unit else "")
        for role, column in used.items()
    ]
    return f"columns: {', '.join(phrases)}"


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


def _run(row: Row, used: Mapping[str, Column], mark: str | None) -> Measurement:
    number, cells = row
    found: dict[str, float | None] = {}
    for role, column in used.items():
        try:
            found[role] = numbers.parse(cells[column.at], column, mark)
            if role in ("clock", "limit") and not found[role]:
                raise ValueError("is no setting")
        except ValueError as error:
            cell = printable(cells[column.at], 40)
            raise InputError(f"line {number}: '{cell}' under {column.name} {error}") from None
    limit = used.get("limit")
    percent = limit and (limit.unit in ("pct", "percent", "%") or "%" in cells[limit.at])
    mhz, cap = found.get("clock"), found.get("limit")
    point = Point(mhz, power_limit_pct=cap) if percent else Point(mhz, cap)
    time_s, watts = found["time"], found.get("power")
    return Measurement(
        point,
        f"line {number}",
        time_s=time_s,
        energy_j=watts * time_s if watts and time_s else found.get("energy"),
        observed_clock_mhz=found.get("observed"),
        node_count=round(found.get("nodes") or 1),
        spoiled=[
            f"it has no {used[role].name}"
            for role in ("time", "energy", "power")
            if role in used and not found[role]
        ],
    )


def _names_experiments(name: str, cells: list[str], runs: list[Measurement]) -> bool:
    """Whether each value of a column, such as a model's name, was swept on its own."""
    points = {run.point for run in runs}
    if not name or _OF_A_REPEAT.intersection(columns.words_in(name)) or len(points) == len(runs):
        return False
    swept: dict[str, set[Point]] = {}
    cells = [_folded(cell) for cell in cells]
    for cell, run in zip(cells, runs):
        swept.setdefault(cell, set()).add(run.point)
    in_sweeps = sum(len(swept[cell]) >= max(2, len(points) / 2) for cell in cells)
    return len(swept) > 1 and in_sweeps >= 0.8 * len(cells)
