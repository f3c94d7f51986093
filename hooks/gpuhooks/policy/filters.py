"""Device filters: mig-parted's selector, plus name, uuid, vendor and min-memory."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from gpuhooks.hardware.device import Gpu
from gpuhooks.policy.document import Node
from gpuhooks.policy.values import parse_size, quoted, suggestion
from gpuhooks.system.data import dataclass
from gpuhooks.system.errors import InputError

_VENDORS = {"nvidia": 0x10DE, "amd": 0x1002}
_ID = r"(0x[0-9a-f]{1,8}|[1-9][0-9]{0,9})"
_ROCM_ID_CHARS = len("GPU-") + 16


@dataclass(frozen=True)
class DeviceId:
    device: int  # device in the high half, vendor in the low
    subsystem: int | None = None

    def matches(self, gpu: Gpu) -> bool:
        if gpu.device_id is None or self.device != int(gpu.device_id, 16):
            return False
        if self.subsystem is None:
            return True
        return gpu.subsystem_id is not None and self.subsystem == int(gpu.subsystem_id, 16)


@dataclass(frozen=True)
class Selector:
    """A GPU must pass every test that is given, and any one value of each."""

    ids: tuple[DeviceId, ...] = ()
    indices: frozenset[int] | None = None  # among all the node's GPUs; None: all
    names: tuple[str, ...] = ()  # shell patterns, in lower case like the UUIDs
    uuids: frozenset[str] = frozenset()
    min_memory_bytes: int = 0
    vendors: frozenset[str] = frozenset()

    def matches(self, gpu: Gpu) -> bool:
        uuid = gpu.uuid.lower()
        return (
            (not self.ids or any(wanted.matches(gpu) for wanted in self.ids))
            and (self.indices is None or gpu.nvml_index in self.indices)
            and (not self.names or any(fnmatchcase(gpu.name.lower(), n) for n in self.names))
            # The ID that ROCm shows is the start of our key.
            and (not self.uuids or not self.uuids.isdisjoint((uuid, uuid[:_ROCM_ID_CHARS])))
            and (not self.vendors or gpu.vendor in self.vendors)
            and (gpu.memory_mib or 0) << 20 >= self.min_memory_bytes
        )


@dataclass(frozen=True)
class Filter:
    selectors: tuple[Selector, ...]

    def matches(self, gpu: Gpu) -> bool:
        return any(selector.matches(gpu) for selector in self.selectors)


ALL = Filter((Selector(),))


def parse_filter(node: Node) -> Filter:
    return Filter(tuple(_parse_selector(entry) for entry in node.one_or_more()))


def named_filter(node: Node, filters: Mapping[str, Filter]) -> Filter:
    """Resolve a `devices` key: a filter's name, several, or `all`."""
    known = {"all": ALL, **filters}
    selectors: list[Selector] = []
    for item in node.one_or_more():
        name = item.text()
        if name.lower() not in known:
            raise item.error(f"no filter is named {quoted(name)}: {suggestion(name, known)}")
        selectors += known[name.lower()].selectors
    return Filter(tuple(dict.fromkeys(selectors)))


def parse_device_ids(node: Node | None) -> tuple[DeviceId, ...]:
    if node is None or not node.value:
        return ()
    return tuple(item.parse(parse_device_id) for item in node.one_or_more())


def parse_device_id(text: str) -> DeviceId:
    match = re.fullmatch(rf"{_ID}(?::{_ID})?", text.lower())
    numbers = [int(part, 0) for part in match.groups() if part] if match else []
    if not numbers or numbers[0] <= 0xFFFF or max(numbers) > 0xFFFFFFFF:
        raise InputError(
            f"{quoted(text)} is not a device filter: write 0x, the device and the vendor, "
            "as in 0x20B010DE, or with a subsystem 0x20B010DE:0x134F10DE"
        )
    high, low = divmod(numbers[0], 0x10000)
    if high in _VENDORS.values() and low not in _VENDORS.values():
        meant = f"0x{low:04X}{high:04X}"
        raise InputError(f"{quoted(text)} has the vendor first: did you mean {meant}?")
    return DeviceId(*numbers)


def parse_indices(node: Node, least: int = 0) -> frozenset[int] | None:
    if isinstance(node.value, list):
        return frozenset(item.integer(least) for item in node.value)
    if isinstance(node.value, str) and node.value.lower() == "all":
        return None
    raise node.error("expected all, or a list of indices such as [0, 1]")


def parse_size_with_unit(text: str) -> int:
    size = parse_size(text)
    if text[-1].isdigit():
        raise InputError(f"{quoted(text)} needs a unit, such as MiB or GB")
    return size


def _parse_selector(node: Node) -> Selector:
    fields = node.fields("device-filter", "devices", "name", "uuid", "vendor", "min-memory")
    if not fields:
        raise node.error("the filter is empty: for every GPU write {devices: all}")
    names = fields["name"].one_or_more() if "name" in fields else []
    uuids = fields["uuid"].one_or_more() if "uuid" in fields else []
    vendors = fields["vendor"].one_or_more() if "vendor" in fields else []
    memory = fields.get("min-memory")
    return Selector(
        ids=parse_device_ids(fields.get("device-filter")),
        indices=parse_indices(fields["devices"]) if "devices" in fields else None,
        names=tuple(name.text().lower() for name in names),
        uuids=frozenset(uuid.parse(_parse_uuid) for uuid in uuids),
        min_memory_bytes=memory.parse(parse_size_with_unit) if memory else 0,
        vendors=frozenset(vendor.choice(_VENDORS) for vendor in vendors),
    )


def _parse_uuid(text: str) -> str:
    nvidia = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    amd = r"[0-9a-f]{16}(-[0-9a-f]{4,8}(-[0-9a-f]{2}){2}-[0-7]-[0-9]+)?"
    if not re.fullmatch(f"gpu-({nvidia}|{amd})", text.lower()):
        raise InputError(f"{quoted(text)} is not a GPU's whole UUID: see `gpuhooks devices`")
    return text.lower()
