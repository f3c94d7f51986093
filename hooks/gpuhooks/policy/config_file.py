"""Parses gpuhooks.yaml. docs/reference/configuration.md is its reference."""

from __future__ import annotations

import functools
import math
import os
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from gpuhooks.hardware.device import TIMINGS, Timing
from gpuhooks.hardware.vendors import count_simulated
from gpuhooks.policy import migparted, values
from gpuhooks.policy.config import (
    Capture,
    Config,
    Factor,
    HostEnergy,
    Idle,
    Mps,
    Paths,
    Retention,
    Simulate,
    Usage,
)
from gpuhooks.policy.document import Node, parse_documents, read_bounded, read_file
from gpuhooks.policy.filters import Filter, named_filter, parse_filter, parse_size_with_unit
from gpuhooks.policy.health import parse_health
from gpuhooks.policy.request import SETTINGS
from gpuhooks.policy.rules import (
    Match,
    Wishes,
    parse_baseline,
    parse_ceiling,
    parse_match,
    parse_mode,
    parse_rule,
    parse_settings,
)
from gpuhooks.slurm import hostlist
from gpuhooks.system.data import replace
from gpuhooks.system.errors import InputError

# For each YAML key, the attribute that it sets and how its value is read.
Keys = Mapping[str, tuple[str, Callable[[Node], Any]]]
_TIMES = ("init", "setter", "attach")  # of a simulated driver


def parse_config(path: str, read: Callable[[str], bytes] = read_bounded) -> Config:
    """Read the config, and the mig-parted files that it names, through `read`."""
    import hashlib

    data = read_file(path, read)
    documents = parse_documents(data, path)
    if len(documents) > 1:
        raise documents[1].error("a second YAML document: remove the --- above it")
    if not documents:  # as a failed copy leaves it; it would turn an observing site to enforce
        raise Node(path, 1, "", None).error("the file has no keys: write at least version: 1")
    root = documents[0]
    version = root.mapping().get("version")
    if version and version.text() != "1":  # first, as a later version's keys are unknown too
        raise version.error(f"this release reads version 1, not {values.quoted(version.text())}")

    sections = (
        "filters", "profiles", "baseline", "rules", "paths", "capture", "retention", "mps", "idle",
        "usage", "health", "ceiling", "accounting", "governor", "host_energy",
    )  # fmt: skip
    fields = root.fields("version", *_GENERAL, *sections)
    section = {key: fields.get(key, Node(path, 1, key, None)) for key in sections}
    filters = _parse_filters(section["filters"], os.path.dirname(path) or ".", read)
    profiles = {name: _profile(name, node) for name, node in _by_name(section["profiles"]).items()}
    capture: Keys = {**_CAPTURE, "devices": ("devices", lambda node: named_filter(node, filters))}
    general: dict[str, Any] = {"mode": "enforce", **_attributes(fields, _GENERAL)}
    return Config(
        path=path,
        sha256=hashlib.sha256(data).hexdigest(),
        crc32=zlib.crc32(data),
        paths=Paths(**_section(section["paths"], _PATHS)),
        capture=Capture(**_section(section["capture"], capture)),
        host_energy=HostEnergy(**_section(section["host_energy"], _HOST_ENERGY)),
        retention=Retention(**_section(section["retention"], _RETENTION)),
        mps=Mps(**_section(section["mps"], _MPS)),
        idle=_parse_idle(section["idle"], filters),
        usage=Usage(**_section(section["usage"], _USAGE)),
        health=parse_health(section["health"]),
        ceiling=parse_ceiling(section["ceiling"], filters),
        filters=filters,
        profiles=profiles,
        baseline=tuple(
            parse_baseline(node, filters, profiles) for node in section["baseline"].items()
        ),
        rules=tuple(
            parse_rule(node, number, filters, profiles)
            for number, node in enumerate(section["rules"].items(), 1)
        ),
        **_section(section["accounting"], _ACCOUNTING),
        **_section(section["governor"], _GOVERNOR),
        **general,
    )


def _section(node: Node, keys: Keys) -> dict[str, Any]:
    return _attributes(node.fields(*keys), keys)


def _attributes(fields: Mapping[str, Node], keys: Keys) -> dict[str, Any]:
    return {name: parse(fields[key]) for key, (name, parse) in keys.items() if key in fields}


