"""ACPI's power meters, which give watts: a BMC's for the server, and Grace's for its sockets."""

from __future__ import annotations

import contextlib
import os
import re

from gpuhooks.hardware.meters.meter import (
    CPUS_AND_MEMORY,
    MAX_NODE_W,
    NODE,
    WITH_GPUS,
    Kind,
    Values,
    number_in,
    text_of,
)
from gpuhooks.system import files
from gpuhooks.system.errors import Failure

FOLDER = "sys/class/hwmon"
_OF_GRACE = re.compile(r"(Module|Grace|CPU|SysIO) Power Socket \d+")
_GAP_S = 60.0  # The two readings around a shorter gap stand in for it.


class PowerMeters:
    def __init__(self, kind: Kind, paths: list[str]) -> None:
        self.kind, self._paths = kind, paths

    def read(self) -> Values:
        watts = {path: number_in(path) / 1e6 for path in self._paths}
        # An older kernel passes "unknown" on as 4.29 MW, and a BMC that is switched off says 0.
        if not all(0 < each <= MAX_NODE_W for each in watts.values()):
            raise Failure("the power meter gave a reading that no node can draw")
        return watts

    def joules(self, before: Values, after: Values, seconds: float) -> float:
        if seconds > _GAP_S:
            raise Failure(f"the power meter went unread for {seconds:,.0f} s")
        return (sum(before.values()) + sum(after.values())) / 2 * seconds


def _labels(root: str) -> dict[str, str]:
    """By the file with the watts. Reading a label asks no BMC."""
    found = {}
    for name in files.names_in(top := f"{root}/{FOLDER}"):
        folders = (f"{top}/{name}", f"{top}/{name}/device")  # by the kernel's age
        folder = next((f for f in folders if os.path.exists(f"{f}/power1_average")), None)
        if folder and "power_meter" in (_text_or_none(f"{f}/name") for f in folders):
            found[f"{folder}/power1_average"] = _text_or_none(f"{folder}/power1_oem_info") or ""
    return found


def _text_or_none(path: str) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return text_of(path)
    return None


def of_server(root: str) -> list[str]:
    return [path for path, label in _labels(root).items() if not _OF_GRACE.fullmatch(label)]


def find_server(root: str, vouched: str) -> PowerMeters | None:
    """Of several, nobody knows whether one contains another."""
    kind = Kind("acpi", NODE, vouched == WITH_GPUS, has_cpus=vouched != WITH_GPUS, every_s=2.0)
    return PowerMeters(kind, paths) if len(paths := of_server(root)) == 1 else None


def find_grace(root: str) -> PowerMeters | None:
    """`Grace` is its `Module` without the GPU. It has `CPU`, `SysIO` and the memory in it."""
    paths = [
        path for path, label in _labels(root).items() if label.startswith("Grace Power Socket")
    ]
    return PowerMeters(Kind("grace", CPUS_AND_MEMORY), paths) if paths else None
