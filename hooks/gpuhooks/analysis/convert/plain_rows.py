"""Passes on a record's rows as the text that they are, where no cell needs a closer look.

Lines that differ only in their digits have one shape, so a block of them needs few checks.
"""

from __future__ import annotations

import functools
import io
import itertools
import re
from collections.abc import Callable, Mapping
from operator import itemgetter

from gpuhooks.analysis.convert.table import INTEGER, REAL, TEXT

_TO_SHAPE = bytes.maketrans(b"012345678", b"999999999")
_CELLS = {
    # With more digits, Python might round a number, or write it with an exponent.
    REAL: rb"(?:9{1,11}(?:\.9{1,4})?)?",
    INTEGER: rb"9{0,18}",
    # Printable ASCII that needs no quotes, and can't be a formula.
    TEXT: rb'(?:(?![ =+@-])[^\x00-\x1f",\x7f-\xff]{1,256})?',
}
_TIME = rb"9{10}(?:\.9{1,4})?"
_PADDED_TIME = re.compile(rb"\n([0-9]{10}\.[0-9]+?)0+,")  # The sampler writes three decimals.
_PADDED = re.compile(rb",0[0-9]"), re.compile(rb"\.[0-9]+0[,\n]")


class PlainRows:
    def __init__(self, columns: Mapping[str, str], is_final: bool) -> None:
        """With `is_final`, the numbers must be spelled as Python spells them."""
        self._names, self.is_final = list(columns), is_final
        cells = (_TIME if name == "time" else _CELLS[kind] for name, kind in columns.items())
        line = re.compile(b",".join(cells) + b"\n")
        self._is_plain = functools.lru_cache(2**14)(line.fullmatch)

    def as_csv(self, start: Callable[[bytes], bytes], header: list[str], text: str) -> bytes | None:
        """The lines, each after the `start` for its GPU. None unless all of them are plain."""
        if header != self._names:
            return None
        block = text.encode()
        # A file finds its lines three times as quickly as `splitlines`.
        if not all(map(self._is_plain, set(io.BytesIO(block.translate(_TO_SHAPE))))):
            return None
        if self.is_final:
            block = _PADDED_TIME.sub(lambda found: b"\n%b," % found[1], b"\n" + block)[1:]
            if any(pattern.search(block) for pattern in _PADDED):
                return None
        lines = io.BytesIO(block).readlines()
        if min(lines) < b"1" or max(lines) > b"8":  # a time before 2001, or after 2223
            return None
        at = self._names.index("gpu")
        cells = map(bytes.split, lines, itertools.repeat(b","), itertools.repeat(at + 1))
        parts = lines * 2
        parts[::2], parts[1::2] = map(start, map(itemgetter(at), cells)), lines
        return b"".join(parts)
