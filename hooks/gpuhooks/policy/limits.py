"""Fits one value to one GPU, within a rule's limit and what the hardware supports."""

from __future__ import annotations

from collections.abc import Sequence

from gpuhooks.hardware.device import ClockRange, Gpu
from gpuhooks.policy.rules import Limit
from gpuhooks.policy.values import AUTO, CLOCK_LEVELS, Frequencies, Power, Value

# In MHz or watts, where the driver names no range. NVML's unsigned arguments would wrap round.
_PLAUSIBLE = (1.0, 100_000.0)


class Unmet(Exception):
    """The value can't be had. The message is the same for every GPU of a model."""


def fit(setting: str, value: Value, gpu: Gpu, limit: Limit = None) -> ClockRange | float | str:
    if isinstance(value, Power):
        return _fit_power(value, gpu, limit)
    if setting in gpu.lacks:
        what = "compute mode" if setting == "compute_mode" else "memory clock that can be set"
        raise Unmet(f"{gpu.name} has no {what}")
    if setting == "compute_mode" and isinstance(value, str):
        if limit and value not in limit:
            raise Unmet(f"the allowed compute mode is {limit[0]}")
        return value
    if limit == (AUTO,):
        raise Unmet("the only clock that the site allows is auto")
    supported = gpu.sm_clocks_mhz if setting == "clock" else gpu.mem_clocks_mhz
    fitted = _fit_clock(value, sorted(supported), gpu.name, limit)
    top = max(supported, default=None)
    if setting == "mem_clock" and gpu.mem_clock_is_fixed and fitted.max_mhz != top:
        stays = f", which stays at {top} MHz" if top else ""
        raise Unmet(f"{gpu.name} can't change its memory clock{stays}")
    if "clock_lock" in gpu.lacks and fitted.min_mhz == fitted.max_mhz and len(supported) > 1:
        floor, above, *_ = sorted(supported)
        return ClockRange(floor, max(fitted.max_mhz, above))
    return fitted


def is_given(setting: str, value: Value, gpu: Gpu) -> bool:
    """Whether the GPU is always so, and has no control for it."""
    return setting == "compute_mode" and setting in gpu.lacks and value == "default"


def is_ceiling(value: Value, gpu: Gpu) -> bool:
    """Whether this is one clock, which the GPU can only stay under."""
    is_one = isinstance(value, Frequencies) and value.min_mhz == value.max_mhz
    return (is_one or value in CLOCK_LEVELS) and "clock_lock" in gpu.lacks


def was_snapped(value: Value, fitted: object) -> bool:
    if not (isinstance(value, Frequencies) and isinstance(fitted, ClockRange)):
        return False
    return (value.min_mhz, value.max_mhz) != (fitted.min_mhz, fitted.max_mhz)


def _fit_clock(
    value: Frequencies | str, supported: Sequence[int], model: str, limit: Limit
) -> ClockRange:
    low, high = _ends_mhz(limit)
    if not supported:
        if isinstance(value, str):
            raise Unmet(f"{model} does not list its clocks, so give one in MHz")
        low, high = max(low, _PLAUSIBLE[0]), min(high, _PLAUSIBLE[1])
        if not low <= value.min_mhz <= value.max_mhz <= high:
            raise _outside(low, high, "MHz", model)
        return ClockRange(round(value.min_mhz), round(value.max_mhz))

    clocks = allowed_clocks(supported, model, limit)
    if isinstance(value, str):  # the same three as Slurm's --gpu-freq
        clock = clocks[{"low": 0, "medium": len(clocks) // 2, "high": -1}[value]]
        return ClockRange(clock, clock)
    # A range may reach past the hardware's ends, as the clock still stays inside it.
    reachable = value.max_mhz >= supported[0] and value.min_mhz <= supported[-1]
    if not (reachable and low <= value.min_mhz and value.max_mhz <= high):
        raise _outside(clocks[0], clocks[-1], "MHz", model)
    return ClockRange(_nearest(clocks, value.min_mhz), _nearest(clocks, value.max_mhz))


def _ends_mhz(limit: Limit) -> Sequence[float]:
    return [end.min_mhz for end in limit or () if isinstance(end, Frequencies)] or _PLAUSIBLE


def allowed_clocks(supported: Sequence[int], model: str, limit: Limit) -> list[int]:
    low, high = _ends_mhz(limit)
    if not (clocks := [clock for clock in supported if low <= clock <= high]):
        raise Unmet(f"{model} supports no clock in the allowed {_span(low, high, 'MHz')}")
    return clocks


def _nearest(clocks: Sequence[int], wanted: float) -> int:
    return min(clocks, key=lambda clock: abs(clock - wanted))  # the lower of two as near


def _fit_power(value: Power, gpu: Gpu, limit: Limit) -> float:
    low, high = gpu.power_min_w or _PLAUSIBLE[0], gpu.power_max_w or _PLAUSIBLE[1]
    if limit:
        least, most = (_watts(end, gpu) for end in limit if isinstance(end, Power))
        low, high = max(low, least), min(high, most)
        if low > high:
            raise Unmet(f"{gpu.name} supports no limit in the allowed {_span(least, most, 'W')}")
    watts = _watts(value, gpu)
    if not low <= watts <= high:
        reason = _outside(low, high, "W", gpu.name)
        raise Unmet(f"that is {watts:g} W, and {reason}") if value.percent else reason
    return float(int(watts)) if gpu.vendor == "amd" else watts  # as its driver would round it


def _watts(power: Power, gpu: Gpu) -> float:
    if not power.percent:
        return round(power.amount, 3)  # NVML counts milliwatts
    if gpu.power_default_w is None:
        raise Unmet(f"{gpu.name} reports no default power limit to take a percentage of")
    return round(gpu.power_default_w * power.amount / 100, 3)


def _outside(low: float, high: float, unit: str, model: str) -> Unmet:
    kind = "value" if low == high else "range"
    return Unmet(f"the allowed {kind} on {model} is {_span(low, high, unit)}")


def _span(low: float, high: float, unit: str) -> str:
    return f"{low:g} {unit}" if low == high else f"{low:g}-{high:g} {unit}"
