"""Reads the text of `nvidia-smi dmon` and `pmon`, whose columns differ by driver and options."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator

from gpuhooks.analysis.convert.dmon_block import Block, block_of
from gpuhooks.analysis.convert.log_reader import (
    MAX_CELL_CHARS,
    MAX_COLUMNS,
    UNKNOWN,
    LogReader,
    Row,
    date_of,
    gpu_number,
    separator_of,
    split,
    time_of,
)
from gpuhooks.analysis.convert.table import FROM_DMON, Cell
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

SIMULATED = "# simulated GPUs: these are not measurements"
TEXT_COLUMNS = ("type", "command")  # pmon's
_KNOWN = {
    *FROM_DMON, "temp", "pviol", "tviol", "bar1", "ccpm", "sbecc", "dbecc", "pci", "rxpci", "txpci",
    "smocc", "pid",
}  # fmt: skip
_UNITS = {"idx", "yyyymmdd", "hh:mm:ss"}
NAME = re.compile(r"[a-z]\w{0,40}", re.ASCII)
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]+)?")
_DATA = re.compile(r"[-0-9:.,;\s]+")
# A row of `nvidia-smi --query-gpu` or of `dcgmi dmon`, which only its header can explain.
_OTHERS_ROW = re.compile(r"\s*GPU(-C?I)? \d|\d{4}/\d\d/\d\d [\d:.]+,|.*\d (W|MiB|%)(,|$)")
_UNIT = re.compile(r" *[(\[].*[)\]]$")  # that someone added to a name
BLOCK_LINES = 1000
_NOT_IN_BLOCKS = {"pid", "energy_mj", *TEXT_COLUMNS}
_MAX_REPEATS, _MAX_REPEAT_CHARS = 8, 4096


class Reader(LogReader):
    _separator: str | None = None
    _repeats: frozenset[str] = frozenset()  # the header's lines, which dmon prints now and then

    def rows_and_blocks(self, lines: Iterator[str]) -> Iterator[Row | Block]:
        """As `rows`, but plain rows come in blocks."""
        while True:
            batch: list[str] = []
            try:
                batch.extend(itertools.islice(lines, BLOCK_LINES))
            except InputError:  # An earlier line may have a fault too, and is named first.
                yield from filter(None, map(self._take, batch))
                raise
            if not batch:
                return self._finish()
            if block := self._block(batch):
                yield block
            else:
                yield from filter(None, map(self._take_and_note, batch))

    def _block(self, batch: list[str]) -> Block | None:
        lines = list(itertools.filterfalse(self._repeats.__contains__, batch))
        # Near the limits on what is no row, each line is counted by itself.
        follows_a_row = self._before and self._number - self._last_row < _MAX_REPEATS
        if not (follows_a_row and lines and _NOT_IN_BLOCKS.isdisjoint(self.header)):
            return None
        if block := block_of(lines, self.header, self._separator):
            after = batch[len(batch) - batch[::-1].index(lines[-1]) :]
            self._number += len(batch)
            self._before, self._last_row = lines[-1][:-1], self._number - len(after)
            self._rowless_chars = sum(map(len, after))
        return block

    def _take_and_note(self, line: str) -> Row | None:
        layout, skipped = (self.header, self._separator), self.skipped
        row = self._take(line)
        if layout != (self.header, self._separator):
            self._repeats = frozenset()
        elif line[0] == "#" and not row and skipped == self.skipped and self._before:
            few = self._repeats if len(self._repeats) < _MAX_REPEATS else frozenset()
            self._repeats = few | {line} if len(line) < _MAX_REPEAT_CHARS else few
        return row

    def _read(self, number: int, line: str, ended: bool) -> Row | None:
        data, mark, comment = line.partition("#")
        if mark and _DATA.fullmatch(data) and self.take_header(mark + comment):
            if data.strip(" \t,;"):  # dmon was killed in mid-line, and started again
                self._skip(number, "cut short", data)
            return None
        if self.columns and not self._before:
            self._separator = separator_of(line)
        cells = self._cells(line)
        if not self._is_row(cells):
            self._other(number, line, cells)
        elif not ended and self._is_cut(line, self._before):
            self._skip(number, "cut short", line)
        else:
            return self._row(cells)
        return None

    def _cells(self, line: str) -> list[str]:
        cells = split(line, self._separator)
        width = len(self.header)
        if len(cells) > width > 0:
            if self.header[-1] == "command":  # a process's name may have blanks
                return [*cells[: width - 1], " ".join(cells[width - 1 :])[:MAX_CELL_CHARS]]
            if not any(cells[width:]):
                return cells[:width]
        return cells

    def _is_row(self, cells: list[str]) -> bool:
        if len(cells) != len(self.header) or not cells:
            return False
        if not cells[0][:1].isdecimal() and cells[0].lower() not in UNKNOWN:
            return False
        if (gpu := cells[self.header.index("gpu")]).isdecimal() and cells[-1].isdecimal():
            return True
        # An error message may begin with a number, and have as many words as there are columns.
        words = (c for n, c in zip(self.header, cells) if n in _KNOWN and c.lower() not in UNKNOWN)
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
        if self.take_header(line):
            return
        self.simulated |= line.strip() == SIMULATED
        bare = line.lstrip(' \t"')
        if bare.startswith("#") or _UNITS.intersection(cell.lower() for cell in cells[:3]):
            return
        if not _DATA.fullmatch(line):
            self._headless += bool(_OTHERS_ROW.match(line))
            self._skip(number, "not a row", line)
        elif not self.header:
            self._headless += 1
            self._skip(number, "before the first header", line)
        else:
            self._skip(number, f"{len(cells)} cells under a header of {len(self.header)}", line)

    def take_header(self, line: str) -> bool:
        separator = separator_of(line)
        names = [name.lstrip("# ").lower() for name in split(line.replace("#", "", 1), separator)]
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

    def _row(self, cells: list[str]) -> Row:
        row = dict(zip(self.header, cells))
        date, time = row.pop("date", None), row.pop("time", None)
        return Row(
            gpu_number(row.pop("gpu")),
            None if date is None else date_of(date),
            None if time is None else time_of(time),
            dict(zip(row, map(value_of, row, row.values()))),
        )


@functools.lru_cache(8192)  # most readings repeat
def value_of(name: str, cell: str) -> Cell:
    if cell.lower() in UNKNOWN:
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
