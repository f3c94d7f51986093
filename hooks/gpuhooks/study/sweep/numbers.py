"""Numbers as spreadsheets write them: with either decimal mark, grouped digits or a unit."""

from __future__ import annotations

import re
from collections.abc import Iterable
from unicodedata import normalize

_MHZ = {"mhz": 1.0, "ghz": 1e3, "khz": 1e-3, "hz": 1e-6}
_WATTS = {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3, "mw": 1e-3}
_SECONDS = {
    "s": 1.0, "sec": 1.0, "secs": 1.0, "seconds": 1.0, "ms": 1e-3, "msec": 1e-3, "ns": 1e-9,
    "milliseconds": 1e-3, "us": 1e-6, "μs": 1e-6, "usec": 1e-6, "microseconds": 1e-6,
    "min": 60.0, "mins": 60.0, "minutes": 60.0, "h": 3600.0, "hours": 3600.0,
}  # fmt: skip
_JOULES = {
    "j": 1.0, "joule": 1.0, "joules": 1.0, "kj": 1e3, "mj": 1e-3, "uj": 1e-6, "μj": 1e-6,
    "wh": 3600.0, "kwh": 3.6e6, "mwh": 3.6,
}  # fmt: skip
PERCENT = {"%": 1.0, "pct": 1.0, "percent": 1.0}
UNITS: dict[str, dict[str, float]] = {
    "clock": _MHZ, "limit": _WATTS | PERCENT, "memclock": _MHZ, "observed": _MHZ,
    "time": _SECONDS, "energy": _JOULES, "power": _WATTS, "nodes": {},
}  # fmt: skip
UNKNOWN = re.compile(r"(?i)-{0,2}|[\u2013\u2014\u2212?]|#?n/?a|nan|null|none")
_CELL = re.compile(r"(?i)'?\+?([\d.,][\d.,' \u2019]*?)(e[-+]?\d+)? ?([^\W\d]+|%)?")
_CLOCK_TIME = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")  # as sacct writes it
_FORMS = {
    mark: re.compile(rf"(?=.*\d)(\d*|[1-9]\d{{0,2}}([{other}' \u2019]\d{{3}})+)([{mark}]\d*)?")
    for mark, other in (".,", ",.")
}


def decimal_mark(cells: Iterable[str]) -> str | None:
    """That of the first cell that only one fits. Both fit 1,410."""
    digits = (match[1] for cell in cells if (match := _CELL.fullmatch(cell)))
    fits = ([mark for mark, form in _FORMS.items() if form.fullmatch(its)] for its in digits)
    return next((marks[0] for marks in fits if len(marks) == 1), None)


def scale(role: str, unit: str) -> float:
    """To MHz, watts, seconds or joules. It is 0 for no unit of such a column."""
    case = {"MJ": 1e9, "MW": 1e9, "MWh": 1e9, "Mj": 0, "Mw": 0, "Mwh": 0, "MWH": 0}
    return UNITS[role].get(unit.casefold(), 0) * case.get(unit, 1)


def parse(cell: str, role: str, mark: str | None) -> tuple[float, str | None]:
    """The number, and the unit if the cell has one. Raise ValueError."""
    if role == "time" and (clock := _CLOCK_TIME.fullmatch(cell)):
        return sum(float(n or 0) * s for n, s in zip(clock.groups(), (86400, 3600, 60, 1))), "s"
    if not (match := _CELL.fullmatch(normalize("NFKC", cell).replace("\u2212", "-"))):
        raise ValueError("is negative" if re.match(r"[-\u2212][\d.,]", cell) else "is not a number")
    digits, exponent, unit = match.groups()
    values = {
        float(re.sub(rf"[^\d{each}]", "", digits).replace(each, ".") + (exponent or ""))
        for each in mark or _FORMS
        if _FORMS[each].fullmatch(digits)
    }
    if not values or max(values) >= 1e30:
        raise ValueError(f"is too large, or no number with the decimal mark '{mark or '.'}'")
    if len(values) > 1:
        raise ValueError("may have a decimal mark or grouped thousands: say which with --decimal")
    if unit and not scale(role, unit):
        raise ValueError(f"has a unit that does not fit the {role}")
    return values.pop(), unit
