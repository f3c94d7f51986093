"""Reads a CSV table of someone's own results: a row for each run, or for each setting."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from unicodedata import normalize

from gpuhooks.records.sweep import Point
from gpuhooks.study.sweep import cells, columns, numbers, own_csv
from gpuhooks.study.sweep.cells import Row
from gpuhooks.study.sweep.columns import Column
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.study.sweep.plan import MAX_RUNS
from gpuhooks.study.sweep.result import MEASURED, Question
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

# A figure with no unit is in MHz or watts only where it can be in nothing else. A time or an energy
# can always be in something else.
_MHZ, _WATTS, _NEVER = (100, 20_000), (10, 1500), (0, 0)
_CERTAIN = {"limit": _WATTS, "power": _WATTS, "energy": _NEVER, "time": _NEVER, "nodes": (0, 1e30)}
_HOST = "host_energy_j"
_OF_A_REPEAT = re.compile(
    "repeats?|rep|repetition|replicate|runs?|trial|sample|seed|iter|iteration|id|job|index|date"
    "|timestamp|host|node|temp|temperature|notes?|comments?"
)


class Choices(NamedTuple):
    """What the user says of a table, where its header would not tell."""

    columns: Mapping[str, str]  # names, by role
    where: Mapping[str, str]
    by: Sequence[str] | None
    decimal: str | None
    units: Mapping[str, str]  # by role


def read(path: str, choices: Choices, question: Question) -> tuple[list[Measurement], list[str]]:
    """Return the runs, and notes on how the table was understood. A dash is standard input."""
    if path != "-" and not os.path.exists(path):
        raise InputError(f"{printable(path)}: no such folder or table")
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        data = file.read(cells.MAX_BYTES + 1)
    try:
        return _parse(data, choices, question)
    except InputError as error:
        raise InputError(printable(f"{path}: {error}")) from None


def _parse(
    data: bytes, choices: Choices, question: Question
) -> tuple[list[Measurement], list[str]]:
    delimiter, header, rows, skipped = cells.read(data, choices.columns)
    is_ours = own_csv.is_ours(header)
    chosen = {**(own_csv.columns(header) if is_ours else {}), **choices.columns}
    for name in chosen.values():
        _position(header, name)
    found = _filled([*columns.candidates(header, chosen)], rows)
    for name, wanted in choices.where.items():
        at = _position(header, name)
        known = list(dict.fromkeys(row[at] for _, row in rows))
        if not (rows := [row for row in rows if _folded(row[1][at]) == _folded(wanted)]):
            raise InputError(f"no row has {name}={wanted}: choose from {', '.join(known[:12])}")
    used = columns.settle(found, chosen)
    used |= {r: used[r]._replace(unit=unit) for r, unit in choices.units.items() if r in used}
    texts = (row[column.at] for _, row in rows for column in used.values())
    mark = choices.decimal or numbers.decimal_mark(texts) or ("." if delimiter == "," else None)
    runs = [_run(row, header, used, mark) for row in rows]
    if (limit := used.get("limit")) and not limit.unit:
        is_bare = all(row[limit.at][-1].isdigit() for _, row in rows)
        if is_bare and max(run.point.power_limit_w or 0 for run in runs) <= 100:  # or percent?
            raise _no_unit(limit)
    if len({tuple(run.point.columns()) for run in runs}) > 1:
        raise InputError("its power limits are partly watts and partly percentages")
    by = [_position(header, name) for name in choices.by or ()]
    names = ["_".join(columns.words_in(name)).casefold() for name in header]
    if question.host_measured and _HOST not in names:
        raise InputError(f"--node-watts {MEASURED} needs the column {_HOST}")
    if _HOST in names and (is_ours or question.host_measured):
        for run, line in zip(runs, rows):
            run.host_energy_j = _host_j(line, names.index(_HOST), mark)
    if is_ours:
        own_csv.complete(runs, header, rows, question.has_host)
        by = own_csv.experiments(header, rows) if choices.by is None else by
    elif choices.by is None:
        spare = sorted({*range(len(header))} - {column.at for column in used.values()})
        by = [at for at in spare if _names_experiments(header[at], [r[at] for _, r in rows], runs)]
        # A second setting that is passed over would turn its rows into repeats.
        for column in (c for c in found if c.role in {"clock", "limit"} - used.keys()):
            if column.at not in by and len({row[column.at] for _, row in rows}) > 1:
                raise InputError(f"{columns.doubt(column)}; if not, add --by COLUMN or --by ''")
    spelling: dict[tuple[int, str], str] = {}
    for run, (_, row) in zip(runs, rows):
        run.group |= {header[at]: spelling.setdefault((at, _folded(row[at])), row[at]) for at in by}
    if (settings := len({(*run.group.values(), run.point) for run in runs})) > MAX_RUNS:
        raise InputError(f"it has more than the limit of {MAX_RUNS:,} settings")
    notes = [f"columns: {', '.join(f'{role}={column.name}' for role, column in used.items())}"]
    if skipped:
        notes.append(f"skipped as totals or remarks: line {', '.join(skipped[:20])}")
    if settings < len(runs):
        notes.append("rows with the same setting are taken as repeats; --by COLUMN parts them")
    return runs, notes


def _host_j(row: Row, at: int, mark: str | None) -> float | None:
    number, texts = row
    if numbers.UNKNOWN.fullmatch(cell := texts[at]):
        return None
    try:
        value, unit = numbers.parse(cell, "energy", mark)
    except ValueError as error:
        raise InputError(f"line {number}: '{cell[:40]}' under {_HOST} {error}") from None
    return value * (numbers.scale("energy", unit or "J") or 1)


def _folded(cell: str) -> str:
    return normalize("NFKC", cell).casefold().rstrip(".")


def _filled(found: list[Column], rows: list[Row]) -> list[Column]:
    """An empty column does not count. A row of units beneath the header is taken from `rows`."""
    first = {c: rows[0][1][c.at].strip("[]()") for c in found}
    has_units = any(numbers.scale(column.role, cell) for column, cell in first.items())
    if rows[1:] and has_units and not any(cell[:1].isdigit() for cell in first.values()):
        del rows[0]
        found = [
            c if numbers.UNKNOWN.fullmatch(u) else c._replace(unit=u) for c, u in first.items()
        ]
    found = [c for c in found if not all(numbers.UNKNOWN.fullmatch(row[c.at]) for _, row in rows)]
    if lacks := columns.lacking(found):
        raise InputError(f"the column for {lacks[0]} is empty")
    return found


def _position(header: list[str], name: str) -> int:
    names = [cell.casefold() for cell in header]
    if name.casefold() not in names:
        raise InputError(f"it has no column {name}: choose from {', '.join(filter(None, header))}")
    return names.index(name.casefold())


def _no_unit(column: Column) -> InputError:
    said = f"is in '{column.unit}'" if column.unit else "has no unit that is certain"
    units = {"time": "s|ms|min|h", "energy": "J|mJ|Wh|kWh", "limit": "W|mW|%", "power": "W|mW|kW"}
    option = f"--unit {column.role}={units.get(column.role, 'MHz|GHz|kHz')}"
    return InputError(f"'{column.name[:80]}' {said}: give its unit with {option}")


def _run(row: Row, header: list[str], used: Mapping[str, Column], mark: str | None) -> Measurement:
    number, texts = row
    named = dict(zip(header, texts))
    found: dict[str, float] = {}
    units: dict[str, str | None] = {}
    clock = used.get("clock")
    unlocked = bool(clock and (texts[clock.at] or named.get("setting", "")).startswith("default"))
    for role, column in used.items():
        cell, is_setting = texts[column.at], role in ("clock", "limit", "memclock")
        if (unlocked and role == "clock") or (numbers.UNKNOWN.fullmatch(cell) and not is_setting):
            continue
        try:
            value, unit = numbers.parse(cell, role, mark)
            if is_setting and not value:
                raise ValueError("is no setting")
        except ValueError as error:
            raise InputError(f"line {number}: '{cell[:40]}' under {column.name} {error}") from None
        units[role] = unit = unit or column.unit
        low, high = _CERTAIN.get(role, _MHZ)
        factor = numbers.scale(role, unit) if unit and role != "nodes" else low <= value <= high
        if value and not factor:
            raise _no_unit(column)
        found[role] = float(f"{value * (factor or 1):.15g}")  # 1.005 GHz is 1005 MHz, exactly
    time_s, watts, cap = found.get("time"), found.get("power"), found.get("limit")
    energy_j = watts * time_s if watts and time_s else found.get("energy")
    percent = (units.get("limit") or "").casefold() in numbers.PERCENT
    cap_w, cap_pct = (None, cap) if percent else (cap, None)
    return Measurement(
        Point(found.get("clock"), cap_w, cap_pct, found.get("memclock"), unlocked),
        f"line {number}",
        time_s=time_s,
        energy_j=energy_j,
        observed_clock_mhz=found.get("observed"),
        node_count=round(found.get("nodes", 1)) or 1,
        spoiled=[
            f"it has no {used[role].name}"
            for role in ("time", "energy", "power")
            if role in used and not found.get(role)
        ],
    )


def _names_experiments(name: str, texts: list[str], runs: list[Measurement]) -> bool:
    """Whether each value of a column, such as a model's name, was swept on its own."""
    points, texts = {run.point for run in runs}, [*map(_folded, texts)]
    words = (word.casefold() for word in columns.words_in(name))
    if len(points) == len(runs) or any(map(_OF_A_REPEAT.fullmatch, words)):
        return False
    swept = Counter(cell for cell, _ in {*zip(texts, (run.point for run in runs))})
    sweeps = {cell for cell, count in swept.items() if count >= max(2, len(points) / 2)}
    # A measured column can be 0 in most rows, and have a value of its own in each of the others.
    is_most = sum(cell in sweeps for cell in texts) >= 0.8 * len(texts)
    return bool(name) and is_most and 2 * len(sweeps) >= len(swept) > 1
