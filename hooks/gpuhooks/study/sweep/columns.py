"""What the columns of someone's own table hold. A name counts only if all its words are known."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuhooks.study.sweep.numbers import UNITS
from gpuhooks.system.errors import InputError

_CLOCK = "clock clocks clk pclk freq frequency mhz ghz"
_SEEN = "measured observed actual real mean avg average"
_SPANS = frozenset(("epoch", "step", "iteration", "iter", "batch"))
_OF = f"gpu gpus total per run {' '.join(_SPANS)}"
# For each role, the words that name it, and those that don't change what it means.
_WORDS = {
    "clock": (_CLOCK, "gpu sm core graphics gr set locked requested target app application"),
    "observed": (_CLOCK, f"{_SEEN} gpu sm core graphics current"),
    "limit": ("limit cap powerlimit powercap", "gpu power pwr set"),
    "energy": ("energy joules kwh", f"{_SEEN} {_OF} consumed consumption used"),
    "power": ("power pwr watts", f"{_SEEN} gpu gpus total draw usage consumption"),
    "time": ("time runtime walltime duration elapsed latency seconds",
             f"{_SEEN} {_OF} wall exec execution train training kernel"),
    "nodes": ("count num nnodes", "node nodes"),
}  # fmt: skip
NEEDS = {
    "the setting (such as clock_mhz or power_limit_w)": {"clock", "observed", "limit", "memclock"},
    "the time (such as time_s)": {"time"},
    "the energy or mean power (such as energy_j or power_w)": {"energy", "power"},
}


class Column(NamedTuple):
    at: int
    name: str
    role: str
    unit: str | None  # as it is written, which may be none that we know
    is_certain: bool


def words_in(name: str) -> list[str]:
    """A factor that stands alone, as in "k J" or "10 ms", makes an unknown word of its unit."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|_", " ", name).replace("/", " per ")
    return re.findall(r"\w+|%", re.sub(r"(?i)\b([km]|kilo|milli|mega|micro|\d+) ", r"\1_", spaced))


def _column(at: int, name: str, role: str, is_chosen: bool) -> Column | None:
    nouns, plain = (set(words.split()) for words in _WORDS.get(role, _WORDS["clock"]))
    words = words_in(name)
    has = {word.casefold() for word in words}
    if not (is_chosen or has & nouns):
        return None
    odd = has - nouns - plain - UNITS[role].keys()
    unit = next((word for word in reversed(words) if word.casefold() in UNITS[role]), None)
    # What stands where a unit would, as in power_hp or Energy (J/image), is not passed over.
    if (inside := re.search(r"[(\[](.+)[)\]]$", name)) and odd & {*words_in(inside[1].casefold())}:
        unit = inside[1]
    elif words and words[-1].casefold() in odd and has & nouns and not unit:
        unit = words[-1]
    elif unit and unit.casefold() == "min" and not inside:
        unit = "min, which may be a minimum"
    elif unit in ("MJ", "MW") and name.isupper():
        unit = f"{unit}, which may be milli or mega"
    is_vague = has <= {"count", "num"} or ("per" in has and has & {"gpu", "gpus"})
    return Column(at, name, role, unit, is_chosen or not (odd or is_vague))


def candidates(header: Sequence[str], chosen: Mapping[str, str]) -> Iterator[Column]:
    roles = {name.casefold(): role for role, name in chosen.items()}
    for at, name in enumerate(header):
        role = roles.get(name.casefold())
        fits = [_column(at, name, each, bool(role)) for each in ([role] if role else _WORDS)]
        best = max(filter(None, fits), key=lambda column: column.is_certain, default=None)
        if best and (role or best.role not in chosen):
            yield best


def lacking(found: Iterable[Column]) -> list[str]:
    has = {column.role for column in found}
    return [what for what, roles in NEEDS.items() if not has & roles]


def settle(found: Sequence[Column], chosen: Mapping[str, str]) -> dict[str, Column]:
    """One column for each role that is used. One in doubt is refused."""
    used = {column.role: column for column in found if column.is_certain}
    for what in lacking(column for column in used.values() if column.role != "observed"):
        raise InputError(next(doubt(column) for column in found if column.role in NEEDS[what]))
    if "energy" in used:
        used.pop("power", None)
        time, energy = used["time"].name[:80], used["energy"].name[:80]
        differs = {*words_in(time.casefold())} ^ {*words_in(energy.casefold())}
        if differs & _SPANS and "time" not in chosen:
            advice = f"if they do, add --column 'time={time}'"
            raise InputError(f"'{time}' and '{energy}' may not cover the same work: {advice}")
    for role in used:
        if (names := [f"'{c.name[:80]}'" for c in found if c.is_certain and c.role == role])[1:]:
            advice = f"choose with --column {role}=NAME"
            raise InputError(f"{' and '.join(names)} could each be the {role}: {advice}")
    return used


def doubt(column: Column) -> str:
    role, name = column.role.replace("observed", "clock"), column.name[:80]
    what = {"clock": "clock that was set", "power": "mean power"}.get(role, role)
    return f"'{name}' may not be the {what}: if it is, add --column '{role}={name}'"
