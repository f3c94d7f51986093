"""Reads the text of `nvidia-smi dmon` and `pmon`, whose columns differ by driver and options."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gpuhooks.errors import InputError
from gpuhooks.text import printable

_NUMBER = re.compile(r"[0-9]{1,18}(\.[0-9]+)?")
_STARTS_A_ROW = re.compile(r"[0-9:]+|-")  # a GPU's number, a date or a time
_NAME = re.compile(r"[a-z]\w*")
_KNOWN = {"pwr", "sm", "pid", "mclk", "fb", "pviol"}


@dataclass(frozen=True)
class Row:
    gpu: int
    seconds: float | None  # on an arbitrary scale; None without -o T
    values: dict[str, float | None]  # by the header's names, in lower case


def read(lines: Iterable[str], path: str, warn: Callable[[str], None]) -> Iterator[Row]:
    header: list[str] = []
    days, before, headless = 0, 0.0, 0
    for number, line in enumerate(lines, 1):
        cells = re.findall(r'[^\s,;"#]+', line)
        if not cells:
            continue
        marked = line.lstrip().startswith("#")
        if marked or not _STARTS_A_ROW.fullmatch(cells[0]):
            names = [cell.lower() for cell in cells]
            only_names = all(map(_NAME.fullmatch, names))
            if "gpu" in names and _KNOWN & set(names) and (marked or only_names):
                header = names
                if headless:
                    warn(f"{path}: the {headless} rows before the first header are left out")
                    headless = 0
            elif header and not marked and "idx" not in names:
                warn(f"{path}:{number}: not a row, and left out: {printable(line.strip(), 60)}")
            continue
        if not header:
            headless += len(cells) > 1 and all(map(_STARTS_A_ROW.fullmatch, cells[:2]))
            continue
        if header[-1] == "command":
            cells = cells[: len(header)]  # a process's name may have blanks
        row = dict(zip(header, cells))
        where = f"{path}:{number}"
        if len(cells) != len(header):
            if len(cells) < len(header) and not line.endswith("\n"):
                return  # dmon was killed in mid-line
            raise InputError(f"{where}: {len(cells)} cells under a header of {len(header)}")
        seconds = _seconds(row.pop("date", None), row.pop("time", None), where)
        if seconds is not None and "date" not in header:
            days += seconds < before - 43200  # past midnight
            before, seconds = seconds, seconds + 86400 * days
        values = {name: _value(name, cell, where) for name, cell in row.items()}
        if (gpu := values.pop("gpu")) is None:
            raise InputError(f"{where}: the row has no GPU number")
        yield Row(int(gpu), seconds, values)
    if not header:
        raise InputError(f"{path}: no header such as '# gpu pwr ...', so the columns are unknown")


def _value(name: str, cell: str, where: str) -> float | None:
    if name == "pid":
        return float(cell) if re.fullmatch(r"[1-9][0-9]{0,9}", cell) else None
    if _NUMBER.fullmatch(cell):
        return float(cell)
    if cell not in ("-", "N/A") and name in ("gpu", "pwr", "sm", "fb"):
        raise InputError(f"{where}: {name} is '{printable(cell, 40)}', not a number")
    return None


def _seconds(date: str | None, time: str | None, where: str) -> float | None:
    if time is None:
        return None
    try:
        moment = datetime.datetime.strptime(f"{date or 19700101} {time}", "%Y%m%d %H:%M:%S")
    except ValueError:
        text = printable(f"{date or ''} {time}".strip(), 40)
        raise InputError(f"{where}: '{text}' is not a time as dmon writes it") from None
    return moment.replace(tzinfo=datetime.timezone.utc).timestamp()
