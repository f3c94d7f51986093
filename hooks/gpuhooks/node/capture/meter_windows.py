"""Turns a meter's readings into windows of whole watts, which are all that jobs get to see.

A node has one run of windows for all its jobs, so that no two can be subtracted for a finer view.
"""

from __future__ import annotations

import contextlib

from gpuhooks.hardware.meters.meter import Meter, Values
from gpuhooks.records.host_energy import BELOW_THE_GPUS
from gpuhooks.records.totals import COARSE_S
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.errors import Failure

CHANGED = "the node's meter changed"
_KEPT_S = 180.0  # The totals that a killed sampler left are younger than this.
_FINE_S = 0.5
_REST_S = 5.0  # The shorter it is, the surer we are to notice a counter that has begun anew.
_BELOW_S = 30.0  # A BMC lags the GPUs, so for a shorter time it may well show less than they do.
_GPU_W = (1, 5000)  # the least and the most that one counter can show


@dataclass(frozen=True)
class Window:
    """Its times are since boot."""

    from_s: float
    until_s: float
    watts: int = 0
    problem: str | None = None  # why its watts are unknown


@dataclass
class State:
    """What a new sampler goes on from. It has raw readings, so only root can read its file."""

    FORMAT = 1

    format: int = 1
    values: dict[str, float] = field(default_factory=dict)
    read_s: float = 0.0
    opened_s: float = 0.0  # This and the next two are of the window that is still open.
    joules: float = 0.0
    gpus_j: dict[str, float] = field(default_factory=dict)
    below_s: float = 0.0
    windows: list[Window] = field(default_factory=list)


class Windows:
    def __init__(self, meter: Meter, path: str, since_s: float) -> None:
        """`since_s` is when the eldest job began."""
        self._meter, self._path = meter, path
        self._state, self._saved_s = State(), 0.0
        with contextlib.suppress(FileNotFoundError, schema.Unreadable):
            if (saved := schema.read(State, path, 2**22)).read_s >= since_s:
                self._state = saved

    @property
    def closed(self) -> list[Window]:
        return self._state.windows

    @property
    def rests_until(self) -> float:
        """A counter loses nothing by going unread while its window can't close."""
        state = self._state
        if not (self._meter.kind.is_secret and state.values):
            return 0
        return min(state.read_s + _REST_S, state.opened_s + COARSE_S) - _FINE_S

    def add(self, values: Values, now: float, gpus_j: Values | None) -> None:
        """A window can begin or end only with `gpus_j`, the counters that are to be taken off."""
        state = self._state
        try:
            if state.values and not self._advance(values, now):
                return
        except Failure as error:
            self._close(Window(state.opened_s, now, problem=str(error)))
            state.values = {}
        if gpus_j is None:
            return
        if state.values:
            if now - state.opened_s < (COARSE_S if self._meter.kind.is_secret else _FINE_S):
                return
            self._close(self._window(now, gpus_j))
        self._open(values, now, gpus_j)

    def _advance(self, values: Values, now: float) -> bool:
        """Return whether the meter has moved on."""
        state = self._state
        if values.keys() != state.values.keys():
            raise Failure(CHANGED)
        if (joules := self._meter.joules(state.values, values, now - state.read_s)) is None:
            return False
        state.values, state.read_s, state.joules = values, now, state.joules + joules
        return True

    def _window(self, now: float, gpus_j: Values) -> Window:
        state, seconds = self._state, now - self._state.opened_s
        rises = [joules - state.gpus_j.get(key, joules) for key, joules in gpus_j.items()]
        is_possible = all(_GPU_W[0] <= rise / seconds <= _GPU_W[1] for rise in rises)
        if gpus_j.keys() != state.gpus_j.keys() or not is_possible:
            why = "a GPU's energy counter began anew or failed, so it can't be taken off the meter"
            return Window(state.opened_s, now, problem=why)
        watts = round((state.joules - sum(rises)) / seconds)
        state.below_s = state.below_s + seconds if watts <= 0 else 0
        return Window(
            state.opened_s, now, watts, BELOW_THE_GPUS if state.below_s > _BELOW_S else None
        )

    def _close(self, window: Window) -> None:
        """The list is replaced whole, since another thread goes through it."""
        kept = [each for each in self.closed if each.until_s > window.from_s - _KEPT_S]
        self._state.windows = [*kept, window]

    def _open(self, values: Values, now: float, gpus_j: Values) -> None:
        state = self._state
        state.values, state.gpus_j, state.joules = values, gpus_j, 0.0
        state.read_s = state.opened_s = now
        if now >= self._saved_s + COARSE_S:
            self._saved_s = now
            with contextlib.suppress(OSError):  # /run is full, and only a restart would need it
                files.write(self._path, schema.dumps(state))
