"""Many lines of dmon's at once, by column, if each is a plain row of whole numbers."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuhooks.analysis.convert.log_reader import date_of

_END = ";"  # of a line, as a cell of its own
_is_reading = functools.lru_cache(2**15)(re.compile(r"-|0|[1-9][0-9]{0,8}").fullmatch)
_is_gpu = re.compile(r"0|[1-9][0-9]{0,3}").fullmatch


@dataclass
class Block:
    """All its rows have one date, and their times never fall. Cells are text, and `-` unknown."""

    gpus: list[str]
    date: datetime.date | None
    times_s: list[int] | None  # since midnight
    values: dict[str, list[str]]

    def turns(self) -> Iterator[tuple[str, slice]]:
        """Each GPU with some of its rows, in their order. Where GPUs take turns, those are all."""
        gpus, count = self.gpus, len(set(self.gpus))
        if gpus[count:] == gpus[:-count]:
            return ((gpu, slice(at, None, count)) for at, gpu in enumerate(gpus[:count]))
        return ((gpu, slice(at, at + 1)) for at, gpu in enumerate(gpus))


def block_of(lines: Sequence[str], header: Sequence[str], separator: str | None) -> Block | None:
    text, width = "".join(lines), len(header) + 1
    if not text.endswith("\n"):
        return None
    if separator is None:
        cells = text.replace("\n", f" {_END} ").split()
    else:
        text = text.replace("\n", f",{_END},").replace(", ", ",")
        cells = text.lstrip(" ").split(",")[:-1] if separator == "," else []
    if len(cells) != width * len(lines) or set(cells[width - 1 :: width]) != {_END}:
        return None
    values = {name: cells[at::width] for at, name in enumerate(header)}
    gpus, dates, times = values.pop("gpu"), values.pop("date", None), values.pop("time", None)
    if not all(map(_is_gpu, set(gpus))) or not all(map(_is_reading, set().union(*values.values()))):
        return None
    if dates and dates.count(dates[0]) < len(dates):
        return None
    try:
        date = date_of(dates[0]) if dates else None
        times_s = list(map(_clock().__getitem__, times)) if times else None
    except (KeyError, ValueError):
        return None
    return None if times_s and times_s != sorted(times_s) else Block(gpus, date, times_s, values)


@functools.cache
def clock_times() -> list[str]:
    """By the seconds since midnight."""
    sixty = [f"{number:02}" for number in range(60)]
    return [f"{hour}:{minute}:{s}" for hour in sixty[:24] for minute in sixty for s in sixty]


@functools.cache
def _clock() -> dict[str, int]:
    return dict(zip(clock_times(), range(len(clock_times()))))
