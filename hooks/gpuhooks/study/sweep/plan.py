"""Which runs a sweep has, in what order, and how a command line joins one that is under way."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable

from gpuhooks.policy import values
from gpuhooks.records.sweep import FAILED, WARM_UP, Point, Sweep, Trial
from gpuhooks.system.errors import InputError

MAX_RUNS = 5000


def points(clocks: str | None, mem_clocks: str | None, powers: str | None) -> list[Point]:
    """Every combination, from the lowest to the highest."""
    in_percent = {"%" in item for item in (powers or "").split(",") if item.strip()}
    if len(in_percent) > 1:
        raise InputError("--gpu-power: give all the limits in watts, or all as percentages")
    axes = (
        _sm_clocks(clocks),
        _values("--gpu-mem-clock", mem_clocks, _mhz),
        _values("--gpu-power", powers, lambda text: values.parse_power(text).amount),
    )
    if (settings := math.prod(map(len, axes))) > MAX_RUNS:
        raise InputError(f"{settings} settings are over the {MAX_RUNS} runs of one sweep")
    return [
        Point(
            clock_mhz=mhz,
            mem_clock_mhz=mem_mhz,
            power_limit_w=None if True in in_percent else limit,
            power_limit_pct=limit if True in in_percent else None,
            unlocked=clocks is not None and mhz is None,
        )
        for mhz, mem_mhz, limit in itertools.product(*axes)
    ]


def _sm_clocks(text: str | None) -> list[float | None]:
    """None stands for a clock that is left alone."""
    items = (text or "").strip(", ").split(",")
    locked = [item for item in items if item.strip().lower() != "default"]
    if locked == items:
        return _values("--gpu-clock", text, _mhz)
    return [*(_values("--gpu-clock", ",".join(locked), _mhz) if locked else ()), None]


def _mhz(text: str) -> float:
    if text.lower() == "default":
        raise InputError("only --gpu-clock takes default, and not in a range: 705:1410:105,default")
    if text.lower() == values.AUTO:
        raise InputError(
            "a sweep compares fixed settings, and auto changes the clock during a run: "
            "submit the job itself with gpu-clock=auto, and read its report"
        )
    clock = values.parse_clock(text)
    if isinstance(clock, str) or clock.min_mhz != clock.max_mhz:
        raise InputError(f"{values.quoted(text)} is not one clock: write 1005, or 705:1410:105")
    return clock.min_mhz


def _values(option: str, text: str | None, parse: Callable[[str], float]) -> list[float | None]:
    if text is None:
        return [None]
    found: set[float] = set()
    try:
        for item in text.strip(", ").split(","):
            found.update(_range(item, [parse(word.strip()) for word in item.split(":")]))
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
    return [*sorted(found)]


def _range(text: str, numbers: list[float]) -> list[float]:
    """Both ends are run, even if the last step is short: the top one is a study's reference."""
    if len(numbers) == 1:
        return numbers
    if len(numbers) != 3:
        raise InputError(f"{values.quoted(text)} is not FROM:TO:STEP, such as 705:1410:105")
    (low, high), step = sorted(numbers[:2]), numbers[2]
    if step > high - low > 0:
        raise InputError(f"the step of {values.quoted(text)} passes its end: write FROM:TO:STEP")
    if (count := int((high - low) / step)) > MAX_RUNS:
        raise InputError(f"{values.quoted(text)} has over {MAX_RUNS} values: take a longer step")
    return [*(round(low + n * step, 3) for n in range(count + 1)), high]


def add_trials(sweep: Sweep, wanted: list[Point], repeats: int) -> list[Trial]:
    """Return the wanted ones. Each round has every setting once, in an order of its own."""
    if len(wanted) * repeats > MAX_RUNS:
        raise InputError(f"{len(wanted) * repeats} runs are over the {MAX_RUNS} of one sweep")
    known = {(trial.point, trial.repeat) for trial in sweep.trials}
    for repeat in range(1, repeats + 1):
        order = random.Random(f"{sweep.seed}.{repeat}").sample(wanted, len(wanted))
        sweep.trials += [Trial(point, repeat) for point in order if (point, repeat) not in known]
    asked = set(wanted)
    return [t for t in sweep.trials if t.point in asked and WARM_UP < t.repeat <= repeats]


def warm_up(sweep: Sweep, point: Point) -> Trial:
    """A sweep has one, which is run anew whenever the sweep goes on."""
    if not sweep.trials[0].is_warm_up:
        sweep.trials.insert(0, Trial(point, WARM_UP))
    return sweep.trials[0]


def resumed(old: Sweep, new: Sweep, point: Point, folder: str) -> Sweep:
    """Runs of different jobs can't be compared. If none has succeeded, the sweep starts anew."""
    differences = {
        "another command": old.command != new.command,
        "an earlier version of the script": old.script_sha256 != new.script_sha256,
        "other options": (old.where, old.options) != (new.where, new.options),
        "other kinds of setting": old.trials[0].point.columns().keys() != point.columns().keys(),
    }
    if all(t.job_id is None or t.outcome == FAILED or t.is_warm_up for t in old.trials):
        return new
    if not any(differences.values()):
        return old
    what = next(what for what, differs in differences.items() if differs)
    raise InputError(f"{folder} holds a sweep with {what}: name a new folder with --dir")
