"""The rows of a saved log on one scale of time, and under our names."""

from __future__ import annotations

import bisect
import collections
import datetime
import functools
import itertools
import pickle
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple, Optional, Union, cast

from gpuhooks.analysis.convert import csv_text, dmon
from gpuhooks.analysis.convert.dmon_block import Block, clock_times
from gpuhooks.analysis.convert.gpu_log import SUMMED, GpuFigures, GpuLog
from gpuhooks.analysis.convert.log_reader import MAX_COLUMNS, LogReader, Row
from gpuhooks.analysis.convert.table import FROM_DMON, INTEGER, REAL, TEXT, Cell, Part, Table
from gpuhooks.system.errors import InputError

_OURS = {**FROM_DMON, "temp": "gpu_temp_c"}  # old drivers had one temperature
_LEADING = {
    "source": TEXT, "simulated": INTEGER, "nvml_index": INTEGER, "time": REAL, "elapsed_s": REAL,
}  # fmt: skip
_BATCH = 2000
_UNKNOWN = re.compile(r"-(?![0-9])")
_DAY_S = 86400
_MAX_GPUS, _MAX_PIDS, _MAX_STEPS = 10_000, 500_000, 200_000

# A row's GPU, Unix time, elapsed seconds, seconds since midnight, and readings.
_Spilled = tuple[Optional[int], Optional[float], float, Optional[float], dict[str, Cell]]


class _ColumnsChanged(Exception):
    pass


class _Lines(NamedTuple):
    """A block as CSV: the GPU, the two times, the time of day if `has_clock`, and `names`."""

    text: str
    has_clock: bool
    names: list[str]
    times_s: list[int] | None

    def rows(self) -> Iterator[_Spilled]:
        for at, line in enumerate(self.text.split("\n")):
            gpu, unix_time, elapsed_s, *cells = line.split(",")
            values = dict(zip(self.names, map(dmon.value_of, self.names, cells[self.has_clock :])))
            times = float(unix_time) if unix_time else None, float(elapsed_s)
            yield int(gpu), *times, self.times_s[at] if self.times_s else None, values


_Batch = Union[_Lines, list[_Spilled]]


