"""The config's profiles, baselines and rules."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Optional

from gpuhooks.hardware.device import Gpu
from gpuhooks.policy import values
from gpuhooks.policy.document import Node
from gpuhooks.policy.filters import Filter, named_filter
from gpuhooks.policy.request import SETTINGS, Wish
from gpuhooks.policy.values import Frequencies, Power, Value
from gpuhooks.slurm import hostlist
from gpuhooks.slurm.job import Job
from gpuhooks.system.data import dataclass, field, replace

MODES = ("enforce", "observe", "off")
JOB_KEYS = ("partition", "account", "qos", "user", "group", "reservation")
_CASELESS = ("account", "qos")  # slurmdbd stores them in lower case

Wishes = dict[str, Wish[Value]]  # by Settings field
# The least and greatest clock or power, the compute modes, or `auto`. None: all that a GPU can do.
Limit = Optional[tuple[Value, ...]]


@dataclass(frozen=True)
class Match:
    job: dict[str, tuple[str, ...]] = field(default_factory=dict)  # shell patterns, by JOB_KEYS
    nodes: tuple[str, ...] = ()  # host lists
    devices: Filter | None = None

    def fits_node(self, node: str) -> bool:
        return not self.nodes or any(hostlist.contains(hosts, node) for hosts in self.nodes)

    def fits_gpu(self, gpu: Gpu) -> bool:
        return self.devices is None or self.devices.matches(gpu)

    def misses(self, job: Job, groups: Collection[str]) -> list[str]:
        """The keys, apart from devices, that this job does not meet."""
        missed = [] if self.fits_node(job.node) else ["node"]
        for key, patterns in self.job.items():
            names = _names(key, job, groups)
            if not any(fnmatchcase(name, pattern) for name in names for pattern in patterns):
                missed.append(key)
        return missed


@dataclass(frozen=True)
class Allow:
    settings: dict[str, Limit] = field(default_factory=dict)  # one that is absent is not allowed
    mps: bool = False
    profiles: frozenset[str] = frozenset()  # allowed whatever they set


@dataclass(frozen=True)
class Rule:
    number: int  # from 1
    match: Match = field(default_factory=Match)
    mode: str | None = None
    defaults: Wishes = field(default_factory=dict)
    allow: Allow = field(default_factory=Allow)
    hide: bool = False
    line: int | None = None
    slowdown: float | None = None  # the default bound of gpu-clock=auto


@dataclass(frozen=True)
class Baseline:
    match: Match
    settings: Wishes


def parse_settings(
    fields: Mapping[str, Node], source: str, profiles: Mapping[str, Wishes]
) -> Wishes:
    """Return the settings among `fields`, laid over those of the profile that they name."""
    wishes = {}
    if "profile" in fields:
        profile = profiles[_profile_name(fields["profile"], profiles)]
        wishes = {key: replace(wish, source=source) for key, wish in profile.items()}
    for key, parse in SETTINGS.items():
        if key in fields:
            wishes[key] = Wish(fields[key].text(), fields[key].parse(parse), source)
    if (clock := wishes.get("clock")) and clock.value == values.NO_AUTO:
        raise fields["clock"].error("to leave the clock alone, leave out this key")
    if clock and clock.value == values.AUTO and source == "baseline":
        at_fault = fields.get("clock") or fields["profile"]
        raise at_fault.error("a baseline can't be auto, which needs a job: use a rule's defaults")
    return wishes


def parse_baseline(
    node: Node, filters: Mapping[str, Filter], profiles: Mapping[str, Wishes]
) -> Baseline:
    fields = node.fields("devices", "node", "profile", *SETTINGS)
    return Baseline(_parse_match(fields, filters), parse_settings(fields, "baseline", profiles))


def parse_ceiling(node: Node, filters: Mapping[str, Filter]) -> tuple[Baseline, ...]:
    """One value for all GPUs, or entries like a baseline's."""

    def entry(item: Node) -> Baseline:
        fields = {"power": item}
        if isinstance(item.value, dict):
            fields = item.fields("devices", "node", "power", required=["power"])
        power = fields["power"]
        wish: Wish[Value] = Wish(power.text(), power.parse(values.parse_ceiling), "ceiling")
        return Baseline(_parse_match(fields, filters), {"power": wish})

    return tuple(map(entry, node.one_or_more())) if node.value not in (None, []) else ()


