"""Reads the text of `nvidia-smi dmon` and `pmon`, whose columns differ by driver and options."""

from __future__ import annotations

import contextlib
import csv
import datetime
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuhooks.analysis.convert.table import FROM_DMON, Cell
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

SIMULATED = "# simulated GPUs: these are not measurements"
TEXT_COLUMNS = ("type", "command")  # pmon's
_KNOWN = {
    *FROM_DMON, "temp", "pviol", "tviol", "bar1", "ccpm", "sbecc", "dbecc", "pci", "rxpci", "txpci",
    "smocc", "pid",
}  # fmt: skip
_UNKNOWN = {"-", "", "n/a", "[n/a]", "na", "nan", "null", "none", "#n/a"}
_UNITS = {"idx", "yyyymmdd", "hh:mm:ss"}
NAME = re.compile(r"[a-z]\w{0,40}", re.ASCII)
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]+)?")
_DATE = re.compile(r"([0-9]{4})[-/]?([0-9]{2})[-/]?([0-9]{2})")
_TIME = re.compile(r"([0-9]{1,2}):([0-9]{2}):([0-9]{2}(?:\.[0-9]+)?)(?: ?([AP])M)?")
_DATA = re.compile(r"[-0-9:.,;\s]+")
# What a terminal, a crash or an editor leaves in a line that is otherwise whole.
_LITTER = re.compile(r"\^[CZ]|\x1b\[[0-9;?]*[A-Za-z]|[\x00\x03\x1a\ufeff]")
_UNIT = re.compile(r" *[(\[].*[)\]]$")  # that someone added to a name
_NAMED_SKIPS = 3
MAX_LINE, MAX_COLUMNS = 2**16, 256
_MAX_CELL_CHARS = 256  # the rest of a longer cell tells us nothing
_MAX_ROWLESS_LINES, _MAX_ROWLESS_CHARS = 100_000, 16 * 2**20


class Row(NamedTuple):
    gpu: int
    date: datetime.date | None
    time_s: float | None  # since midnight
    values: dict[str, Cell]  # by the header's names, in lower case


@dataclass
class Reader:
    path: str
    header: Sequence[str] = ()  # for a file that has none
    skipped: int = 0
    why_skipped: list[str] = field(default_factory=list)  # for the first few
    simulated: bool = False
    _separator: str | None = None
    _headless: int = 0

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """Raise InputError if there is no row at all, or if one might be misread."""
        text, before = False, ""
        given = bool(self.header)
        last_row, rowless_chars = 0, 0
        for number, line in enumerate(lines, 1):
            if number - last_row > _MAX_ROWLESS_LINES or rowless_chars > _MAX_ROWLESS_CHARS:
                raise InputError(
                    f"{self.path}:{number}: no row of dmon's within the limit of "
                    f"{_MAX_ROWLESS_LINES:,} lines or 16 MiB"
                )
            rowless_chars += len(line)
            ended = line.endswith("\n") and "^C" not in line
            line = _LITTER.sub("", raw := line.rstrip("\r\n"))
            if not line.strip(' \t,;|"'):
                if "^" in raw:
                    self._skip(number, "not a row", raw)
                continue
            text = True
            data, mark, comment = line.partition("#")
            if mark and _DATA.fullmatch(data) and self._take_header(mark + comment):
                if data.strip(" \t,;"):  # dmon was killed in mid-line, and started again
                    self._skip(number, "cut short", data)
                continue
            if given and not before:
                self._separator = _separator(line)
            cells = self._cells(line)
            if not self._is_row(cells):
                self._other(number, line, cells)
            elif not ended and self._is_cut(line, before):
                self._skip(number, "cut short", line)
            else:
                yield self._row(cells, number)
                before, last_row, rowless_chars = line, number, 0
        if not before:
            raise InputError(f"{self.path}: {self._why_no_rows(text)}")

    def _cells(self, line: str) -> list[str]:
        cells = _split(line, self._separator)
        width = len(self.header)
        if len(cells) > width > 0:
            if self.header[-1] == "command":  # a process's name may have blanks
                return [*cells[: width - 1], " ".join(cells[width - 1 :])[:_MAX_CELL_CHARS]]
            if not any(cells[width:]):
                return cells[:width]
        return cells

    def _is_row(self, cells: list[str]) -> bool:
        if len(cells) != len(self.header) or not cells:
            return False
        if not cells[0][:1].isdecimal() and cells[0].lower() not in _UNKNOWN:
            return False
        if (gpu := cells[self.header.index("gpu")]).isdecimal() and cells[-1].isdecimal():
            return True
        # An error message may begin with a number, and have as many words as there are columns.
        words = (c for n, c in zip(self.header, cells) if n in _KNOWN and c.lower() not in _UNKNOWN)
        return not gpu[:1].isalpha() and sum(word[0].isalpha() for word in words) < 2

    def _is_cut(self, line: str, before: str) -> bool:
        """Whether the last line, which has every cell but no line end, lost digits of its last."""
        if self._separator is None and "   " in before:  # in columns
            return self.header[-1] != "command" and len(line.rstrip()) < len(before.rstrip())
        last, earlier = (self._cells(text)[-1:] for text in (line, before))
        if not earlier or last == earlier:
            return False
        return not last[0] or (self.header[-1] == "pclk" and earlier[0].startswith(last[0]))

    def _other(self, number: int, line: str, cells: list[str]) -> None:
        if self._take_header(line):
            return
        self.simulated |= line.strip() == SIMULATED
        bare = line.lstrip(' \t"')
        if bare.startswith("#") or _UNITS.intersection(cell.lower() for cell in cells[:3]):
            return
        if not _DATA.fullmatch(line):
            self._skip(number, "not a row", line)
        elif not self.header:
            self._headless += 1
            self._skip(number, "before the first header", line)
        else:
            self._skip(number, f"{len(cells)} cells under a header of {len(self.header)}", line)

    def _take_header(self, line: str) -> bool:
        separator = _separator(line)
        names = [name.lstrip("# ").lower() for name in _split(line.replace("#", "", 1), separator)]
        names = [_UNIT.sub("", name) for name in names if separator or not _UNIT.match(name)]
        while names and not names[-1]:
            names.pop()
        known = [name for name in names if name in _KNOWN]
        if "gpu" not in names or not known:
            return False
        # Not a remark or an error message that happens to say "gpu" and "mem".
        others = set(names) - {*known, *TEXT_COLUMNS, "gpu", "date", "time"}
        if len(others) > len(known) and (self.header or "#" not in line):
            return False
        if len(names) > MAX_COLUMNS:
            raise InputError(f"{self.path}: the header is over the limit of {MAX_COLUMNS} columns")
        if twice := [name for name in known if known.count(name) > 1]:
            raise InputError(f"{self.path}: the header has {twice[0]} twice")
        names = [
            name if NAME.fullmatch(name) and name not in names[:at] else f"column_{at + 1}"
            for at, name in enumerate(names)
        ]
        self.header, self._separator = names, separator
        return True

    def _skip(self, number: int, why: str, line: str) -> None:
        self.skipped += 1
        if self.skipped <= _NAMED_SKIPS:
            self.why_skipped.append(f"line {number}, {why}: {printable(line.strip(), 60)}")

    def _row(self, cells: list[str], number: int) -> Row:
        row = dict(zip(self.header, cells))
        try:
            if not (gpu := row.pop("gpu")).isdecimal() or len(gpu) > 6:
                raise ValueError(f"the row has no GPU number, but '{printable(gpu, 40)}'")
            date, time = row.pop("date", None), row.pop("time", None)
            values = dict(zip(row, map(_value, row, row.values())))
            return Row(
                int(gpu),
                None if date is None else _date(date),
                None if time is None else _time_s(time),
                values,
            )
        except ValueError as error:
            raise InputError(f"{self.path}:{number}: {error}") from None

    def _why_no_rows(self, has_text: bool) -> str:
        if not has_text:
            return "the file is empty"
        first = f" ({self.why_skipped[0]})" if self.why_skipped else ""
        if self.header:
            return f"no data row under the header{first}"
        if self._headless:
            return "the rows have no header: name their columns, as in --columns gpu,pwr,gtemp,..."
        return f"no header such as '# gpu pwr ...', so this is not the output of dmon{first}"


