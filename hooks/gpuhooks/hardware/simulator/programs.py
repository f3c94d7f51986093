"""Programs for the simulator to play: read from a table, and put in phases, with noise."""

from __future__ import annotations

import contextlib
import csv
import io
import math
import random
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean

from gpuhooks.hardware.simulator.curves import Row
from gpuhooks.system import decoding
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

CHECKPOINT = "checkpoint"  # the phase in which every rank waits
_NEEDED = {"clock_mhz": (100, 20_000), "time_s": (1e-9, 1e9), "power_w": (1, 20_000)}
_ACTIVITIES = ("tensor_active", "fp64_active", "fp32_active", "dram_active", "sm_active")
_RANGES: dict[str, tuple[float, float]] = {**_NEEDED, **dict.fromkeys(_ACTIVITIES, (0, 1))}
_MAX_BYTES, _MAX_CLOCKS, _MAX_FACTOR = 16 * 2**20, 200, 1000
_LEAST_PHASE_S = 0.1


@dataclass(frozen=True)
class Program:
    rows: list[Row]
    clocks_mhz: list[float]
    has_counters: bool  # else they are made up from its times, and so are exact


@dataclass(frozen=True)
class Phase:
    rows: list[Row] | None  # None: a checkpoint
    seconds: float  # at the top clock


def read_table(path: str) -> dict[str, Program]:
    """By the column `workload`. Rows of one clock are repeats."""
    with open(path, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    try:
        if len(data) > _MAX_BYTES:
            raise ValueError("it is larger than the limit of 16 MiB")
        return _parse(unicodedata.normalize("NFC", decoding.decode(data)))
    except (ValueError, csv.Error) as error:
        raise InputError(printable(f"{path}: {error}")) from None


def _parse(text: str) -> dict[str, Program]:
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    lines = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = (cells for cells in lines if any(cell.strip() for cell in cells))
    header = [name.strip().lower() for name in next(rows, [])]
    if lacking := [name for name in _NEEDED if name not in header]:
        raise ValueError(f"its first line must be the header, and has no column {lacking[0]}")
    if twice := [name for name in ("workload", *_RANGES) if header.count(name) > 1]:
        raise ValueError(f"it has the column {twice[0]} twice")
    found: dict[str, dict[float, list[list[float]]]] = {}
    for cells in rows:
        named = dict(zip_longest(header, map(str.strip, cells), fillvalue=""))
        try:
            if any(cells[len(header) :]):
                raise ValueError("it has more cells than the header")
            if named.get("workload") == "":
                raise ValueError("its workload has no name")
            numbers = [_number(name, named.get(name, "0")) for name in _RANGES]
        except ValueError as error:
            raise ValueError(f"line {lines.line_num}: {error}") from None
        found.setdefault(named.get("workload", ""), {}).setdefault(numbers[0], []).append(numbers)
    if not found:
        raise ValueError("it has a header, but no rows")
    # A name that is spelt otherwise in one row would take that clock from its program.
    if lone := [name for name, by_clock in found.items() if len(by_clock) == 1]:
        raise ValueError(f"the workload '{lone[0][:40]}' has only one clock, and needs two or more")
    has_counters = not {*header}.isdisjoint(_ACTIVITIES[:-1])
    return {name: _program(by_clock, has_counters) for name, by_clock in found.items()}


def _number(column: str, cell: str) -> float:
    least, most = _RANGES[column]
    with contextlib.suppress(ValueError):
        if least <= float(cell) <= most:
            return float(cell)
    raise ValueError(f"{column} '{cell[:40]}' is no number from {least:g} to {most:g}")


def _program(by_clock: dict[float, list[list[float]]], has_counters: bool) -> Program:
    if len(by_clock) > _MAX_CLOCKS:
        raise ValueError(f"a program has more than the limit of {_MAX_CLOCKS} clocks")
    means = [[*map(fmean, zip(*by_clock[mhz]))] for mhz in sorted(by_clock)]
    top_mhz, top_s = means[-1][:2]
    rows = []
    for mhz, seconds, watts, *activities in means:
        clock, time = mhz / top_mhz, seconds / top_s
        if not 1 / _MAX_FACTOR < time < _MAX_FACTOR:
            raise ValueError(f"a program's times differ by a factor of {_MAX_FACTOR} or more")
        activities = activities if has_counters else [min(1, 0.4 / time / clock), 0, 0, 0, 0.9]
        rows.append(Row(*(round(each, 6) for each in (clock, time, watts, *activities))))
    return Program(rows, sorted(by_clock), has_counters)


def phases_of(programs: dict[str, Program], plan: str | None) -> list[Phase]:
    """`plan` is as in `train:60,checkpoint:10`, which then repeats."""
    if plan is None and len(programs) == 1:
        return [Phase(next(iter(programs.values())).rows, math.inf)]
    phases, plan = [], unicodedata.normalize("NFC", plan or "")
    for name, _, seconds in (part.partition(":") for part in plan.split(",")):
        if name not in programs and name != CHECKPOINT:
            raise InputError(
                f"--phases: choose from {printable(', '.join([*programs, CHECKPOINT]), 400)}"
            )
        is_number = seconds.replace(".", "", 1).isdecimal()
        if seconds and not (is_number and float(seconds) >= _LEAST_PHASE_S):
            raise InputError(
                f"--phases: '{printable(seconds, 40)}' is no number of seconds "
                f"from {_LEAST_PHASE_S} up"
            )
        rows = programs[name].rows if name in programs else None
        phases.append(Phase(rows, float(seconds or math.inf)))
    return phases


class Course:
    """How far a job has come through its phases, and how its speed wanders by chance."""

    def __init__(self, phases: Sequence[Phase], noise: float, seed: int) -> None:
        self._phases, self._noise, self._seed = phases, noise, seed
        self._at, self._left_s = 0, phases[0].seconds
        self._wander = -1, 1.0
        self.done_s = 0.0

    @property
    def phase(self) -> Phase:
        return self._phases[self._at % len(self._phases)]

    def wander(self, now: float) -> float:
        """A factor on its speed and its activities, which is new each second."""
        if self._wander[0] != (second := int(now)):
            drawn = random.Random(f"{self._seed} {second}").gauss(1, self._noise)
            self._wander = second, max(0.1, drawn)
        return self._wander[1]

    def go(self, seconds_at_top: float) -> None:
        self.done_s += seconds_at_top
        self._left_s -= seconds_at_top
        while self._left_s <= 0:
            self._at += 1
            self._left_s += self.phase.seconds
