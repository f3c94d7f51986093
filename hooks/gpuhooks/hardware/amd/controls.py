"""The power cap and the clock range, and the writes that set them."""

from __future__ import annotations

import contextlib
import functools
import re

from gpuhooks.hardware.amd.sysfs import PciDevice
from gpuhooks.hardware.backend import Control, ControlValue, SettingValue, Writer
from gpuhooks.hardware.device import MAX_POWER_W, MAX_SM_MHZ, ClockRange
from gpuhooks.hardware.errors import DriverError, Impossible, NotSupported, Rejected

_POWER_LIMIT, _CLOCK_RANGE = "power_limit", "clock_range"
_LEVEL, _RANGE, CAP = "power_dpm_force_performance_level", "pp_od_clk_voltage", "hwmon/power1_cap"
_AUTO, _MANUAL, _DETERMINISM = "auto", "manual", "perf_determinism"
# Journals store a position in this list, so it may only grow.
_OTHER_LEVELS = (
    _DETERMINISM, "low", "high", "profile_standard", "profile_min_sclk", "profile_min_mclk",
    "profile_peak",
)  # fmt: skip
_IN_FORCE = r"(?i)(?:OD_SCLK|GFXCLK):\s+0: *([0-9]{1,5})Mhz\s+1: *([0-9]{1,5})Mhz"


def of(own: PciDevice, metered: PciDevice, is_first: bool, is_split: bool) -> dict[str, Control]:
    """`is_first` among the GPUs behind its meter. The partitions of a socket have one clock."""
    return {
        _CLOCK_RANGE: Control(
            ("clock",),
            write=functools.partial(_set_clock, own),
            read=functools.partial(_clock, own),
            is_anothers=is_split and not is_first,
        ),
        _POWER_LIMIT: Control(
            ("power",),
            write=functools.partial(_set_cap, metered),
            read=lambda: [cap_w(metered)],
            default=lambda: [cap_w(metered, f"{CAP}_default")],
            is_anothers=not is_first,
        ),
    }


def apply(
    setting: str, value: SettingValue, writer: Writer, floor_mhz: int | None
) -> tuple[SettingValue, str]:
    if isinstance(value, str):
        raise NotSupported("an AMD GPU has no compute mode")
    if not isinstance(value, ClockRange):
        watts = float(int(value))  # as the driver would round it
        writer.put(_POWER_LIMIT, [watts])
        return watts, _POWER_LIMIT
    if setting != "clock":
        raise NotSupported("the memory clock of an AMD GPU can't be set")
    if value.min_mhz == value.max_mhz:  # Most drivers refuse that, so it becomes a ceiling.
        if floor_mhz is None:
            raise NotSupported("the driver gives no range for this GPU's clock")
        value = ClockRange(floor_mhz, max(value.max_mhz, floor_mhz + 1))
    writer.put(_CLOCK_RANGE, [value.min_mhz, value.max_mhz])
    return value, _CLOCK_RANGE


def watts_in(pci: PciDevice, name: str) -> float | None:
    """Zero is what a die with no meter says."""
    watts = (pci.number(name) or 0) / 1e6
    return watts if 0 < watts <= MAX_POWER_W else None


def limit_in(pci: PciDevice, name: str) -> float | None:
    """The driver keeps the cap and its bounds in whole watts."""
    watts = watts_in(pci, name)
    return watts if watts and watts.is_integer() else None


def cap_w(pci: PciDevice, name: str = CAP) -> float:
    """A wrong one would pass for an admin's change, and ours would then never be undone."""
    if (watts := limit_in(pci, name)) and watts <= (limit_in(pci, f"{CAP}_max") or watts):
        return watts
    if pci.text(name) == "0":
        raise NotSupported(f"{pci.address} has no power cap of its own")
    raise Impossible(f"{name} of {pci.address} is no power cap")


def _set_cap(pci: PciDevice, value: ControlValue) -> None:
    if value[0] < 1:  # The driver would report success, and keep the cap that it has.
        raise Rejected("a power cap must be at least 1 W")
    pci.write(CAP, str(round(value[0] * 1e6)))


def listed_mhz(pci: PciDevice, name: str) -> list[int]:
    """The ends of a clock's range, and perhaps its present value. A line `S:` is for sleep."""
    listed = re.findall(r"(?im)^ *[0-9]+: *([0-9]{1,5})Mhz", pci.optional(name))
    return sorted({mhz for mhz in map(int, listed) if 0 < mhz <= MAX_SM_MHZ})


def is_automatic(pci: PciDevice) -> bool:
    return pci.optional(_LEVEL) == _AUTO


def _clock(pci: PciDevice) -> ControlValue:
    """Empty under `auto`, and the range under `manual`. Any other level follows the range."""
    if (level := pci.text(_LEVEL)) == _AUTO:
        return []
    match = re.search(_IN_FORCE, pci.text(_RANGE))
    if not match or level not in (_MANUAL, *_OTHER_LEVELS):
        raise Impossible(f"the clock settings of {pci.address} are in no known form")
    in_force: ControlValue = [int(match[1]), int(match[2])]
    return in_force if level == _MANUAL else [*in_force, _OTHER_LEVELS.index(level)]


def _writes(value: ControlValue) -> list[tuple[str, str]]:
    if not value:
        return [(_LEVEL, _AUTO)]
    low, high, *other = map(int, value)
    level = _OTHER_LEVELS[other[0]] if other else _MANUAL
    # Both ends are always staged, since an earlier writer may have left one behind.
    staged = {_MANUAL: [f"s 0 {low}", f"s 1 {high}", "c"], _DETERMINISM: [f"s 1 {high}", "c"]}
    return [(_LEVEL, level), *((_RANGE, f"{line}\n") for line in staged.get(level, ()))]


def _set_clock(pci: PciDevice, value: ControlValue) -> None:
    """Whichever write is the last before a kill, the level or the range shows it to the next."""
    (level, *rest), before = _writes(value), _clock(pci) if value else []
    pci.write(*level)
    try:
        for write in rest:
            pci.write(*write)
    except Rejected as error:
        if _put_back(pci, before):
            raise
        raise DriverError(str(error)) from None  # `Rejected` would say that nothing has changed


def _put_back(pci: PciDevice, before: ControlValue) -> bool:
    with contextlib.suppress(DriverError):
        for write in _writes(before):
            pci.write(*write)
    with contextlib.suppress(DriverError):
        return _clock(pci) == before
    return False
