"""The node's ceilings, as its files tell them, for `cap` and `status`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

from gpuhooks.analysis.report.formatting import local_time
from gpuhooks.node.control import orders
from gpuhooks.node.control.claims import Claims
from gpuhooks.node.control.orders import Ceiling, Orders
from gpuhooks.policy.config import Config
from gpuhooks.policy.values import Power
from gpuhooks.records.summary import CAP, CONFIG
from gpuhooks.system.text import duration


@dataclass
class CeilingStatus:
    source: str  # cap | config
    limit: str  # such as 80% or 560 W
    gpus: list[str] | None  # UUIDs; None: all
    set_at: float | None  # Unix time
    until: float | None  # None: it does not expire


@dataclass
class CappedGpu:
    uuid: str
    nvml_index: int
    ceiling_w: float | None
    power_w: float | None  # its limit when we last looked
    source: str | None  # whose that is
    problem: str | None  # why it may not have the limit that it should
    power_group: list[str]  # the GPUs that have those watts together; empty if it is alone


@dataclass
class Ceilings:
    """Its fields are keys of `cap --json`, and of `ceiling` in `status --json`."""

    ceilings: list[CeilingStatus]
    gpus: list[CappedGpu]
    problems: list[str]  # why some are not in force

    @property
    def is_well(self) -> bool:
        return not (self.problems or any(gpu.problem for gpu in self.gpus))


def ceilings_of(claims: Claims, config: Config) -> Ceilings:
    standing = orders.load_or_recall(claims.layout)
    found, problems = [*_caps(standing), *_configured(standing)], []
    if found and standing.followed is None and not standing.ranges:
        problems.append("no GPU has been held to it yet")
    if edited := _not_yet_followed(standing, config, claims.layout.node):
        found = [*_caps(standing), _status(CONFIG, edited, None)]
        problems.append("the GPUs have not yet followed the config's ceiling")
    if found:
        problems += [orders.not_reached(index, why) for index, why in standing.unreached.items()]
    gpus = [gpu for uuid in standing.ranges if (gpu := _gpu(claims, standing, uuid))]
    return Ceilings(found, sorted(gpus, key=lambda gpu: gpu.nvml_index), problems)


def _caps(standing: Orders) -> Iterator[CeilingStatus]:
    caps = standing.caps
    if caps.node and not caps.node.has_expired():
        others = [uuid for uuid in standing.ranges if caps.of(uuid) is caps.node]
        yield _status(CAP, caps.node, others if caps.gpus or caps.exempt else None)
    for cap, uuids in _grouped(caps.gpus).items():
        if not cap.has_expired():
            yield _status(CAP, cap, uuids)


def _configured(standing: Orders) -> Iterator[CeilingStatus]:
    for ceiling, uuids in _grouped(standing.configured).items():
        yield _status(CONFIG, ceiling, None if len(uuids) == len(standing.ranges) else uuids)


def _not_yet_followed(standing: Orders, config: Config, node: str) -> Ceiling | None:
    """The config's ceiling, if that is new. One for some GPUs can't be told without the driver."""
    entry = next((entry for entry in config.ceiling if entry.match.fits_node(node)), None)
    power = entry.settings["power"].value if entry and entry.match.devices is None else None
    if not isinstance(power, Power) or standing.followed == config.crc32:
        return None
    ceiling = Ceiling(power.amount, power.percent)
    is_same = set(standing.configured.values()) <= {ceiling}
    return None if standing.config_has_ceiling and is_same else ceiling


def _grouped(ceilings: dict[str, Ceiling]) -> dict[Ceiling, list[str]]:
    groups: dict[Ceiling, list[str]] = {}
    for uuid, ceiling in ceilings.items():
        groups.setdefault(ceiling, []).append(uuid)
    return groups


def _status(source: str, ceiling: Ceiling, uuids: list[str] | None) -> CeilingStatus:
    return CeilingStatus(source, str(ceiling), uuids, ceiling.set_at, ceiling.until)


def _gpu(claims: Claims, standing: Orders, uuid: str) -> CappedGpu | None:
    power = standing.ranges[uuid]
    ceiling_w, journal = standing.ceiling_w(uuid), claims.journals.load([*power.group, uuid][0])
    if not (ceiling_w or (journal and journal.ceiling_w)):
        return None
    gpu = CappedGpu(uuid, power.nvml_index, ceiling_w, None, None, None, power.group)
    if journal is None or journal.ceiling_w != ceiling_w:
        gpu.problem = "it has not yet followed the latest change"
    elif journal.over_ceiling:
        gpu.problem = journal.over_ceiling
    elif len(journal.left_w) == 1:
        gpu.power_w, gpu.source = journal.left_w[0], journal.sources.get("power", "default")
    return gpu


def describe(found: Ceilings) -> Iterator[str]:
    indices = {gpu.uuid: str(gpu.nvml_index) for gpu in found.gpus}
    for ceiling in found.ceilings:
        line = f"Ceiling: {ceiling.limit}"
        if ceiling.gpus is not None:
            line += f" on GPU {','.join(indices.get(uuid, uuid) for uuid in ceiling.gpus) or '-'}"
        if ceiling.set_at is None:
            yield f"{line}, from the config"
        elif ceiling.until is None:
            yield f"{line}, a cap from {local_time(ceiling.set_at)} until it is lifted"
        else:
            times = f"from {local_time(ceiling.set_at)} until {local_time(ceiling.until)}"
            yield f"{line}, a cap {times} ({duration(max(0, ceiling.until - time.time()))} left)"
    if size := max((len(gpu.power_group) for gpu in found.gpus), default=0):
        yield f"Watts are for the {size} GPUs of a card or socket together, which have one limit"
    yield from (f"NOT IN FORCE: {problem}" for problem in found.problems)
    for gpu in found.gpus:
        if gpu.problem:
            yield f"GPU {gpu.nvml_index} MAY NOT HAVE ITS LIMIT: {gpu.problem}"
