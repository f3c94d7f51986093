"""What the columns of someone's own table hold, going by their names, and in which units."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

_MHZ = {"mhz": 1.0, "ghz": 1e3, "khz": 1e-3, "hz": 1e-6}
_WATTS = {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3, "mw": 1e-3}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "μs", "usec", "microseconds"), 1e-6),
    **dict.fromkeys(("minutes", "mins", "min"), 60.0),
    **dict.fromkeys(("h", "hours"), 3600.0),
    "ns": 1e-9,
}
_JOULES = {"j": 1.0, "joule": 1.0, "joules": 1.0, "kj": 1e3, "mj": 1e-3, "wh": 3600.0, "kwh": 3.6e6}
UNITS: dict[str, Mapping[str, float]] = {
    "clock": _MHZ,
    "limit": {**_WATTS, "pct": 1.0, "percent": 1.0},
    "observed": _MHZ,
    "time": _SECONDS,
    "energy": _JOULES,
    "power": _WATTS,
    "nodes": {},
}
_CLOCK = {"clock", "clocks", "clk", "pclk", "freq", "frequency", "mhz", "ghz"}
_OBSERVED = {"measured", "observed", "actual", "real", "mean", "avg", "average"}
_TIME = {"time", "runtime", "walltime", "duration", "elapsed", "latency", "seconds"}
_NO_MEASUREMENT = {
    "ci", "std", "stdev", "stddev", "sd", "err", "error", "change", "edp", "delay", "efficiency",
    "start", "end", "stamp", "date", "peak", "mem", "memory", "cpu",
}  # fmt: skip


@dataclass(frozen=True)
class Column:
    at: int
    name: str
    role: str
    unit: str | None


def words_in(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).replace("%", " pct")
    return re.findall(r"[^\W_]+", spaced.casefold())


def scale(role: str, unit: str) -> float | None:
    """To MHz, watts, seconds or joules. None if it is no unit of such a column."""
    if unit == "MJ" and role == "energy":
        return 1e6
    return UNITS[role].get(unit.casefold().replace("%", "pct"))


def _role(name: str) -> str | None:
    has = set(words_in(name))
    if has & _NO_MEASUREMENT or ("per" in has and has & {"w", "watt", "j", "joule", "s"}):
        return None
    if has & _CLOCK:
        return "observed" if has & _OBSERVED else "clock"
    if has & {"powerlimit", "powercap"} or (has & {"limit", "cap"} and not has & _TIME):
        return "limit"
    if has & {"energy", "joules", "kwh"}:
        return "energy"
    if has & {"power", "pwr", "watts"}:
        return "power"
    if has & _TIME:
        return "time"
    return "nodes" if has in ({"node", "count"}, {"num", "nodes"}, {"nnodes"}) else None


def _column(at: int, name: str, role: str) -> Column:
    # "min" is minutes only at the end, as in "time (min)".
    named = words_in(name)
    units = [w for w in named if w in UNITS[role] and (w != "min" or w == named[-1])]
    unit = units[-1] if units else None
    return Column(at, name, role, "MJ" if unit == "mj" and "MJ" in name else unit)


def candidates(header: Sequence[str], chosen: Mapping[str, str]) -> dict[str, list[Column]]:
    found: dict[str, list[Column]] = {}
    roles = {name.casefold(): role for role, name in chosen.items()}
    for at, name in enumerate(header):
        role = roles.get(name.casefold())
        if role is None and (role := _role(name)) in chosen:
            continue
        if role:
            found.setdefault(role, []).append(_column(at, name, role))
    return found


def lacking(found: Mapping[str, object]) -> list[str]:
    needs = {
        "the setting (such as clock_mhz or power_limit_w)": ("clock", "limit", "observed"),
        "the time (such as time_s)": ("time",),
        "the energy or mean power (such as energy_j or power_w)": ("energy", "power"),
    }
    return [what for what, roles in needs.items() if found.keys().isdisjoint(roles)]


def settle(found: dict[str, list[Column]]) -> dict[str, Column]:
    """One column for each role that is used."""
    if "energy" in found:
        found.pop("power", None)
    if "clock" not in found and "limit" not in found:
        raise InputError(
            f"only '{printable(found['observed'][0].name, 80)}' is there, and no setting: "
            "to take it for the setting, name it with --column clock=NAME"
        )
    for role, columns in found.items():
        if columns[1:]:
            names = " and ".join(f"'{printable(column.name, 80)}'" for column in columns)
            raise InputError(f"{names} could each be the {role}: choose with --column {role}=NAME")
    return {role: columns[0] for role, columns in found.items()}
