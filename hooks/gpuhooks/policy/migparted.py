"""NVIDIA mig-parted's v1 files: which GPUs a config selects, and whether they have its layout."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from gpuhooks.hardware.device import Gpu
from gpuhooks.policy.document import Node, file_label, parse_documents, read_bounded, read_file
from gpuhooks.policy.filters import Filter, Selector, parse_device_ids, parse_indices
from gpuhooks.policy.values import nearest, quoted
from gpuhooks.system.data import dataclass
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable

_ATTRIBUTE = r"[A-Za-z](?:[A-Za-z0-9.]*[A-Za-z0-9])?"
_PROFILE = (
    r"(?:([0-9]{1,4})c\.)?([0-9]{1,4})g\.([0-9]{1,6})gb"
    rf"(?:([+-])({_ATTRIBUTE}(?:,{_ATTRIBUTE})*))?"
)


@dataclass(frozen=True)
class Layout:
    enabled: bool
    counts: dict[str, int]  # by canonical profile; none is 0

    @classmethod
    def of(cls, gpu: Gpu) -> Layout:
        profiles = (_canonical(device.profile) or device.profile for device in gpu.mig_devices)
        return cls(bool(gpu.mig_enabled), dict(Counter(profiles)))

    def __str__(self) -> str:
        if not self.enabled:
            return "MIG off"
        slices = ", ".join(f"{count} x {name}" for name, count in sorted(self.counts.items()))
        return slices or "MIG on with no slices"


@dataclass(frozen=True)
class MigConfig:
    name: str
    entries: tuple[tuple[Selector, Layout], ...]

    @property
    def filter(self) -> Filter:
        return Filter(tuple(selector for selector, _ in self.entries))

    def layout_for(self, gpu: Gpu) -> Layout | None:
        """mig-parted applies every entry that matches, in order, so the last one decides."""
        matching = [layout for selector, layout in self.entries if selector.matches(gpu)]
        return matching[-1] if matching else None

    def mismatch(self, gpu: Gpu) -> str | None:
        """Why `gpu` is not laid out as this config says, or None if it is."""
        wanted, actual = self.layout_for(gpu), Layout.of(gpu)
        if wanted is None:
            return "no entry of the config covers it"
        if wanted.enabled and gpu.mig_enabled is None:
            return f"expected {wanted}, but it does not support MIG"
        return None if wanted == actual else f"expected {wanted}, found {actual}"


def load(path: str, read: Callable[[str], bytes] = read_bounded) -> dict[str, MigConfig]:
    """Return the file's configs. It may be wrapped in a ConfigMap or in Helm values."""
    # mig-parted keeps the last of a repeated key, and DeepOps ships a file that has one.
    documents = parse_documents(read_file(path, read), file_label(path), last_wins=True)
    specs = [spec for document in documents for spec in _find_specs(document)]
    if len(specs) > 1:
        raise specs[1].error(f"a second mig-parted spec, after line {specs[0].line}: keep one")
    if specs:
        return _parse_spec(specs[0])
    for document in documents:
        if isinstance(document.value, dict) and "version" in document.value:
            _parse_spec(document)  # names a misspelt key
    raise InputError(f"{file_label(path)} has no mig-configs: is it a mig-parted file?")


def choose(configs: Mapping[str, MigConfig], name: str | None, path: str) -> MigConfig:
    if name is None and len(configs) == 1:
        return next(iter(configs.values()))
    if name is not None and name in configs:
        return configs[name]
    names = printable(", ".join(configs), 4000)
    if name is None:
        raise InputError(f"{file_label(path)} has several configs, so name one of: {names}")
    near = nearest(name, configs)
    hint = f" (did you mean {printable(near)}?)" if near else ""
    raise InputError(f"{file_label(path)} has no config {quoted(name)}{hint}; it has: {names}")


def _find_specs(node: Node, unwrap: bool = True) -> Iterator[Node]:
    if isinstance(node.value, dict) and "mig-configs" in node.value:
        yield node
    elif isinstance(node.value, (dict, list)):
        for child in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from _find_specs(child, unwrap)
    # kubectl keeps a copy of the whole ConfigMap in an annotation.
    elif unwrap and node.value and "mig-configs" in node.value and "annotations." not in node.key:
        # A block scalar starts on the line after its key.
        inner = parse_documents(node.value.encode(), node.file, node.line + 1, last_wins=True)
        for document in inner:
            yield from _find_specs(document, unwrap=False)


def _parse_spec(node: Node) -> dict[str, MigConfig]:
    keys = ("version", "mig-configs")
    fields = node.fields(*keys, required=keys)
    if fields["version"].text() != "v1":
        raise fields["version"].error("only mig-parted's version v1 is known")
    configs = {}
    for name, entries in fields["mig-configs"].mapping().items():
        if not entries.items():
            raise entries.error("the config has no entries")
        configs[name] = MigConfig(name, tuple(_parse_entry(entry) for entry in entries.items()))
    if not configs:
        raise fields["mig-configs"].error("there are no configs")
    return configs


def _parse_entry(node: Node) -> tuple[Selector, Layout]:
    required = ("devices", "mig-enabled")
    fields = node.fields("device-filter", *required, "mig-devices", required=required)
    enabled = fields["mig-enabled"].boolean()
    slices = fields.get("mig-devices")
    if enabled and slices is None:
        raise node.error("mig-enabled is true, so mig-devices is required; it may be {}")
    if not enabled and slices and slices.mapping():
        raise slices.error("must be empty when mig-enabled is false")
    selector = Selector(
        ids=parse_device_ids(fields.get("device-filter")),
        # mig-parted lets an index that no GPU has pass, even a negative one.
        indices=parse_indices(fields["devices"], least=-(2**31)),
    )
    return selector, Layout(enabled, _parse_counts(slices) if slices else {})


def _parse_counts(node: Node) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for name, count in node.mapping().items():
        profile = _canonical(name)
        if profile is None:
            raise count.error("not a MIG profile such as 1g.5gb, 1c.3g.20gb or 1g.5gb+me")
        counts[profile] += count.integer()
    if counts and not any(counts.values()):
        raise node.error("every count is 0: for no slices write {}")
    return dict(+counts)


def _canonical(profile: str) -> str | None:
    """One spelling for equal profiles: 3c.3g.20gb is 3g.20gb, and attributes have no order."""
    match = re.fullmatch(_PROFILE, profile)
    if not match:
        return None
    compute, slices, memory, sign, listed = match.groups()
    attributes = sorted(listed.split(",")) if listed else []
    if len(set(attributes)) < len(attributes):
        return None
    prefix = f"{int(compute)}c." if compute and int(compute) != int(slices) else ""
    return f"{prefix}{int(slices)}g.{int(memory)}gb{sign or ''}{','.join(attributes)}"