def _separator(line: str) -> str | None:
    """None for blanks, as dmon writes it without `--format csv`."""
    return next((mark for mark in "\t;,|" if mark in line.strip()), None)


def _split(line: str, separator: str | None) -> list[str]:
    cells = _whole_cells(line, separator)
    return [cell[:_MAX_CELL_CHARS] for cell in cells] if len(line) > _MAX_CELL_CHARS else cells


def _whole_cells(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return line.replace('"', "").split()
    cells = line.split(separator)
    if '"' in line:
        # A line that is not CSV keeps its quotes, and is then skipped or refused as a row.
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


@functools.lru_cache(8192)  # most readings repeat
def _value(name: str, cell: str) -> Cell:
    if cell.lower() in _UNKNOWN:
        return None
    if name in TEXT_COLUMNS:
        return printable(cell, 200)
    if cell.isdecimal() and len(cell) < 19:
        return int(cell)
    # dmon's numbers are whole, so three digits after a point or comma are thousands or nothing.
    if not re.fullmatch(r"[1-9][0-9]{0,2}[.,][0-9]{3}", cell):
        if _NUMBER.fullmatch(plain := cell.replace(",", ".")):
            return float(plain)
        if name not in _KNOWN or name == "pid":
            return None
    raise ValueError(f"{name} is '{printable(cell, 40)}', not a plain number such as 1980")


@functools.lru_cache(8)
def _date(text: str) -> datetime.date:
    if match := _DATE.fullmatch(text):
        with contextlib.suppress(ValueError):  # There is no such day.
            if (date := datetime.date(*map(int, match.groups()))).year >= 1971:
                return date
    raise ValueError(f"'{printable(text, 40)}' is not a date such as 20260301 or 2026-03-01")


@functools.lru_cache(8)
def _time_s(text: str) -> float:
    if match := _TIME.fullmatch(text):
        hour, minute, second = int(match[1]), int(match[2]), float(match[3])
        if hour < 24 and minute < 60 and second < 61:
            hour = hour % 12 + 12 * (match[4] == "P") if match[4] else hour
            return hour * 3600 + minute * 60 + min(second, 59.999)
    raise ValueError(f"'{printable(text, 40)}' is not a time such as 14:05:00")
