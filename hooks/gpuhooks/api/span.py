"""One start and its stop: the counters at both, and the marks that tell the job's record."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from gpuhooks.api.guard import Guard, warn_once
from gpuhooks.records import marks
from gpuhooks.study import this_job
from gpuhooks.study.counters import Counters, Readings, used_between
from gpuhooks.system.deadline import boot_time

_NOT_KEPT = "a mark is not kept"
_TICK_S = 2e-6  # A record keeps times to a microsecond.


class Used(NamedTuple):
    duration_s: float
    by_gpu: dict[str, float | None]
    error_j: float
    partial: bool
    simulated: bool


@functools.cache
def _place() -> tuple[this_job.ThisJob | None, Counters]:
    job = this_job.find(*this_job.default_place())
    return job, Counters(job, warn_once)


# A child has neither the parent's threads nor a right to its handles.
os.register_at_fork(after_in_child=_place.cache_clear)


class Span:
    def __init__(self, name: str) -> None:
        self._name = name
        self._job, self._counters = _place()
        # The time that the driver takes is ours, and no part of the phase.
        self._first = self._read().carried_to(boot_time())
        self._last_s: float | None = None  # before the stop
        self._is_marked = False  # A stop with no start would end another rank's span.
        with Guard(_NOT_KEPT):
            if self._job:
                self._job.leave([self._mark(marks.START, self._first)])
                self._is_marked = True

    def _read(self) -> Readings:
        with Guard("energy is not measured"):  # as when no more threads can be started
            return self._counters.read()
        return Readings(boot_time(), {})

    def _mark(self, kind: str, readings: Readings) -> marks.Mark:
        return this_job.new_mark(kind, self._name, readings.at_s, counters=readings.counters_mj)

    def stop(self, counts: dict[str, float], rates: dict[str, float]) -> Used:
        last = self._read()
        self._last_s = last.at_s
        with Guard(_NOT_KEPT):
            if self._job and self._is_marked:
                stop, more = self._mark(marks.STOP, last), _in_groups(counts, rates)
                if more:
                    stop.metrics, stop.rates = more.pop()
                self._job.leave([*self._carrying(more), stop], is_owed=True)
        by_gpu, error_j = used_between(self._first, last)
        partial = None in by_gpu.values() or self._counters.lacks_some
        return Used(
            last.at_s - self._first.at_s, by_gpu, error_j, partial, self._counters.simulated
        )

    def add(self, counts: dict[str, float], rates: dict[str, float]) -> None:
        if self._job and self._is_marked:
            self._job.leave(self._carrying(_in_groups(counts, rates)))

    def _carrying(self, groups: list[tuple[dict[str, float], list[str]]]) -> list[marks.Mark]:
        """Only a start or a stop can give a phase metrics. Inside the span, these add no time."""
        found, at_s = [], self._last_s or boot_time()
        for metrics, rates in groups:
            at_s -= 2 * _TICK_S
            found += [
                this_job.new_mark(marks.START, self._name, at_s),
                this_job.new_mark(marks.STOP, self._name, at_s + _TICK_S, metrics, rates),
            ]
        self._last_s = self._last_s and at_s
        return found


def _in_groups(
    counts: dict[str, float], rates: dict[str, float]
) -> list[tuple[dict[str, float], list[str]]]:
    """As many metrics as one mark takes, each time with the names of the rates among them."""
    given, size = list({**counts, **rates}.items()), marks.MAX_METRICS
    groups = (dict(given[first : first + size]) for first in range(0, len(given), size))
    return [(group, [name for name in group if name in rates]) for group in groups]