class DmonRows:
    """The header may change on any line, so rows wait in `spill` until all columns are known."""

    def __init__(
        self,
        reader: LogReader,
        interval_s: float | None,
        start: datetime.datetime | None,
        spill: IO[bytes] | None,
    ) -> None:
        self._reader = reader
        self._path, self._exact = reader.path, reader.has_exact_times
        self._interval_s, self._start, self._spill = interval_s, start, spill
        self._gpus: dict[tuple[int | None, str | None], GpuLog] = collections.defaultdict(GpuLog)
        self._texts = set(dmon.TEXT_COLUMNS)
        self._names: dict[str, None] = {}
        self._batches = 0
        self._kinds: set[tuple[bool, bool]] = set()  # whether a row has a time, and a date
        self._first: dict[bool, float] = {}  # with a date, and without
        self._day, self._before_s = 0, 0.0
        self._moment: tuple[datetime.date, float] | None = None
        self._unix_time = 0.0

    @property
    def dated(self) -> bool:
        return self._kinds == {(True, True)}

    def read(self, found: Iterable[Row | Block]) -> Iterator[_Batch]:
        """Yield the rows that it has spilled. The figures are whole when this is exhausted."""
        for is_block, parts in itertools.groupby(found, lambda part: isinstance(part, Block)):
            add = self._add_blocks if is_block else self._add_rows
            for batch in add(cast(Any, parts)):
                self._check_limits()
                if self._spill and batch:
                    pickle.dump(batch, self._spill)
                    self._batches += 1
                    yield batch

    def _add_rows(self, rows: Iterable[Row]) -> Iterator[_Batch | None]:
        batch: list[_Spilled] = []
        for count, row in enumerate(rows, 1):
            self._kinds.add((row.time_s is not None, row.date is not None))
            unix_time, seconds = self._times(row)
            gpu = self._gpus[row.gpu, row.name]
            if seconds is None:
                elapsed_s = gpu.position(row.values) * (self._interval_s or 1.0)
                unix_time = self._start.timestamp() + elapsed_s if self._start else None
            else:
                elapsed_s = seconds - self._first.setdefault(unix_time is None, seconds)
            gpu.add(row.values, seconds)
            if self._spill:
                if row.name:
                    row.values["gpu"] = row.name
                self._texts.update(n for n, cell in row.values.items() if isinstance(cell, str))
                if not row.values.keys() <= self._names.keys():
                    self._names.update(dict.fromkeys(row.values))
                    self._check_limits()
                batch.append((row.gpu, unix_time, round(elapsed_s, 3), row.time_s, row.values))
            if not count % _BATCH:
                yield batch
                batch = []
        yield batch

    def _add_blocks(self, blocks: Iterable[Block]) -> Iterator[_Batch | None]:
        return map(self._add_block, blocks)

    def _add_block(self, block: Block) -> _Lines | None:
        self._kinds.add((block.times_s is not None, block.date is not None))
        has_unix_time, seconds = self._block_times(block)
        ticks = [0] * len(block.gpus)
        summed = {name: block.values[name] for name in SUMMED if name in block.values}
        for number, its in block.turns():
            gpu, count = self._gpus[int(number), None], len(ticks[its])
            if not seconds:
                ticks[its] = range(gpu.ticks, gpu.ticks + count)
            gpu.add_block(count, {name: cells[its] for name, cells in summed.items()}, seconds[its])
        if not self._spill:
            return None
        # The rows of one tick share their times, and spelling those is dear.
        if seconds:
            first = self._first.setdefault(not has_unix_time, seconds[0])
            spelled = {
                s: f"{s if has_unix_time else ''},{round(s - first, 3)}" for s in set(seconds)
            }
        else:
            start = self._start.timestamp() if self._start else None
            since = ((tick, tick * (self._interval_s or 1.0)) for tick in set(ticks))
            spelled = {n: f"{'' if start is None else start + s},{round(s, 3)}" for n, s in since}
        columns: list[Iterable[str]] = [block.gpus, map(spelled.__getitem__, seconds or ticks)]
        if has_clock := bool(block.times_s) and not has_unix_time:
            columns.append(map(clock_times().__getitem__, block.times_s or ()))
        text = "\n".join(map(",".join, zip(*columns, *block.values.values())))
        self._names.update(dict.fromkeys(block.values))
        return _Lines(text, has_clock, list(block.values), block.times_s)

    def _block_times(self, block: Block) -> tuple[bool, list[float]]:
        """As `_times` for each row. Local time is never put forward or back within a minute."""
        clock, unix_time = block.times_s or [], None
        found: list[float] = []
        while (at := len(found)) < len(clock):
            unix_time, seconds = self._times(Row(None, block.date, float(clock[at]), {}))
            end = bisect.bisect_left(clock, clock[at] // 60 * 60 + 60, at)
            found += map((cast(float, seconds) - clock[at]).__add__, clock[at:end])
        if clock:
            self._times(Row(None, block.date, float(clock[-1]), {}))
        return unix_time is not None, found

    def _check_limits(self) -> None:
        """Rows are streamed, but each of these is held until the end."""
        gpus = self._gpus.values()
        for what, count, limit in (
            ("GPU numbers", len(gpus), _MAX_GPUS),
            ("columns", len(self._names), MAX_COLUMNS),
            ("processes", sum(max(len(gpu.pids), len(gpu.in_round)) for gpu in gpus), _MAX_PIDS),
            ("lengths of interval", sum(len(gpu.steps) for gpu in gpus), _MAX_STEPS),
        ):
            if count > limit:
                raise InputError(f"{self._path}: it has more than the limit of {limit:,} {what}")

    def _times(self, row: Row) -> tuple[float | None, float | None]:
        """The row's Unix time, and its time on any scale."""
        if row.time_s is None:
            return None, None
        if (date := row.date) is None:
            if row.time_s < self._before_s - _DAY_S / 2:  # Midnight has passed.
                self._day += 1
            self._before_s = row.time_s
            if not self._start:
                return None, self._day * _DAY_S + row.time_s
            date = self._start.date() + datetime.timedelta(self._day)
        if (date, row.time_s) != self._moment:
            self._moment = date, row.time_s
            local = datetime.datetime.combine(date, datetime.time())
            local += datetime.timedelta(seconds=row.time_s)
            once, again = local.timestamp(), local.replace(fold=1).timestamp()
            # dmon writes local time, in which an hour comes twice when summer time ends.
            self._unix_time = again if once < self._unix_time - 60 and once < again else once
        return self._unix_time, self._unix_time

    def figures(self) -> list[GpuFigures]:
        """By index, and then as they came."""
        keys = sorted(self._gpus, key=lambda key: (key[0] is None, key[0] or 0))
        return [self._gpus[key].figures(*key, self._interval_s, self._exact) for key in keys]

    def table(self, source: str, simulated: bool, batches: Iterable[_Batch] | None = None) -> Table:
        """With the columns so far. Its rows are those in the spill, unless `batches` are given."""
        stamp = []
        if self.dated or self._start:
            stamp = ["time"]
        elif all(has_time for has_time, _ in self._kinds):
            stamp = ["time_of_day"]
        ours = {name: _OURS.get(name, name) for name in self._names}
        # A column of the file's can't take the place of one of ours.
        ours |= {name: f"dmon_{name}" for name in ours if name in (*_LEADING, "time_of_day")}
        columns = dict(_LEADING)
        if not self._start and (True, False) in self._kinds:
            columns["time_of_day"] = TEXT
        for name, column in ours.items():
            columns[column] = TEXT if name in self._texts else REAL
        readings = dict.fromkeys(column for column in ours.values() if columns[column] == REAL)
        for_dmon = [] if "pid" in ours else [*stamp, "nvml_index", *readings]
        constant: list[Cell] = [source, int(simulated)]
        parts = functools.partial(_parts, batches or self._spilled(), constant, list(columns), ours)
        name = "processes" if "pid" in ours else "samples"
        return Table(name, columns, parts(None), for_dmon, in_bulk=parts)

    def _spilled(self) -> Iterator[_Batch]:
        assert self._spill
        self._spill.seek(0)
        for _ in range(self._batches):
            yield pickle.load(self._spill)

    def write_early(self, batches: Iterator[_Batch], write: Callable[[Table], None]) -> bool:
        """Write while `read` goes on. Give up if a later line changes the columns, as few do."""
        reader = self._reader

        def layout() -> object:
            columns = self.table(reader.path, reader.simulated).columns
            return reader.simulated, list(self._names), list(columns.items())

        def unchanged(first: list[_Batch], expected: object) -> Iterator[_Batch]:
            for batch in itertools.chain(first, batches, [[]]):
                if layout() != expected:
                    raise _ColumnsChanged
                yield batch

        first = list(itertools.islice(batches, 1))
        try:
            write(self.table(reader.path, reader.simulated, unchanged(first, layout())))
        except _ColumnsChanged:
            return False
        return True


def _parts(
    batches: Iterable[_Batch],
    constant: list[Cell],
    columns: list[str],
    ours: dict[str, str],
    is_final: bool | None,
) -> Iterator[Part]:
    """Only single rows if `is_final` is None."""
    at = {name: columns.index(column) for name, column in ours.items()}
    blank: list[Cell] = [None] * (len(columns) - len(_LEADING))
    with_clock = "time_of_day" in columns
    for batch in batches:
        if isinstance(batch, _Lines) and is_final is not None:
            layout = ["time_of_day"] * batch.has_clock + [ours[name] for name in batch.names]
            if layout == columns[len(_LEADING) :]:
                start = csv_text.start(constant, is_final)
                text = _UNKNOWN.sub("", batch.text).encode()
                yield start + text.replace(b"\n", b"\n" + start) + b"\n"
                continue
        rows = batch.rows() if isinstance(batch, _Lines) else batch
        for gpu, unix_time, elapsed_s, time_s, values in rows:
            row = [*constant, gpu, unix_time, elapsed_s, *blank]
            if with_clock and time_s is not None:
                row[len(_LEADING)] = time.strftime("%H:%M:%S", time.gmtime(time_s))
            for name, value in values.items():
                row[at[name]] = value
            yield row