def parse_rule(
    node: Node, number: int, filters: Mapping[str, Filter], profiles: Mapping[str, Wishes]
) -> Rule:
    fields = node.fields("match", "mode", "defaults", "allow", "hide", required=["match"])
    match = parse_match(fields["match"], filters)
    keys = ("profile", "slowdown", *SETTINGS)
    defaults = fields["defaults"].fields(*keys) if "defaults" in fields else {}
    return Rule(
        number=number,
        match=match,
        mode=parse_mode(fields["mode"]) if "mode" in fields else None,
        defaults=parse_settings(defaults, "default", profiles),
        allow=_parse_allow(fields["allow"], profiles) if "allow" in fields else Allow(),
        hide="hide" in fields and fields["hide"].boolean(),
        line=node.line,
        slowdown=_parse_slowdown(defaults["slowdown"]) if "slowdown" in defaults else None,
    )


def _parse_slowdown(node: Node) -> float:
    if not (slowdown := node.parse(values.parse_slowdown)):
        raise node.error("must be above 0%: for no governor, leave out `clock: auto`")
    return slowdown


def parse_mode(node: Node) -> str:
    """A tool that reads and writes YAML 1.1, such as Ansible, turns a bare `off` into `false`."""
    return "off" if node.as_boolean() is False else node.choice(MODES)


def parse_match(node: Node, filters: Mapping[str, Filter]) -> Match:
    if node.value is None:
        raise node.error("there is no value: to match everything write {}")
    return _parse_match(node.fields(*JOB_KEYS, "node", "devices"), filters)


def _names(key: str, job: Job, groups: Collection[str]) -> Collection[str]:
    if key == "group":
        return [*groups, str(job.gid)]
    if key == "user":
        return [job.user, str(job.uid)]
    name: str | None = getattr(job, key)
    if not name:
        return []
    return [name.lower() if key in _CASELESS else name]


def _parse_match(fields: Mapping[str, Node], filters: Mapping[str, Filter]) -> Match:
    nodes = fields["node"].one_or_more() if "node" in fields else []
    return Match(
        job={key: _parse_patterns(fields[key], key) for key in JOB_KEYS if key in fields},
        nodes=tuple(_parse_hosts(item) for item in nodes),
        devices=named_filter(fields["devices"], filters) if "devices" in fields else None,
    )


def _parse_patterns(node: Node, key: str) -> tuple[str, ...]:
    # slurm.conf lists names with commas, so admins do.
    names = [name.strip() for item in node.one_or_more() for name in item.text().split(",")]
    if not all(names):
        raise node.error("a name is empty")
    return tuple(name.lower() if key in _CASELESS else name for name in names)


def _parse_hosts(node: Node) -> str:
    if "*" in node.text() or not node.parse(hostlist.count):
        raise node.error("expected a host list, such as gpu[01-16]")
    return node.text()


def _parse_allow(node: Node, profiles: Mapping[str, Wishes]) -> Allow:
    fields = node.fields(*SETTINGS, "mps", "profiles")
    named: Collection[str] = ()
    if "profiles" in fields and fields["profiles"].as_boolean():
        named = profiles
    elif "profiles" in fields and fields["profiles"].as_boolean() is None:
        named = [_profile_name(item, profiles) for item in fields["profiles"].one_or_more()]
    return Allow(
        settings={
            key: None if fields[key].as_boolean() else _parse_limit(fields[key], key)
            for key in SETTINGS
            if key in fields and fields[key].as_boolean() is not False
        },
        mps="mps" in fields and fields["mps"].boolean(),
        profiles=frozenset(named),
    )


def _parse_limit(node: Node, key: str) -> tuple[Value, ...]:
    if key == "compute_mode":
        return tuple(item.parse(values.parse_compute_mode) for item in node.one_or_more())
    if key == "clock" and isinstance(node.value, str) and node.text().lower() == values.AUTO:
        return (values.AUTO,)
    wrong = node.error("expected [LEAST, GREATEST] in numbers, true or false")
    if not isinstance(node.value, list) or len(node.value) != 2:
        raise wrong
    low, high = (item.parse(SETTINGS[key]) for item in node.value)
    if isinstance(low, Power) and isinstance(high, Power):
        ordered = low.percent != high.percent or low.amount <= high.amount
    elif isinstance(low, Frequencies) and isinstance(high, Frequencies):
        if low.min_mhz != low.max_mhz or high.min_mhz != high.max_mhz:
            raise wrong
        ordered = low.min_mhz <= high.min_mhz
    else:
        raise wrong
    if not ordered:
        raise node.error("the least value must come first")
    return low, high


def _profile_name(node: Node, profiles: Collection[str]) -> str:
    name = node.parse(values.parse_name)
    if name not in profiles:
        raise node.error(f"no profile is named '{name}': {values.suggestion(name, profiles)}")
    return name
