"""Numbers as spreadsheets write them: with either decimal mark, grouped digits or a unit."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

from gpuhooks.study.sweep import columns
from gpuhooks.study.sweep.columns import Column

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


def parse(cell: str, column: Column, mark: str | None) -> float | None:
    """In the role's own unit. None if the cell says that it is unknown. Raise ValueError."""
    if is_unknown(text := _normalised(cell)):
        return None
    if column.role == "time" and (clock := _CLOCK_TIME.fullmatch(text)):
        return sum(float(n or 0) * s for n, s in zip(clock.groups(), (86400, 3600, 60, 1)))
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
    unit = unit or column.unit
    if (scale := columns.scale(column.role, unit) if unit else 1) is None:
        raise ValueError(f"has a unit that does not fit the {column.role}")
    if not 0 <= (value := values.pop() * scale) < 1e30:
        raise ValueError("is negative" if value < 0 else "is too large")
    return float(f"{value:.15g}")  # 1.005 GHz is 1005 MHz, exactly
