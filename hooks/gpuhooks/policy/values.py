"""Values as people type them. The SPANK plugin implements the same grammar for requests."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Union

from gpuhooks.system.data import dataclass
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

MAX_VALUE_CHARS = 64
MIN_SAMPLE_S = 0.1
MAX_SAMPLE_S = 60.0
CLOCK_LEVELS = ("low", "medium", "high")
AUTO, NO_AUTO = (
    "auto",
    "default",
)  # of the SM clock. The second declines a site's default of `auto`.
MAX_SLOWDOWN_PCT = 50
COMPUTE_MODES = ("default", "exclusive")

_NUMBER = r"([0-9]+(?:\.[0-9]+)?)"
_FREQUENCY = rf"{_NUMBER}(?: ?([mg]hz))?"
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


@dataclass(frozen=True)
class Frequencies:
    min_mhz: float
    max_mhz: float


@dataclass(frozen=True)
class Power:
    amount: float
    percent: bool = False  # of the GPU's default limit; else watts


Value = Union[Frequencies, Power, str]


def parse_clock(text: str) -> Frequencies | str:
    """Return the frequencies, or one of CLOCK_LEVELS."""
    if _match("|".join(CLOCK_LEVELS), text):
        return text.lower()
    match = _match(rf"{_FREQUENCY}(?:-{_FREQUENCY})?", text)
    if not match:
        raise _not(text, "a clock", "1320, 1.32GHz, 1005-1410, low, medium or high")
    first, first_unit, second, second_unit = match.groups()
    low = _scaled(first, 3 if (first_unit or second_unit) == "ghz" else 0)
    high = _scaled(second, 3 if second_unit == "ghz" else 0) if second else low
    if low > high:
        raise _not(text, "a clock range", "the lower clock first")
    if low == 0:
        raise _not(text, "a clock", "a frequency above 0")
    return Frequencies(low, high)


def parse_sm_clock(text: str) -> Frequencies | str:
    if _match(f"{AUTO}|{NO_AUTO}", text):
        return text.lower()
    if _match("[a-z]+", text) and text.lower() not in CLOCK_LEVELS:
        raise _not(text, "a clock", "1320, 1.32GHz, 1005-1410, low, medium, high or auto")
    return parse_clock(text)


def parse_slowdown(text: str) -> float:
    """Return 0.05 for 5%. A bare 0.05 could be meant either way."""
    match = _match(rf"{_NUMBER}( ?%)?", text)
    if not match or float(match[1]) > (MAX_SLOWDOWN_PCT if match[2] else 0):
        raise _not(text, "a slowdown", f"0% to {MAX_SLOWDOWN_PCT}%, such as 5%")
    return float(match[1]) / 100


def parse_power(text: str) -> Power:
    match = _match(rf"{_NUMBER}(?: ?(w|kw|%))?", text)
    if not match or float(match[1]) == 0:
        raise _not(text, "a power limit", "an amount above 0, such as 300, 300W, 0.3kW or 70%")
    return Power(_scaled(match[1], 3 if match[2] == "kw" else 0), percent=match[2] == "%")


def parse_ceiling(text: str) -> Power:
    power = parse_power(text)
    if power.percent and power.amount > 100:
        raise _not(text, "a ceiling", "at most 100%, or an amount in watts")
    if text.strip()[-1].isdigit() and power.amount <= 100:  # as watts, it would cripple a fleet
        raise InputError(
            f"{quoted(text)} is ambiguous: write {power.amount:g}% or {power.amount:g}W"
        )
    return power


def parse_sample(text: str) -> float:
    match = _match(rf"{_NUMBER}(?: ?(ms|s|m|min))?", text)
    if not match or not MIN_SAMPLE_S <= _seconds(match) <= MAX_SAMPLE_S:
        raise _not(text, "a sampling interval", "0.1s to 60s, such as 500ms or 5s")
    return _seconds(match)


def parse_duration(text: str) -> float:
    """Return seconds, which is also the unit of a bare number."""
    match = _match(rf"{_NUMBER}(?: ?(ms|{'|'.join(_SECONDS)}))?", text)
    if not match:
        raise _not(text, "a duration", "a number and ms, s, m, h, d or w, such as 10s or 90d")
    return _seconds(match)


def parse_size(text: str) -> int:
    """Return bytes. GB is decimal; GiB is binary, and so is G, as in Slurm."""
    match = _match(rf"{_NUMBER}(?: ?(?:b|([kmgt])(ib|b)?))?", text)
    if not match:
        raise _not(text, "a size", "a number and a unit, such as 256MiB or 40GB")
    number, prefix, suffix = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return round(float(number) * float(1000 if suffix == "b" else 1024) ** power)


def parse_flag(text: str) -> bool:
    if not _match("yes|true|1|no|false|0", text):
        raise _not(text, "a flag", "yes or no")
    return text.lower() in ("yes", "true", "1")


def parse_compute_mode(text: str) -> str:
    if not _match("|".join(COMPUTE_MODES), text):
        raise _not(text, "a compute mode", "default or exclusive")
    return text.lower()


def parse_name(text: str) -> str:
    """Return a profile's or filter's name in lower case, which is how names are compared."""
    if not _match(r"[a-z0-9_.+-]+", text):
        raise _not(text, "a name", "up to 64 letters, digits and _ . + -")
    return text.lower()


def quoted(text: str) -> str:
    return f"'{printable(text, MAX_VALUE_CHARS)}'"


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib  # only mistakes pay for it

    spellings = {name.lower(): name for name in known}
    found = difflib.get_close_matches(word[:MAX_VALUE_CHARS].lower(), spellings, 1, cutoff)
    return spellings[found[0]] if found else None


def suggestion(word: str, known: Collection[str]) -> str:
    """The end of a message about an unknown name: the near miss, or else all the choices."""
    near = nearest(word, known)
    if near is not None:
        return f"did you mean {printable(near)}?"
    return f"choose from {printable(', '.join(known))}" if known else "none is defined"


def _match(pattern: str, text: str) -> re.Match[str] | None:
    # Checked before lower(), which turns the Kelvin sign into an ASCII k.
    if len(text) > MAX_VALUE_CHARS or not text.isascii():
        return None
    return re.fullmatch(pattern, text.lower())


def _scaled(number: str, exponent: int) -> float:
    return float(f"{number}e{exponent}")  # 1.005 * 1000 is not 1005


def _seconds(match: re.Match[str]) -> float:
    number, unit = match.groups()
    return _scaled(number, -3) if unit == "ms" else float(number) * _SECONDS[unit or "s"]


def _not(text: str, kind: str, advice: str) -> InputError:
    if len(text) > MAX_VALUE_CHARS:
        return InputError(f"{quoted(text)} is longer than {MAX_VALUE_CHARS} characters")
    return InputError(f"{quoted(text)} is not {kind}: write {advice}")
