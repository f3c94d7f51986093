"""Reads the text of `dcgmi dmon`, whose columns have DCGM's short names."""

from __future__ import annotations

import re

from gpuhooks.analysis.convert import log_reader
from gpuhooks.analysis.convert.log_reader import LogReader, Row
from gpuhooks.analysis.convert.table import Cell
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

_READINGS = {
    "power": "pwr", "powinst": "powinst", "totec": "energy_mj", "tmptr": "gtemp", "mmtmp": "mtemp",
    "gputl": "sm", "mcutl": "mem", "ecutl": "enc", "dcutl": "dec", "mmclk": "mclk", "smclk": "pclk",
    "fbusd": "fb", "dvcctr": "event_reasons",
}  # fmt: skip
# DCGM gives these from 0 to 1, and dmon and the records in percent.
_RATIOS = {"smact": "smutil", "smocc": "smocc", "tenso": "mmaact", "drama": "dram"}
# DCGM has these only for a whole GPU, so a MIG instance's would count it a second time.
_OF_THE_BOARD = {"pwr": "board_power_w", "energy_mj": "board_energy_mj"}
_HEADER = re.compile(r"# ?Entity(?=\s+\S)", re.IGNORECASE)
_ENTITY = re.compile(r"\s*(GPU|GPU-I|GPU-CI)\s+(\d{1,6})(?=\s|$)(?!\s+LINK)")
_NUMBER = re.compile(r"-?[0-9]{1,19}(\.[0-9]+)?")


class Reader(LogReader):
    _starts: tuple[int, ...] = ()  # of the header's names

    def take_header(self, line: str) -> bool:
        if not (entity := _HEADER.search(line)):
            return False
        words = list(re.finditer(r"\S+", line[entity.end() :]))
        if not all(re.match(r"[A-Z0-9]{2}", word[0]) for word in words):  # a remark
            return False
        if len(words) > log_reader.MAX_COLUMNS:
            raise InputError(f"{self.path}: the header is over the limit of 256 columns")
        names = [re.sub(r"[^a-z0-9_]", "", word[0].lower())[:40] for word in words]
        # Some fields share a short name.
        self.header = [
            n if n not in names[:at] else f"column_{at + 2}" for at, n in enumerate(names)
        ]
        self._starts = tuple(len(entity[0]) + word.start() for word in words)
        return True

    def _read(self, number: int, line: str, ended: bool) -> Row | None:
        if "#" in line and self.take_header(line):
            if line.partition("#")[0].strip():
                self._skip(number, "cut short", line)
        elif not (entity := _ENTITY.match(line)):
            if not re.match(r"\s*(#|id\b|dmon was stopped)", line, re.IGNORECASE):
                self._skip(number, "not a GPU's row", line)
        elif not (ended or line[-1] == " " or log_reader.ends_whole(line, self._before)):
            self._skip(number, "cut short", line)
        elif (cells := self._cells(line, entity.end(), ended)) is None:
            self._skip(number, "its cells don't fit the header", line)
        else:
            return _row(entity[1], int(entity[2]), dict(map(_value, self.header, cells)))
        return None

    def _cells(self, line: str, start: int, ended: bool) -> list[str] | None:
        """A GPU's name has blanks in it, and a field that an entity lacks is left blank."""
        if ended and self._starts and len(line) > self._starts[-1] and start < self._starts[0]:
            ends = (*self._starts[1:], len(line))
            cells = [line[at:end].rstrip() for at, end in zip(self._starts, ends)]
            gaps = line[start : self._starts[0]] + "".join(line[at - 1] for at in self._starts)
            if gaps.isspace() and not any(cell[:1] == " " or "  " in cell for cell in cells):
                return cells
        cells = line[start:].split()
        return cells if len(cells) == len(self.header) and not _is_prose(cells) else None


def _is_prose(cells: list[str]) -> bool:
    return all(cell[0].isalpha() and cell.lower() not in log_reader.UNKNOWN for cell in cells)


def _row(kind: str, number: int, values: dict[str, Cell]) -> Row:
    if "pwr" in values or "powinst" in values:
        values["pwr"] = log_reader.first_watts(values.get("pwr"), values.get("powinst"))
    if kind != "GPU":
        values = {_OF_THE_BOARD.get(name, name): value for name, value in values.items()}
        return Row(None, None, None, values, f"{kind} {number}")
    index, uuid = values.get("nvidx"), values.get("uuid")
    name = uuid if isinstance(uuid, str) else None
    return Row(index if isinstance(index, int) else number, None, None, values, name)


def _value(field: str, cell: str) -> tuple[str, Cell]:
    name = _READINGS.get(field) or _RATIOS.get(field)
    if cell.lower() in log_reader.UNKNOWN or cell.endswith("..."):  # too wide for its column
        return name or field, None
    if not _NUMBER.fullmatch(cell):
        if name:
            shown = printable(cell, 40)
            raise ValueError(f"{field.upper()} is '{shown}', not a plain number such as 71.250")
        return field, printable(cell, 200)
    if field in _RATIOS:
        return _RATIOS[field], round(float(cell) * 100, 3)
    return name or field, int(cell) if cell.isdecimal() and len(cell) < 19 else float(cell)
