"""Reads the output of `nvidia-smi --query-gpu=... --format=csv`."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from gpuhooks.analysis.convert import dmon, log_reader
from gpuhooks.analysis.convert.log_reader import LogReader, Row
from gpuhooks.analysis.convert.table import Cell
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

# dmon's name for each reading, and the one unit in which nvidia-smi gives it.
_READINGS = {
    "power.draw": ("pwr", "W"),
    "power.draw.average": ("power_draw_average", "W"),
    "power.draw.instant": ("power_draw_instant", "W"),
    "temperature.gpu": ("gtemp", "C"), "temperature.memory": ("mtemp", "C"),
    "utilization.gpu": ("sm", "%"), "utilization.memory": ("mem", "%"),
    "utilization.encoder": ("enc", "%"), "utilization.decoder": ("dec", "%"),
    "utilization.jpeg": ("jpg", "%"), "utilization.ofa": ("ofa", "%"),
    "clocks.current.memory": ("mclk", "MHz"), "clocks.current.sm": ("pclk", "MHz"),
    "clocks.current.graphics": ("clocks_current_graphics", "MHz"),
    "memory.used": ("fb", "MiB"), "memory.free": ("memory_free", "MiB"),
}  # fmt: skip
_ALIASES = {
    "clocks.sm": "clocks.current.sm", "clocks.mem": "clocks.current.memory",
    "clocks.gr": "clocks.current.graphics", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id",
    "gpu_name": "name", "gpu_serial": "serial",
    "clocks_throttle_reasons.active": "clocks_event_reasons.active",
}  # fmt: skip
_POWERS = ("pwr", "power_draw_average", "power_draw_instant")
_NAMING = ("uuid", "pci.bus_id", "serial", "pci.bus")
_FIRST_FIELD = re.compile(
    "(" + "|".join(map(re.escape, ["timestamp", "index", "name", *_NAMING, *_READINGS])) + ")$"
)
_FIELD = re.compile(r"[a-z][\w.]{0,80}", re.ASCII)
_WITH_UNIT = re.compile(r"(.*?) ?[(\[]([^][()]*)[)\]]")
_QUANTITY = re.compile(r"(-?[\d.,]+) ?([A-Za-z]{1,3}|%)?")
_TEXT_FIELD = re.compile(r"name|serial|version|inforom|compute_cap|uuid|guid|^pci\.")
# Any error takes the place of a value in brackets, as in [Not Supported] or [GPU is lost].
_NO_VALUE = re.compile(r"\[.*\]|not supported|unknown error|err!", re.IGNORECASE)


def is_header(fields: Sequence[str]) -> bool:
    has_reading = any(_ALIASES.get(field, field) in _READINGS for field in fields)
    return has_reading and all(map(_FIELD.fullmatch, fields))


class Reader(LogReader):
    has_exact_times = True

    def __init__(self, path: str, columns: Sequence[str] = ()) -> None:
        super().__init__(path, [_ALIASES.get(field, field) for field in columns])
        self.headers = 0  # so far; each begins a new round of the GPUs
        self._separator: str | None = None

    def take_header(self, line: str) -> bool:
        separator = log_reader.separator_of(line) or ","
        cells = log_reader.split(line.lstrip("# "), separator)
        while cells and not cells[-1]:
            cells.pop()
        parts = [m.groups() if (m := _WITH_UNIT.fullmatch(c)) else (c, None) for c in cells]
        fields = [field.lower() for field, _ in parts]
        # The run before may have been killed in mid-line.
        if torn := [at for at, field in enumerate(fields) if not _FIELD.fullmatch(field)]:
            if not (first := _FIRST_FIELD.search(fields[torn[-1]])):
                return False
            parts, fields = parts[torn[-1] :], [first[1], *fields[torn[-1] + 1 :]]
        if not is_header(fields):
            return False
        if len(fields) > log_reader.MAX_COLUMNS:
            raise InputError(f"{self.path}: the header is over the limit of 256 columns")
        self.header, self._separator = [_ALIASES.get(f, f) for f in fields], separator
        for field, (_, unit) in zip(self.header, parts):
            if unit and field in _READINGS and unit.lower() != _READINGS[field][1].lower():
                raise InputError(f"{self.path}: {_wrong_unit(field, unit)}")
        self.headers += 1
        return True

    def _read(self, number: int, line: str, ended: bool) -> Row | None:
        if _may_be_header(line) and self.take_header(line):
            if re.match(r"\s*\d", line):
                self._skip(number, "cut short", line)
            return None
        separator = self._separator or log_reader.separator_of(line) or ","
        cells, width = log_reader.split(line, separator), len(self.header)
        row = dict(zip(self.header, cells))
        readings = [cell for field, cell in row.items() if field in _READINGS]
        if line.lstrip().startswith("#"):
            return None
        if not ended and self.header and not self._ends_whole(line, cells):
            self._skip(number, "cut short", line)
        elif not any(_QUANTITY.fullmatch(cell) or _is_unknown(cell) for cell in readings):
            self._skip(number, "not a row", line)
        elif len(cells) < width or any(cells[width:]):
            self._skip(number, f"{len(cells)} cells under a header of {width}", line)
        elif not any(readings) and not all(row.get(f, "-") for f in ("timestamp", "index")):
            self._skip(number, "not a row", line)  # a spreadsheet's remark, with empty cells
        else:
            return _row(row)
        return None

    def _ends_whole(self, line: str, cells: list[str]) -> bool:
        """nvidia-smi writes in blocks, so a killed one often leaves part of a line."""
        if len(cells) < len(self.header):
            return False
        if re.search(r"(\]|\d (W|%|MiB|MHz))$", cells[-1]):
            return True
        return log_reader.ends_whole(line, self._before)


def _may_be_header(line: str) -> bool:
    return bool(re.search(r"[a-z]\.[a-z]", line, re.IGNORECASE))


def _is_unknown(cell: str) -> bool:
    return cell.lower() in log_reader.UNKNOWN or bool(_NO_VALUE.fullmatch(cell))


def _wrong_unit(field: str, unit: str) -> str:
    return f"{field} is in '{printable(unit, 20)}', but nvidia-smi gives {_READINGS[field][1]}"


def _row(row: dict[str, str]) -> Row:
    date = time_s = None
    if (stamp := row.pop("timestamp", None)) is not None:
        day, _, time = stamp.replace("T", " ").partition(" ")
        date, time_s = log_reader.date_of(day), log_reader.time_of(time.replace(",", ".").strip())
    index = log_reader.gpu_number(row.pop("index")) if "index" in row else None
    named_by = next((field for field in _NAMING if not _is_unknown(row.get(field, ""))), None)
    name = printable(row[named_by], 80) if named_by else None
    values = dict(map(_value, row, row.values()))
    if not values.keys().isdisjoint(_POWERS):
        values["pwr"] = log_reader.first_watts(*map(values.get, _POWERS))
    return Row(index, date, time_s, values, name)


@functools.lru_cache(8192)  # most readings repeat
def _value(field: str, cell: str) -> tuple[str, Cell]:
    name, unit = _READINGS.get(field, (field.replace(".", "_"), None))
    is_reasons = field == "clocks_event_reasons.active"
    if _is_unknown(cell):
        return "event_reasons" if is_reasons else name, None
    if is_reasons and re.fullmatch(r"0x[0-9a-fA-F]{1,16}", cell):
        return "event_reasons", int(cell, 16) % 2**63
    quantity = _QUANTITY.fullmatch(cell)
    if not unit and (not quantity or _TEXT_FIELD.search(field)):
        return name, printable(cell, 200)
    value = dmon.value_of(name, quantity[1]) if quantity else None
    if unit and value is None:
        raise ValueError(f"{field} is '{printable(cell, 40)}', not a plain number such as 71.25")
    if unit and quantity and quantity[2] not in (None, unit):
        raise ValueError(_wrong_unit(field, quantity[2]))
    return name, value
