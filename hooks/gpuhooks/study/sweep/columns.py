"""What the columns of someone's own table hold. A name counts only if all its words are known."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuhooks.study.sweep.numbers import UNITS
from gpuhooks.system.errors import InputError

_CLOCK = "clock clocks clk pclk freq frequency mhz ghz"
_SEEN = "measured observed actual real mean avg average"
_SPANS = frozenset(("epoch", "step", "iteration", "iter", "batch"))
_OF = f"gpu gpus total per run {' '.join(_SPANS)}"
# For each role, the words that name it, and those that don't change what it means.
_WORDS = {
    "observed": (_CLOCK, f"{_SEEN} gpu sm core graphics current"),
    "clock": (_CLOCK, "gpu sm core graphics gr set locked requested target app application"),
    "limit": ("limit cap powerlimit powercap", "gpu power pwr set"),
    "energy": ("energy joules kwh", f"{_SEEN} {_OF} consumed consumption used"),
    "power": ("power pwr watts", f"{_SEEN} gpu gpus total draw usage consumption"),
    "time": ("time runtime walltime duration elapsed latency seconds",
             f"{_SEEN} {_OF} wall exec execution train training kernel"),
    "nodes": ("count num nnodes", "node nodes"),
}  # fmt: skip
_FACTOR = re.compile(r"(?i)\b([km]|kilo|milli|mega|micro|\d+) ")
NEEDS = {
    "the setting (such as clock_mhz or power_limit_w)": ("clock", "limit", "memclock"),
    "the time (such as time_s)": ("time",),
    "the energy or mean power (such as energy_j or power_w)": ("energy", "power"),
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
    return re.findall(r"\w+|%", _FACTOR.sub(r"\1_", spaced))


def _column(at: int, name: str, role: str, is_chosen: bool) -> Column | None:
    nouns, plain = (set(words.split()) for words in _WORDS.get(role, _WORDS["clock"]))
    words = words_in(name)
    has = {word.casefold() for word in words}
    is_seen = not has.isdisjoint(_SEEN.split())
    if not is_chosen and (has.isdisjoint(nouns) or (role == "observed" and not is_seen)):
        return None
    units = [word for word in words if word.casefold() in UNITS[role]]
    odd = has - nouns - plain - UNITS[role].keys()
    unit = units[-1] if units else None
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


def candidates(header: Sequence[str], chosen: Mapping[str, str]) -> list[Column]:
    roles = {name.casefold(): role for role, name in chosen.items()}
    found = []
    for at, name in enumerate(header):
        role = roles.get(name.casefold())
        fits = filter(
            None, (_column(at, name, r, bool(role)) for r in ([role] if role else _WORDS))
        )
        best = sorted(fits, key=lambda column: not column.is_certain)[:1]
        found += [column for column in best if role or column.role not in chosen]
    return found


def lacking(found: Sequence[Column]) -> list[str]:
    has = {column.role.replace("observed", "clock") for column in found}
    return [what for what, roles in NEEDS.items() if has.isdisjoint(roles)]


def settle(found: Sequence[Column], chosen: Mapping[str, str]) -> dict[str, Column]:
    """One column for each role that is used. One in doubt is refused."""
    certain = [column for column in found if column.is_certain]
    used = {column.role: column for column in certain}
    for roles in NEEDS.values():
        if used.keys().isdisjoint(roles):
            near = next(c for c in found if c.role.replace("observed", "clock") in roles)
            raise InputError(doubt(near))
    if "energy" in used:
        used.pop("power", None)
        time, energy = used["time"].name, used["energy"].name
        if (
            len({_SPANS & {*words_in(name.casefold())} for name in (time, energy)}) > 1
            and "time" not in chosen
        ):
            raise InputError(
                f"'{time[:80]}' and '{energy[:80]}' may not cover the same work: "
                f"if they do, add --column 'time={time[:80]}'"
            )
    for role in used:
        if (names := [f"'{c.name[:80]}'" for c in certain if c.role == role])[1:]:
            raise InputError(
                f"{' and '.join(names)} could each be the {role}: choose with --column {role}=NAME"
            )
    return used


def doubt(column: Column) -> str:
    role, name = column.role.replace("observed", "clock"), column.name[:80]
    what = {"clock": "clock that was set", "power": "mean power"}.get(role, role)
    return f"'{name}' may not be the {what}: if it is, add --column '{role}={name}'"
