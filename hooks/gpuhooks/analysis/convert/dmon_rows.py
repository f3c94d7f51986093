"""The rows of a saved log on one scale of time, and under our names."""

from __future__ import annotations

import collections
import datetime
import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Optional

from gpuhooks.analysis.convert import dmon
from gpuhooks.analysis.convert.gpu_log import GpuFigures, GpuLog
from gpuhooks.analysis.convert.log_reader import MAX_COLUMNS, LogReader, Row
from gpuhooks.analysis.convert.table import FROM_DMON, INTEGER, REAL, TEXT, Cell, Table
from gpuhooks.system.errors import InputError

_OURS = {**FROM_DMON, "temp": "gpu_temp_c"}  # old drivers had one temperature
_LEADING = {
    "source": TEXT, "simulated": INTEGER, "nvml_index": INTEGER, "time": REAL, "elapsed_s": REAL,
}  # fmt: skip
_BATCH = 2000
_DAY_S = 86400
_MAX_GPUS, _MAX_PIDS, _MAX_STEPS = 10_000, 500_000, 200_000

# A row's GPU, Unix time, elapsed seconds, seconds since midnight, and readings.
_Spilled = tuple[Optional[int], Optional[float], float, Optional[float], dict[str, Cell]]


class DmonRows:
    """The header may change on any line, so rows wait in `spill` until all columns are known."""

    def __init__(
        self,
        reader: LogReader,
        interval_s: float | None,
        start: datetime.datetime | None,
        spill: IO[bytes] | None,
    ) -> None:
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

    def read(self, rows: Iterable[Row]) -> None:
        batch: list[_Spilled] = []
        for count, row in enumerate(rows, 1):
            if not count % _BATCH:
                self._check_limits()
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
                if len(batch) == _BATCH:
                    self._keep(batch)
        self._check_limits()
        self._keep(batch)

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

    def _keep(self, batch: list[_Spilled]) -> None:
        if self._spill:
            pickle.dump(batch, self._spill)
            self._batches += 1
        batch.clear()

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

    def table(self, source: str, simulated: bool) -> Table:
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
        rows = self._rows([source, int(simulated)], list(columns), ours)
        return Table("processes" if "pid" in ours else "samples", columns, rows, for_dmon)

    def _rows(
        self, constant: list[Cell], columns: list[str], ours: dict[str, str]
    ) -> Iterator[Sequence[Cell]]:
        assert self._spill
        self._spill.seek(0)
        at = {name: columns.index(column) for name, column in ours.items()}
        blank: list[Cell] = [None] * (len(columns) - len(_LEADING))
        with_clock = "time_of_day" in columns
        for _ in range(self._batches):
            for gpu, unix_time, elapsed_s, time_s, values in pickle.load(self._spill):
                row = [*constant, gpu, unix_time, elapsed_s, *blank]
                if with_clock and time_s is not None:
                    row[len(_LEADING)] = time.strftime("%H:%M:%S", time.gmtime(time_s))
                for name, value in values.items():
                    row[at[name]] = value
                yield row
