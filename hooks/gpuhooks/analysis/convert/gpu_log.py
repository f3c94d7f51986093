"""What one GPU's rows in a saved log add up to."""

from __future__ import annotations

import collections
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

from gpuhooks.analysis.convert.table import Cell
from gpuhooks.records.gpu_totals import Stat, gap_limit_s

# No GPU's power leaps by this much for a single row.
_PAUSE_RATIO = 50
SUMMED = ("pwr", "sm", "fb")


@dataclass(frozen=True)
class GpuFigures:
    nvml_index: int | None
    gpu: str | None  # what else the log calls it
    samples: int
    interval_s: float
    interval_assumed: bool
    power_mean_w: float | None
    energy_j: float | None
    energy_source: str | None  # counter | power
    util_mean_pct: float | None
    memory_peak_mib: float | None
    pids: list[int]

    @property
    def label(self) -> str:
        return " ".join(str(part) for part in (self.nvml_index, self.gpu) if part is not None)


@dataclass
class _Counter:
    """The rises of the driver's energy counter, without those of a pause between two runs."""

    last_mj: float | None = None
    total_mj: float = 0
    rises: tuple[float, float] = (0, 0)  # the last two; the later is not in the total yet

    def add(self, reading_mj: float) -> None:
        if self.last_mj is not None and reading_mj > self.last_mj:  # It falls at a driver's reload.
            rise = reading_mj - self.last_mj
            self.total_mj += self._pending(rise)
            self.rises = self.rises[1], rise
        self.last_mj = reading_mj

    def _pending(self, next_rise: float) -> float:
        beside = max(self.rises[0], next_rise)
        return 0 if 0 < beside * _PAUSE_RATIO < self.rises[1] else self.rises[1]

    @property
    def joules(self) -> float:
        return (self.total_mj + self._pending(0)) / 1000


@dataclass
class GpuLog:
    samples: int = 0
    ticks: int = 0  # pmon's rows, in the same file, are no time spent
    stats: dict[str, Stat] = field(default_factory=lambda: collections.defaultdict(Stat))
    pids: set[int] = field(default_factory=set)
    rounds: int = 0  # of pmon's rows: one ends when a process comes again
    in_round: set[Cell] = field(default_factory=set)
    # By the seconds from one time to the next: how often, and with how many rows.
    steps: collections.Counter[float] = field(default_factory=collections.Counter)
    step_rows: collections.Counter[float] = field(default_factory=collections.Counter)
    last: float | None = None
    rows_at_last: int = 0
    first_time: bool = True
    counter: _Counter = field(default_factory=_Counter)
    watts: float | None = None  # in the last row
    step_watts: dict[float, Stat] = field(default_factory=lambda: collections.defaultdict(Stat))
    last_step: float = 0
    steady: set[float] = field(default_factory=set)  # steps that came twice running are no pauses

    def position(self, values: dict[str, Cell]) -> int:
        """How many intervals have passed before this next row."""
        if "pid" not in values:
            return self.ticks
        pid = values["pid"]  # None in the one row of a round with no process
        if self.in_round and (pid is None or self.in_round & {pid, None}):
            self.rounds += 1
            self.in_round.clear()
        self.in_round.add(pid)
        return self.rounds

    def add(self, values: dict[str, Cell], seconds: float | None) -> None:
        self.samples += 1
        if "pid" in values:
            if isinstance(pid := values["pid"], int) and pid > 0:
                self.pids.add(pid)
            return
        self.ticks += 1
        for name in SUMMED:
            if isinstance(value := values.get(name), (int, float)):
                self.stats[name].add(value)
        if isinstance(reading_mj := values.get("energy_mj"), (int, float)):
            self.counter.add(reading_mj)
        self._add_time(seconds)
        self.watts = watts if isinstance(watts := values.get("pwr"), (int, float)) else None

    def add_block(self, count: int, cells: Mapping[str, list[str]], times: list[float]) -> None:
        """As `add` for each of dmon's rows, less what only a log with exact times needs."""
        self.samples += count
        self.ticks += count
        for name, its in cells.items():
            if known := list(map(int, filter("-".__ne__, its) if "-" in its else its)):
                self.stats[name].add_all(cast("list[float]", known))
        if not times:
            self._add_time(None)
            self.rows_at_last += count - 1
            return
        for seconds in times[:2]:  # A log's first second is not like the others.
            self._add_time(seconds)
        steps = list(map(operator.sub, times[2:], times[1:]))
        if steps and min(steps) > 0 and self.rows_at_last == 1:
            counted = collections.Counter(steps)
            self.steps.update(counted)
            self.step_rows.update(counted)
            self.last, self.first_time = times[-1], False
        else:
            for seconds in times[2:]:
                self._add_time(seconds)

    def _add_time(self, seconds: float | None) -> None:
        if seconds != self.last:
            if seconds is not None and self.last is not None:
                # At several rows a second, the first second has only some of them.
                if seconds > self.last and not (self.first_time and self.rows_at_last > 1):
                    self._add_step(round(seconds - self.last, 3))
                self.first_time = False
            self.last, self.rows_at_last = seconds, 0
        self.rows_at_last += 1

    def _add_step(self, step: float) -> None:
        self.steps[step] += 1
        self.step_rows[step] += self.rows_at_last
        if self.watts is not None:
            self.step_watts[step].add(self.watts)
        if abs(step - self.last_step) < 0.1 * step:
            self.steady.update((step, self.last_step))
        self.last_step = step

    def interval_s(self) -> float | None:
        """Times may be whole seconds, and a file may hold several runs with gaps between them."""
        if not self.steps:
            return None
        usual = max(self.steps, key=lambda step: (self.steps[step], -step))
        steps = [step for step in self.steps if step <= gap_limit_s(usual)]
        mean = sum(s * self.steps[s] for s in steps) / sum(self.step_rows[s] for s in steps)
        return usual if usual % 1 == 0 and abs(mean - usual) < 0.02 * usual else round(mean, 4)

    def _over_time(self, interval_s: float) -> tuple[float | None, float]:
        """Mean watts and seconds, where each row stands for the time until the next."""
        power, total_s = Stat(), interval_s
        if self.watts is not None:
            power.add(self.watts, interval_s)
        for step, count in self.steps.items():
            lasts_s = step if step <= gap_limit_s(interval_s) or step in self.steady else interval_s
            total_s += count * lasts_s
            if (watts := self.step_watts[step]).mean is not None:
                power.add(watts.mean, watts.weight * lasts_s)
        return power.mean, total_s

    def figures(
        self, index: int | None, name: str | None, interval_s: float | None, exact_times: bool
    ) -> GpuFigures:
        known = interval_s or self.interval_s()
        power, util = self.stats["pwr"].mean, self.stats["sm"].mean
        total_s = self.ticks * (known or 1)
        if exact_times and known and not interval_s:
            power, total_s = self._over_time(known)
        energy_j, source = (None, None) if power is None else (power * total_s, "power")
        if self.counter.joules:
            energy_j, source = self.counter.joules, "counter"
        return GpuFigures(
            nvml_index=index,
            gpu=name,
            samples=self.samples,
            interval_s=known or 1.0,
            interval_assumed=known is None,
            power_mean_w=None if power is None else round(power, 1),
            energy_j=None if energy_j is None else round(energy_j, 1),
            energy_source=source,
            util_mean_pct=None if util is None else round(util, 1),
            memory_peak_mib=self.stats["fb"].peak,
            pids=sorted(self.pids),
        )
