"""Numbers as spreadsheets write them: with either decimal mark, grouped digits or a unit."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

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
PERCENT = ("%", "pct", "percent")
UNITS: dict[str, dict[str, float]] = {
    "clock": _MHZ, "limit": {**_WATTS, **dict.fromkeys(PERCENT, 1.0)}, "memclock": _MHZ,
    "observed": _MHZ, "time": _SECONDS, "energy": _JOULES, "power": _WATTS, "nodes": {},
}  # fmt: skip
_UNKNOWN = {"", "-", "--", "\u2013", "\u2014", "?", "na", "n/a", "#n/a", "nan", "null", "none"}
_CELL = re.compile(r"'?\+?(-?[\d.,][\d.,' \u2019]*?)(e[-+]?\d+)? ?([^\W\d]+|%)?", re.IGNORECASE)
_CLOCK_TIME = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")  # as sacct writes it
_FORMS = {
    mark: re.compile(rf"-?(\d*|[1-9]\d{{0,2}}([{other}' \u2019]\d{{3}})+)([{mark}]\d*)?")
    for mark, other in (".,", ",.")
}


def _normalised(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip()


def is_unknown(cell: str) -> bool:
    return _normalised(cell).casefold() in _UNKNOWN


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The one that most cells need. None if they don't tell, as 1,410 alone does not."""
    votes = dict.fromkeys(_FORMS, 0)
    for cell in cells:
        if match := _CELL.fullmatch(_normalised(cell)):
            fits = [mark for mark, form in _FORMS.items() if form.fullmatch(match[1])]
            if len(fits) == 1:
                votes[fits[0]] += 1
    if votes["."] != votes[","]:
        return max(votes, key=votes.__getitem__)
    return "." if delimiter == "," else None


def scale(role: str, unit: str) -> float | None:
    """To MHz, watts, seconds or joules. None if it is no unit of such a column."""
    factor = UNITS[role].get(unit.casefold())
    if unit in ("Mj", "Mw", "Mwh", "MWH"):  # The case is lost that would tell milli from mega.
        return None
    return factor * 1e9 if factor and unit in ("MJ", "MW", "MWh") else factor


def parse(cell: str, role: str, mark: str | None) -> tuple[float, str | None]:
    """The number, and the unit if the cell has one. Raise ValueError."""
    text = _normalised(cell)
    if role == "time" and (clock := _CLOCK_TIME.fullmatch(text)):
        return sum(float(n or 0) * s for n, s in zip(clock.groups(), (86400, 3600, 60, 1))), "s"
    if not (match := _CELL.fullmatch(text)) or not re.search(r"\d", match[1]):
        raise ValueError("is not a number")
    digits, exponent, unit = match.groups()
    values = {
        float(re.sub(rf"[^\d{each}-]", "", digits).replace(each, ".") + (exponent or ""))
        for each in mark or _FORMS
        if _FORMS[each].fullmatch(digits)
    }
    if not values:
        raise ValueError(f"is not a number with the decimal mark of the others, '{mark or '.'}'")
    if len(values) > 1:
        raise ValueError("may have a decimal mark or grouped thousands: say which with --decimal")
    if unit and not scale(role, unit):
        raise ValueError(f"has a unit that does not fit the {role}")
    if not 0 <= (value := values.pop()) < 1e30:
        raise ValueError("is negative" if value < 0 else "is too large")
    return value, unit
