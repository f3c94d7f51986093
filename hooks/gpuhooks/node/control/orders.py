"""The admin's orders as the reconcile needs them: whether all is off, and each GPU's ceiling.

They are one file in /run, so that no reconcile waits for the config or for a disk. The file is
empty while there is no order, and missing until something has looked for the caps after a boot.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpuhooks.records.summary import CAP, CONFIG
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field, replace
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.layout import Layout

if TYPE_CHECKING:
    from gpuhooks.hardware.device import Gpu
    from gpuhooks.policy.config import Config

ALL = "all"
_MAX_BYTES = 2**18
_DISK_S = 5.0


@dataclass(frozen=True)
class Ceiling:
    amount: float
    percent: bool = False  # of the GPU's default limit; else watts
    # Only a cap has these. They are Unix times, since a cap outlasts a reboot.
    set_at: float | None = None
    until: float | None = None

    def __str__(self) -> str:
        return f"{self.amount:g}{'%' if self.percent else ' W'}"

    def has_expired(self, by: float | None = None) -> bool:
        return self.until is not None and self.until <= (by or time.time())


@dataclass
class Caps:
    """What `gpuhooks cap` has set. A GPU's own cap is always newer than the node's."""

    FORMAT = 1

    format: int = 1
    node: Ceiling | None = None
    gpus: dict[str, Ceiling] = field(default_factory=dict)
    exempt: list[str] = field(default_factory=list)  # lifted on these GPUs alone

    def __bool__(self) -> bool:
        return bool(self.node or self.gpus)

    def of(self, uuid: str) -> Ceiling | None:
        caps = (self.gpus.get(uuid), None if uuid in self.exempt else self.node)
        return next((cap for cap in caps if cap and not cap.has_expired()), None)

    def next_expiry(self) -> float | None:
        caps = (self.node, *self.gpus.values())
        return min((cap.until for cap in caps if cap and cap.until), default=None)

    def are_due(self) -> bool:
        return any(cap and cap.has_expired() for cap in (self.node, *self.gpus.values()))

    def drop_expired(self, by: float) -> bool:
        """Return whether there was any."""
        before = (self.node, self.gpus)
        if self.node and self.node.has_expired(by):
            self.node, self.exempt = None, []
        self.gpus = {uuid: cap for uuid, cap in self.gpus.items() if not cap.has_expired(by)}
        return before != (self.node, self.gpus)

    def set_for(self, uuid: str, cap: Ceiling | None) -> None:
        """None lifts both its own cap and the node's from this GPU."""
        if cap:
            self.gpus[uuid] = cap
            return
        self.gpus.pop(uuid, None)
        if self.node and uuid not in self.exempt:
            self.exempt.append(uuid)


@dataclass
class PowerRange:
    """What it takes to turn a ceiling into watts for one GPU."""

    nvml_index: int
    min_w: float | None = None
    default_w: float | None = None
    group: list[str] = field(default_factory=list)  # the GPUs under its limit, if there are several

    def watts(self, ceiling: Ceiling) -> float | None:
        """None if the GPU has no power limit, or no default to take a percentage of."""
        if ceiling.percent:
            return self.default_w and round(self.default_w * ceiling.amount / 100, 3)
        return round(ceiling.amount, 3) if self.min_w or self.default_w else None


@dataclass
class Orders:
    FORMAT = 1

    format: int = 1
    off: bool = False
    caps: Caps = field(default_factory=Caps)
    config_has_ceiling: bool = False
    configured: dict[str, Ceiling] = field(default_factory=dict)  # the config's, by UUID
    ranges: dict[str, PowerRange] = field(default_factory=dict)
    followed: int | None = None  # the CRC of the config with which all GPUs were last gone through
    unreached: dict[str, str] = field(default_factory=dict)  # why not, by index or for `all`

    @property
    def has_ceilings(self) -> bool:
        return bool(self.caps or self.config_has_ceiling or self.configured)

    def ceiling_w(self, uuid: str) -> float | None:
        """The lowest of its group's caps and ceilings, but not below what the GPU can do."""
        if (power := self.ranges.get(uuid)) is None:
            return None
        group = power.group or [uuid]
        ceilings = filter(None, (*map(self.caps.of, group), *map(self.configured.get, group)))
        lowest_w = min(filter(None, map(power.watts, ceilings)), default=None)
        return lowest_w and max(lowest_w, power.min_w or 0)

    def ceiling_by(self, uuid: str) -> str | None:
        """`config` if the GPU would have the same ceiling without a cap."""
        if (ceiling_w := self.ceiling_w(uuid)) is None:
            return None
        return CONFIG if replace(self, caps=Caps()).ceiling_w(uuid) == ceiling_w else CAP

    def take_config(self, config: Config, node: str) -> None:
        """A file that is missing may be on its way back, so that raises no ceiling."""
        self.off = config.all_off
        if config.path:
            self.config_has_ceiling = any(entry.match.fits_node(node) for entry in config.ceiling)
            if not self.config_has_ceiling:
                self.configured = {}

    def take_gpu(self, gpu: Gpu, config: Config | None, node: str) -> None:
        self.unreached.pop(str(gpu.nvml_index), None)
        self.unreached.pop(ALL, None)
        known = self.ranges.get(gpu.uuid) or PowerRange(gpu.nvml_index)
        self.ranges[gpu.uuid] = PowerRange(
            gpu.nvml_index,
            gpu.power_min_w or known.min_w,
            gpu.power_default_w or known.default_w,
            gpu.power_group,
        )
        if config and config.path:
            self.configured.pop(gpu.uuid, None)
            if power := config.ceiling_of(gpu, node):
                self.configured[gpu.uuid] = Ceiling(power.amount, power.percent)


def not_reached(index: str, why: str) -> str:
    return f"no GPU was reached: {why}" if index == ALL else f"GPU {index} was not reached: {why}"


def load(layout: Layout) -> Orders | None:
    """None if nothing has looked for the caps since the boot, or the file is torn."""
    try:
        text = files.read(layout.orders, _MAX_BYTES)
        return schema.loads(Orders, text) if text else Orders()
    except (OSError, ValueError):
        return None


def load_or_recall(layout: Layout) -> Orders:
    """Raise Failure if the caps that were kept over a reboot can't be read."""

    def recall() -> Caps:
        try:
            return schema.read(Caps, layout.caps, _MAX_BYTES)
        except FileNotFoundError:
            return Caps()

    return load(layout) or Orders(caps=Call(recall).result(Deadline(_DISK_S), layout.caps))


@contextlib.contextmanager
def editing(layout: Layout, recalled: Orders) -> Iterator[Orders]:
    """With the claims lock held, under which each reconcile checks its target before it ends."""
    orders = load(layout)
    before = orders and _text(orders)
    yield (orders := orders or recalled)
    if _text(orders) != before:
        files.write(layout.orders, _text(orders))


def _text(orders: Orders) -> str:
    return schema.dumps(orders) if orders.off or orders.has_ceilings else ""


def keep_caps(layout: Layout) -> None:
    """Write the caps where a reboot finds them."""
    with files.locked(layout.lock("caps"), Deadline(_DISK_S)):
        if (orders := load(layout)) and orders.caps:
            files.make_folder(layout.lib, 0o700)
            files.write(layout.caps, schema.dumps(orders.caps), sync=True)
        elif orders:
            files.remove(layout.caps)
