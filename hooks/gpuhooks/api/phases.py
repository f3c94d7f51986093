"""`gpuhooks.phase`. What is slow to import is loaded when the first phase starts."""

from __future__ import annotations

import os
import time
from contextvars import ContextVar

from gpuhooks.api.guard import Guard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any, SupportsFloat, TypeVar, overload

    from gpuhooks.api.span import Span

    Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_NAME_CHARS, _MAX_VALUE = 64, 1e100  # as in records/marks.py, which is slow to import
_open: ContextVar[tuple[Phase, ...]] = ContextVar("gpuhooks_phases", default=())


class Phase:
    """One measured stretch of a program. Make one with `gpuhooks.phase`.

    Its figures are None until it has ended, and so is any that is not known.
    """

    name: str
    duration_s: float | None
    energy_j: float | None
    """What this node's GPUs of the job used, whichever of the job's processes caused it."""
    energy_error_j: float | None
    """How far off `energy_j` may be, since a GPU's counter moves in steps."""
    energy_partial: bool
    """Whether `energy_j` lacks some of those GPUs."""
    energy_by_gpu: dict[str, float | None]
    """Joules by UUID. None for a GPU that is shared, is out of reach, or did not answer."""
    simulated: bool
    counts: dict[str, float]
    rates: dict[str, float]

    def __init__(self, name: str, sync: Callable[[], object] | None = None) -> None:
        _check_name(name)
        self.name, self._sync = name, sync
        self._entered: list[Phase] = []  # itself, and a twin for each `with` that overlaps
        self._free = [self]  # Taking from a list is atomic, and needs no lock that a fork can keep.
        self._span: Span | None = None
        self._is_open = False
        self._clear()

    def _clear(self) -> None:
        self.duration_s = self.energy_j = self.energy_error_j = None
        self.energy_partial = self.simulated = False
        self.energy_by_gpu, self.counts, self.rates = {}, {}, {}
        self._times_rated: dict[str, int] = {}

    def __repr__(self) -> str:
        return f"<Phase {self.name!r} duration_s={self.duration_s} energy_j={self.energy_j}>"

    def __reduce__(self) -> tuple[object, ...]:
        """A worker can return its phase to its parent."""
        figures = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return Phase, (self.name,), figures

    @property
    def power_mean_w(self) -> float | None:
        if self.energy_j is None or not self.duration_s:
            return None
        return self.energy_j / self.duration_s

    def count(self, /, **amounts: SupportsFloat) -> None:
        """Note work that this process did, such as `images=256`. Amounts of one name add up."""
        given = _numbers(amounts, self.rates)
        for name, amount in given.items():
            self.counts[name] = self.counts.get(name, 0) + amount
        self._add_late(given, {})

    def rate(self, /, **rates: SupportsFloat) -> None:
        """Note a speed of the whole job, such as `tflops=410`. Rates are averaged, never added."""
        given = _numbers(rates, self.counts)
        for name, rate in given.items():
            self._times_rated[name] = times = self._times_rated.get(name, 0) + 1
            self.rates[name] = (mean := self.rates.get(name, 0)) + (rate - mean) / times
        self._add_late({}, given)

    def _add_late(self, counts: dict[str, float], rates: dict[str, float]) -> None:
        """What no stop will carry: it has been, or it is the parent's to make."""
        if self._span and (not self._is_open or self._pid != os.getpid()):
            with Guard("a mark is not kept"):
                self._span.add(counts, rates)

    def metrics(self) -> dict[str, float]:
        """The known figures, under names such as `epoch/energy_j`, for an experiment tracker."""
        noted = {**self.counts, **self.rates}
        figures = {
            # MLflow makes a folder of what stands before a slash.
            **{name.replace("/", "_per_"): value for name, value in noted.items()},
            "duration_s": self.duration_s,
            "energy_j": self.energy_j,
            "energy_error_j": self.energy_error_j,
            "power_mean_w": self.power_mean_w,
            "energy_partial": 1.0 if self.energy_partial else None,
            "simulated": 1.0 if self.simulated else None,
        }
        return {f"{self.name}/{key}": value for key, value in figures.items() if value is not None}

    def __enter__(self) -> Phase:
        if self._sync:
            self._sync()
        try:
            entered = self._free.pop()
        except IndexError:  # by recursion, or in another thread
            entered = Phase(self.name, self._sync)
        entered._start()
        self._entered.append(entered)
        _open.set((*_open.get(), entered))
        return entered

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A generator can be resumed in another thread, which knows nothing of its phase.
        here = [each for each in _open.get() if each in self._entered]
        self._entered.remove(entered := (here or self._entered)[-1])
        _open.set(tuple(each for each in _open.get() if each is not entered and each._is_open))
        try:
            if self._sync and kind is None:
                self._sync()
        finally:
            entered._stop()
            if entered is self:
                self._free.append(self)

    def _start(self) -> None:
        self._clear()
        self._span, self._pid, self._is_open = None, os.getpid(), True
        with Guard("phases are not measured"):
            from gpuhooks.api.span import Span

            self._span = Span(self.name)
        self._began = time.perf_counter()

    def _stop(self) -> None:
        self.duration_s, self._is_open = time.perf_counter() - self._began, False
        if self._pid != os.getpid():  # The phase is the parent's to stop.
            self._span = None
        if not self._span:
            return
        with Guard("phases are not measured"):
            used = self._span.stop(self.counts, self.rates)
            self.duration_s, self.simulated = used.duration_s, used.simulated
            self.energy_by_gpu = used.by_gpu
            if known := [joules for joules in used.by_gpu.values() if joules is not None]:
                self.energy_j, self.energy_error_j = round(sum(known), 3), used.error_j
                self.energy_partial = used.partial

    def __call__(self, function: Function) -> Function:
        """Make each call a phase of its own, which the function gets from `current_phase`."""
        import functools
        import inspect

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator's work is done after its call: use `with` inside it")

        def measured(*args: object, **named: object) -> object:
            with Phase(self.name, self._sync):
                return function(*args, **named)

        async def awaited(*args: object, **named: object) -> object:
            with Phase(self.name, self._sync):
                return await function(*args, **named)

        wrapper: Any = awaited if inspect.iscoroutinefunction(function) else measured
        wrapped: Function = functools.wraps(function)(wrapper)  # type: ignore[assignment]
        return wrapped