def _by_name(node: Node) -> dict[str, Node]:
    found: dict[str, Node] = {}
    for key, child in node.mapping().items():
        name = Node(child.file, child.line, child.key, key).parse(values.parse_name)
        if name in found:
            raise child.error(f"duplicate name, first on line {found[name].line}")
        found[name] = child
    return found


def _profile(name: str, node: Node) -> Wishes:
    wishes = parse_settings(node.fields(*SETTINGS), "profile", {})
    return {setting: replace(wish, profile=name) for setting, wish in wishes.items()}


def _parse_filters(node: Node, folder: str, read: Callable[[str], bytes]) -> dict[str, Filter]:
    load = functools.cache(lambda path: migparted.load(path, read))

    def from_file(entry: Node) -> Filter:
        fields = entry.fields("file", "config", required=["file"])
        path = os.path.join(folder, _text(fields["file"]))
        configs = fields["file"].parse(lambda _: load(path))
        name = fields["config"].text() if "config" in fields else None
        try:
            return migparted.choose(configs, name, path).filter
        except InputError as error:
            raise fields.get("config", entry).error(str(error)) from None

    def parse(entry: Node) -> Filter:
        is_file = isinstance(entry.value, dict) and {"file", "config"} & set(entry.value)
        return from_file(entry) if is_file else parse_filter(entry)

    return {name: parse(entry) for name, entry in _by_name(node).items()}


def _parse_idle(node: Node, filters: Mapping[str, Filter]) -> Idle:
    def exempt(entries: Node) -> tuple[Match, ...]:
        return tuple(parse_match(entry, filters) for entry in entries.items())

    idle = Idle(**_section(node, {**_IDLE, "exempt": ("exempt", exempt)}))
    if idle.cancel_after_s and not (idle.warn_after_s or math.inf) < idle.cancel_after_s:
        raise node.error("cancel_after needs a shorter warn_after, so that a job is warned first")
    return idle


def _parse_simulate(node: Node) -> Simulate | None:
    return None if node.value is None else _simulated(node, "meter", "nodes")


def _simulated(node: Node, *more_keys: str) -> Simulate:
    fields = {"gpus": node}
    if isinstance(node.value, dict):
        keys = ("gpus", "minors", "timing", *_TIMES, "persistence", *more_keys)
        fields = node.fields(*keys, required=["gpus"])
    count, minors = fields["gpus"].parse(count_simulated), None
    if "minors" in fields:
        minors = [item.integer() for item in fields["minors"].items()]
        if not len(set(minors)) == len(minors) == count:
            raise fields["minors"].error(f"expected {count} different numbers, one for each GPU")
    persistence = "persistence" not in fields or fields["persistence"].boolean()
    meter = fields["meter"].choice(("cray", "acpi", "grace", "rapl")) if "meter" in fields else None
    nodes: dict[str, Simulate] = {}
    for names, its in fields["nodes"].mapping().items() if "nodes" in fields else ():
        try:
            listed = hostlist.expand(names)
        except InputError as error:
            raise its.error(str(error)) from None
        nodes = dict.fromkeys(listed, _simulated(its)) | nodes
    return Simulate(fields["gpus"].text(), minors, _parse_timing(fields), persistence, meter, nodes)


def _parse_timing(fields: Mapping[str, Node]) -> Timing | None:
    timing = TIMINGS[fields["timing"].choice(TIMINGS)] if "timing" in fields else None
    times: dict[str, Any] = {}
    for key in fields.keys() & _TIMES:
        times[f"{key}_s"] = fields[key].parse(values.parse_duration)
        if times[f"{key}_s"] > 3600:
            raise fields[key].error("expected at most 1h")
    return replace(timing or Timing(), **times) if times else timing


def _text(node: Node) -> str:
    if not node.text() or not node.text().isprintable():
        raise node.error("is empty, or has a control character")
    return node.text()


def _nodes(node: Node) -> Match | None:
    if node.value is None:
        return None
    if node.as_boolean() is not None:  # it would pass for a node's name
        raise node.error("expected `all`, or a host list such as gpu[01-16]")
    hosts = Node(node.file, node.line, node.key, {} if node.value == "all" else {"node": node})
    return parse_match(hosts, {})


def _path(node: Node) -> str | None:
    if node.value is None:
        return None
    if not os.path.isabs(_text(node)):
        raise node.error(f"{values.quoted(node.text())} is not an absolute path")
    return os.path.normpath(node.text())


