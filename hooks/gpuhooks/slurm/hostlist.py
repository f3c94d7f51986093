"""Slurm's host lists: `gpu[01-04,07],rack[1-2]n[1-8]`. Slurm expands `File=` the same way."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Union

from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

MAX_NAMES = 1_000_000

_TOKEN = re.compile(r"\[([^\[\]]*)\]|([^\[\],\s]+)|([,\s]+)|(.)")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_DIGITS = re.compile(r"[0-9]{0,18}")


# Low, high, and the width of the low end as written: [08-100] pads to two digits, [8-010] to one.
_Range = tuple[int, int, int]
_Part = Union[str, list[_Range]]  # literal text, or one pair of brackets


def expand(text: str) -> list[str]:
    """Every name, in Slurm's order and with repeats kept."""
    return [name for parts in _parse(text) for name in _names(parts)]


def count(text: str) -> int:
    return sum(map(_count, _parse(text)))


def contains(text: str, name: str) -> bool:
    return any(_matches(parts, name) for parts in _parse(text))


def first(text: str) -> str:
    terms = _parse(text)
    if not terms:
        raise _invalid(text, "it is empty")
    return "".join(next(_texts(part)) for part in terms[0])


def _parse(text: str) -> list[list[_Part]]:
    terms: list[list[_Part]] = [[]]
    for token in _TOKEN.finditer(text):
        ranges, literal, separator, stray = token.groups()
        if stray:
            raise _invalid(text, f"the {stray} has no partner")
        if separator:
            terms.append([])
        else:
            terms[-1].append(literal or [_range(item, text) for item in ranges.split(",")])
    terms = [parts for parts in terms if parts]
    if sum(map(_count, terms)) > MAX_NAMES:
        raise _invalid(text, f"it has more than {MAX_NAMES:,} names")
    return terms


def _range(item: str, text: str) -> _Range:
    match = _RANGE.fullmatch(item)
    if not match:
        raise _invalid(text, f"'{printable(item, 40)}' is not a number or a range such as 1-4")
    low, high = int(match[1]), int(match[2] or match[1])
    if low > high:
        raise _invalid(text, f"the range {item} runs backwards")
    return low, high, len(match[1])


def _count(parts: list[_Part]) -> int:
    total = 1
    for part in parts:
        if not isinstance(part, str) and total <= MAX_NAMES:
            total *= sum(high - low + 1 for low, high, _ in part)
    return total


def _texts(part: _Part) -> Iterator[str]:
    if isinstance(part, str):
        yield part
        return
    for low, high, width in part:
        for number in range(low, high + 1):
            yield str(number).zfill(width)


def _names(parts: list[_Part]) -> Iterator[str]:
    # The last brackets change fastest, then the first, the second and so on.
    last = max((i for i, part in enumerate(parts) if not isinstance(part, str)), default=0)
    for texts in itertools.product(*map(_texts, [*reversed(parts[:last]), *parts[last:]])):
        yield "".join([*reversed(texts[:last]), *texts[last:]])


def _matches(parts: list[_Part], name: str) -> bool:
    # Brackets may touch digits or each other, so a part can end in more than one place.
    ends = {0}
    for part in parts:
        ends = {end for start in ends for end in _ends(part, name, start)}
    return len(name) in ends


def _ends(part: _Part, name: str, start: int) -> Iterator[int]:
    if isinstance(part, str):
        if name.startswith(part, start):
            yield start + len(part)
        return
    run = _DIGITS.match(name, start)
    for end in range(start + 1, run.end() + 1 if run else 0):
        digits = name[start:end]
        number = int(digits)
        if any(low <= number <= high and str(number).zfill(w) == digits for low, high, w in part):
            yield end


def _invalid(text: str, reason: str) -> InputError:
    return InputError(f"bad host list '{printable(text, 80)}': {reason}")
