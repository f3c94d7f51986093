"""What each GPU showed when it was last examined in this boot: an old count is no new error."""

from __future__ import annotations

from gpuhooks.node.health import register
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.layout import Layout

_PREFIX = "gpu."


@dataclass
class Count:
    value: int
    at_s: float  # since boot, like all the times here


@dataclass
class Seen:
    uuid: str
    index: int | None = None
    pci: str | None = None
    minor: int | None = None
    at_s: float = 0.0  # of the last reading that changed anything
    ecc_uncorrected: int | None = None
    contained_s: float | None = None  # when the driver last contained a memory error
    links_up: int = 0  # the most so far
    wants_reset: bool = False  # the driver said so, or had lost the GPU
    fabric_starting_s: float | None = None
    counts: dict[str, Count] = field(default_factory=dict)  # by field of Vitals
    xids_s: dict[int, float] = field(default_factory=dict)  # when each that may be chance last came


def _path(layout: Layout, uuid: str) -> str:
    return f"{register.folder(layout)}/{_PREFIX}{uuid}"


def load(layout: Layout, uuid: str) -> Seen:
    try:
        return schema.read(Seen, _path(layout, uuid), 2**16)
    except (FileNotFoundError, schema.Unreadable):
        return Seen(uuid)


def everyone(layout: Layout) -> list[Seen]:
    names = files.names_in(register.folder(layout))
    return [load(layout, name[len(_PREFIX) :]) for name in names if name.startswith(_PREFIX)]


def save(layout: Layout, seen: Seen) -> None:
    """With the register's lock held."""
    files.write(_path(layout, seen.uuid), schema.dumps(seen))


def forget(layout: Layout, uuid: str) -> None:
    files.remove(_path(layout, uuid))