def _duration(node: Node, least: str, most: str | None = None) -> float:
    seconds = node.parse(values.parse_duration)
    if seconds < values.parse_duration(least) or (most and seconds > values.parse_duration(most)):
        raise node.error(f"must be from {least} to {most}" if most else f"must be at least {least}")
    return seconds


def _with_unit(node: Node, example: str) -> float:
    seconds = node.parse(values.parse_duration)
    if node.text()[-1].isdigit():  # days or minutes read as seconds would prune or cancel all
        raise node.error(f"{values.quoted(node.text())} needs a unit, as in {example}")
    return seconds


def _idle_time(node: Node) -> float | None:
    if node.value is None:
        return None
    _with_unit(node, "30m")
    return _duration(node, "1s")


def _factor(node: Node) -> Factor:
    if isinstance(node.value, list):
        raise node.error("expected a number, or dates and numbers as in {2026-01-01: 0.25}")
    if isinstance(node.value, str):
        return (("", _number(node)),)
    return tuple(
        sorted((_day(key, entry), _number(entry)) for key, entry in node.mapping().items())
    )


def _number(node: Node) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", node.text()):
        raise node.error(f"{values.quoted(node.text())} is not a number such as 0.25")
    return float(node.text())


def _day(text: str, node: Node) -> str:
    import datetime

    if not re.fullmatch(r"(19[7-9][0-9]|2[0-9]{3})-[0-9]{2}-[0-9]{2}", text):
        raise node.error(f"{values.quoted(text)} is not a date from 1970 on, such as 2026-03-01")
    try:
        datetime.date.fromisoformat(text)
    except ValueError:
        raise node.error(f"the calendar has no {text}: write the year, month and day") from None
    return text


def _max_bytes(node: Node) -> int:
    size = node.parse(values.parse_size)
    if size < 4096:
        raise node.error("must be at least 4KiB")
    return size


_GENERAL: Keys = {
    "mode": ("mode", parse_mode),
    "deadline": ("deadline_s", lambda node: _duration(node, "1s", "10m")),
    "drain_unrestored": ("drain_unrestored", Node.boolean),
    "kill_leftovers": ("kill_leftovers", Node.boolean),
    "summary": ("summary", lambda node: node.choice(("always", "findings", "never"))),
    "admin_group": ("admin_group", lambda node: None if node.value is None else _text(node)),
    "simulate": ("simulate", _parse_simulate),
}
_PATHS: Keys = {
    name: (name, _path)
    for name in ("archive", "spool", "log", "ledger", "textfile", "dcgm_mapping")
}
_MPS: Keys = {
    "gres": ("gres", Node.boolean),
    "compute_mode": ("compute_mode", lambda node: node.choice(("exclusive", "leave"))),
}
_IDLE: Keys = {
    name: (f"{name}_s", _idle_time) for name in ("warn_after", "cancel_after", "warn_unused_after")
}
_HOST_ENERGY: Keys = {
    "enabled": ("enabled", Node.boolean),
    **{name: (name, _nodes) for name in ("acpi_with_gpus", "acpi_without_gpus")},
}
_ACCOUNTING: Keys = {"sacct": ("sacct", Node.boolean)}
_GOVERNOR: Keys = {"window": ("governor_window_s", lambda node: _duration(node, "1s", "5m"))}
_USAGE: Keys = {
    "price_per_kwh": ("price_per_kwh", _factor),
    "currency": ("currency", lambda node: "" if node.value is None else _text(node)),
    "co2_g_per_kwh": ("co2_g_per_kwh", _factor),
}
_CAPTURE: Keys = {
    "interval": ("interval_s", lambda node: node.parse(values.parse_sample)),
    "min_interval": ("min_interval_s", lambda node: node.parse(values.parse_sample)),
    "command_lines": ("command_lines", Node.boolean),
    "max_processes": ("max_processes", lambda node: node.integer(least=1)),
    "max_bytes": ("max_bytes", _max_bytes),
    "gpm": ("gpm", Node.boolean),
    "orphan_check": ("orphan_check_s", lambda node: _duration(node, "1s")),
}
_RETENTION: Keys = {
    "max_age": ("max_age_s", lambda node: _with_unit(node, "90d")),
    "max_size": ("max_bytes", lambda node: node.parse(parse_size_with_unit)),
}
