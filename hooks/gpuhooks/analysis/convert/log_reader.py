"""What the readers of saved logs share: the walk over the lines, and the cells' spellings."""

from __future__ import annotations

import abc
import contextlib
import csv
import datetime
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuhooks.analysis.convert.table import Cell
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

UNKNOWN = {"-", "", "n/a", "[n/a]", "na", "nan", "null", "none", "#n/a"}
_DATE = re.compile(r"([0-9]{4})[-/]?([0-9]{2})[-/]?([0-9]{2})")
_TIME = re.compile(r"([0-9]{1,2}):([0-9]{2}):([0-9]{2}(?:\.[0-9]+)?)(?: ?([AP])M)?")
# What a terminal, a crash or an editor leaves in a line that is otherwise whole.
LITTER = re.compile(r"\^[CZ]|\x1b\[[0-9;?]*[A-Za-z]|[\x00\x03\x1a\ufeff]")
_NAMED_SKIPS = 3
MAX_LINE, MAX_COLUMNS = 2**16, 256
MAX_CELL_CHARS = 256  # the rest of a longer cell tells us nothing
MAX_ROWLESS_LINES, MAX_ROWLESS_CHARS = 100_000, 16 * 2**20
_MAX_WATTS = 10_000


class Row(NamedTuple):
    gpu: int | None  # its index
    date: datetime.date | None
    time_s: float | None  # since midnight
    values: dict[str, Cell]  # by dmon's names, where dmon has such a column
    name: str | None = None  # what else tells the GPU from the others, such as its UUID


class LogReader(abc.ABC):
    has_exact_times = False

    def __init__(self, path: str, columns: Sequence[str] = ()) -> None:
        """`columns` stands in for the header of a file that has none."""
        self.path = path
        self.header = self.columns = columns
        self.skipped = 0
        self.why_skipped: list[str] = []  # for the first few
        self.simulated = False
        self._headless = 0
        self._before = ""  # the line of the last row
        self._has_text = False
        self._number = self._last_row = self._rowless_chars = 0

    @abc.abstractmethod
    def take_header(self, line: str) -> bool:
        """Go by this line from now on, if it is a header of this kind of log."""

    @abc.abstractmethod
    def _read(self, number: int, line: str, ended: bool) -> Row | None:
        """None for a line that is no row. Raise ValueError for one that might be misread."""

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """Raise InputError if there is no row at all, or if one might be misread."""
        yield from filter(None, map(self._take, lines))
        self._finish()

    def _take(self, raw: str) -> Row | None:
        self._number = number = self._number + 1
        if number - self._last_row > MAX_ROWLESS_LINES or self._rowless_chars > MAX_ROWLESS_CHARS:
            raise InputError(
                f"{self.path}:{number}: no row within the limit of "
                f"{MAX_ROWLESS_LINES:,} lines or 16 MiB"
            )
        self._rowless_chars += len(raw)
        line = LITTER.sub("", raw.rstrip("\r\n"))
        if not line.strip(' \t,;|"'):
            if "^" in raw:
                self._skip(number, "not a row", raw)
            return None
        self._has_text = True
        try:
            row = self._read(number, line, raw.endswith("\n") and "^C" not in raw)
        except ValueError as error:
            raise InputError(f"{self.path}:{number}: {error}") from None
        if row:
            self._before, self._last_row, self._rowless_chars = line, number, 0
        return row

    def _finish(self) -> None:
        if not self._before:
            raise InputError(f"{self.path}: {self._why_no_rows()}")

    def _skip(self, number: int, why: str, line: str) -> None:
        self.skipped += 1
        if self.skipped <= _NAMED_SKIPS:
            self.why_skipped.append(f"line {number}, {why}: {printable(line.strip(), 60)}")

    def _why_no_rows(self) -> str:
        if not self._has_text:
            return "the file is empty"
        first = f" ({self.why_skipped[0]})" if self.why_skipped else ""
        if self.header:
            return f"no data row under the header{first}"
        if self._headless:
            return (
                "no header names the rows' readings: name the columns, as in --columns "
                "gpu,pwr,gtemp for dmon, timestamp,index,power.draw for --query-gpu, "
                "or entity,POWER for dcgmi"
            )
        return (
            "no header such as '# gpu pwr', 'index, power.draw [W]' or '#Entity POWER', so this "
            f"is not the output of dmon, of --query-gpu or of dcgmi dmon{first}"
        )


def gpu_number(cell: str) -> int:
    if not cell.isdecimal() or len(cell) > 6:
        raise ValueError(f"the row has no GPU number, but '{printable(cell, 40)}'")
    return int(cell)


def first_watts(*readings: Cell) -> float | None:
    """The first that a GPU can draw. A faulty sensor gives such figures as 4,294,967 W."""
    return next((w for w in readings if isinstance(w, (int, float)) and 0 <= w < _MAX_WATTS), None)


def ends_whole(line: str, before: str) -> bool:
    """Whether a last line with no line end has all of its last number, going by its decimals."""
    last, earlier = (re.search(r"\.(\d+)\s*$", text[-40:]) for text in (line, before))
    return bool(last and earlier and len(last[1]) == len(earlier[1]))


def separator_of(line: str) -> str | None:
    """None for blanks, as dmon writes it without `--format csv`."""
    return next((mark for mark in "\t;,|" if mark in line.strip()), None)


def split(line: str, separator: str | None) -> list[str]:
    cells = _whole_cells(line, separator)
    return [cell[:MAX_CELL_CHARS] for cell in cells] if len(line) > MAX_CELL_CHARS else cells


def _whole_cells(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return line.replace('"', "").split()
    cells = line.split(separator)
    if '"' in line:
        # A line that is not CSV keeps its quotes, and is then skipped or refused as a row.
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


@functools.lru_cache(8)
def date_of(text: str) -> datetime.date:
    if match := _DATE.fullmatch(text):
        with contextlib.suppress(ValueError):  # There is no such day.
            if (date := datetime.date(*map(int, match.groups()))).year >= 1971:
                return date
    raise ValueError(f"'{printable(text, 40)}' is not a date such as 20260301 or 2026-03-01")


@functools.lru_cache(8)
def time_of(text: str) -> float:
    if match := _TIME.fullmatch(text):
        hour, minute, second = int(match[1]), int(match[2]), float(match[3])
        if hour < 24 and minute < 60 and second < 61:
            hour = hour % 12 + 12 * (match[4] == "P") if match[4] else hour
            return hour * 3600 + minute * 60 + min(second, 59.999)
    raise ValueError(f"'{printable(text, 40)}' is not a time such as 14:05:00")
