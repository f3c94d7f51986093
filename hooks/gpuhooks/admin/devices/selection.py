"""Which GPUs a filter and a mig-parted config select, and whether their layout is the config's."""

from __future__ import annotations

from dataclasses import dataclass

from gpuhooks.hardware.device import Gpu, Inventory
from gpuhooks.policy.config import Config
from gpuhooks.policy.filters import ALL, Filter
from gpuhooks.policy.migparted import MigConfig
from gpuhooks.policy.values import quoted, suggestion
from gpuhooks.system.errors import InputError


@dataclass
class Selection:
    gpus: list[Gpu]
    problems: list[str]


def filter_named(config: Config, name: str | None) -> Filter:
    if name is None:
        return ALL
    if name.lower() not in config.filters:
        raise InputError(f"no filter is named {quoted(name)}: {suggestion(name, config.filters)}")
    return config.filters[name.lower()]


def select(
    inventory: Inventory, wanted: Filter, mig: MigConfig | None, *, check_layout: bool
) -> Selection:
    gpus = [gpu for gpu in inventory.gpus if wanted.matches(gpu)]
    problems = [f"GPU {index} can't be read: {why}" for index, why in inventory.unreadable.items()]
    if mig and check_layout:
        problems += _mismatches(gpus, mig)
    return Selection([gpu for gpu in gpus if mig is None or mig.filter.matches(gpu)], problems)


def _mismatches(gpus: list[Gpu], mig: MigConfig) -> list[str]:
    if not gpus:
        return ["there is no GPU to check"]
    return [
        f"GPU {gpu.nvml_index} ({gpu.name}) is not as {mig.name}: {why}"
        for gpu in gpus
        if (why := mig.mismatch(gpu))
    ]
