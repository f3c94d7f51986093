"""Which runs a sweep has, in what order, and how a command line joins one that is under way."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable

from gpuhooks.policy import values
from gpuhooks.records.sweep import FAILED, Point, Sweep, Trial
from gpuhooks.system.errors import InputError

MAX_RUNS = 5000


def points(clocks: str | None, powers: str | None) -> list[Point]:
    mhz = _values("--gpu-clock", clocks, _mhz) if clocks is not None else [None]
    if powers is None:
        return [Point(clock) for clock in mhz]
    if len({"%" in item for item in powers.split(",") if item.strip()}) > 1:
        raise InputError("--gpu-power: give all the limits in watts, or all as percentages")
    limits = _values("--gpu-power", powers, lambda text: values.parse_power(text).amount)
    pairs = itertools.product(mhz, limits)
    return [Point(c, None, limit) if "%" in powers else Point(c, limit) for c, limit in pairs]


def _mhz(text: str) -> float:
    clock = values.parse_clock(text)
    if isinstance(clock, str) or clock.min_mhz != clock.max_mhz:
        raise InputError(f"{values.quoted(text)} is not one clock: write 1005, or 705:1410:105")
    return clock.min_mhz


def _values(option: str, text: str, parse: Callable[[str], float]) -> list[float | None]:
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
    return [trial for trial in sweep.trials if trial.point in asked and trial.repeat <= repeats]


def resumed(old: Sweep, new: Sweep, point: Point, folder: str) -> Sweep:
    """Runs of different jobs can't be compared. If none has succeeded, the sweep starts anew."""
    differences = {
        "another command": old.command != new.command,
        "an earlier version of the script": old.script_sha256 != new.script_sha256,
        "other options": (old.where, old.options) != (new.where, new.options),
        "other kinds of setting": old.trials[0].point.swept().keys() != point.swept().keys(),
    }
    if all(trial.job_id is None or trial.outcome == FAILED for trial in old.trials):
        return new
    if not any(differences.values()):
        return old
    what = next(what for what, differs in differences.items() if differs)
    raise InputError(f"{folder} holds a sweep with {what}: name a new folder with --dir")