if TYPE_CHECKING:

    @overload
    def phase(name: str, *, sync: Callable[[], object] | None = None) -> Phase: ...
    @overload
    def phase(name: Function) -> Function: ...


def phase(name: Any, *, sync: Callable[[], object] | None = None) -> Any:
    """Measure a `with` block, or each call of a function, and mark it in the job's record.

    `name` has 1 to 64 printable characters. As a bare decorator, this takes the function's name.
    `sync` is called before each end is marked. Give `torch.cuda.synchronize`, or its like, so that
    work which is still queued on the GPU counts towards the phase that queued it.
    """
    if callable(name):
        return Phase(name.__name__[:_MAX_NAME_CHARS], sync)(name)
    return Phase(name, sync)


def current_phase() -> Phase | None:
    """The innermost phase that this thread, or this asyncio task, is in."""
    return next((each for each in reversed(_open.get()) if each._is_open), None)


def _check_name(name: object) -> None:
    is_text = isinstance(name, str) and name.isprintable() and name.strip()
    if not is_text or len(str(name)) > _MAX_NAME_CHARS:
        raise ValueError(f"{name!r:.80} is not a name of 1 to 64 printable characters")


def _numbers(given: Mapping[str, SupportsFloat], taken: Mapping[str, float]) -> dict[str, float]:
    """A figure that has turned to NaN must not end a long job."""
    numbers = {}
    for name, value in given.items():
        with Guard(f"the metric {name!r:.80} is left out"):
            _check_name(name)
            if name in taken:
                raise ValueError("a count and a rate need different names")
            if not abs(number := float(value)) <= _MAX_VALUE:
                raise ValueError("it is not a finite number of up to 1e100")
            numbers[name] = number
    return numbers
