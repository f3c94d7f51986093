"""The `gpu_metrics` of a simulated AMD GPU: version 1.3 on MI200, and 1.6 or 1.9 on MI300."""

from __future__ import annotations

import struct
import time

from gpuhooks.hardware.simulator import physics
from gpuhooks.hardware.simulator.node import Node

Shown = dict[str, float]
_HEAT = 0x60  # in the ill `slowdown`
_BEFORE_BOOT_MJ = 10**6  # a real counter has run since the driver was loaded


def shown(node: Node, index: int) -> Shown:
    state = node.state(index)
    now = physics.readings(node.cards[index].model, state, node.running(index), time.monotonic())
    return {**now, "hot": bool((state.ills or {}).get("slowdown", 0) & _HEAT)}


def package_w(node: Node, index: int) -> float:
    members = node.package(index)
    cpu_w = node.cards[index].model.cpu_w * len(members)
    return cpu_w + sum(shown(node, member)["power_mw"] for member in members) / 1000


def table(node: Node, index: int) -> bytes:
    card = node.cards[index]
    watts = energy = 0  # A module's second die says so, as if it were a reading.
    if card.part == 0:
        watts = round(package_w(node, index))
        energy = (_BEFORE_BOOT_MJ + sum(map(node.energy_mj, node.package(index)))) * 2**16 // 1000
    if card.model.chiplets == 1:
        return _version_3(shown(node, index), watts, energy)
    parts = [shown(node, member) for member in node.package(index)]
    chiplets = [part for part in parts for _ in range(card.model.chiplets // len(parts))]
    limited_s = max(node.limited_s(member) for member in node.package(index))
    ticks = int(1000 * time.monotonic()) % 2**32
    celsius = round(max(part["temp_c"] for part in parts))
    busy = [round(chiplet["gpu_util"]) for chiplet in chiplets]
    fields = [  # its id in 1.9, its offset in 1.6, its type and its values
        (0, 4, "H", [celsius]),
        (1, 6, "H", [celsius - 5]),
        (3, 10, "H", [watts]),
        (4, 12, "H", [sum(busy) // len(busy)]),
        (5, 14, "H", [round(sum(part["mem_util"] for part in parts) / len(parts))]),
        (7, 16, "Q", [energy]),
        (9, 32, "I", [ticks]),
        (11, 40, "I", [int(1000 * limited_s)]),
        (12, 44, "I", [ticks * any(part["hot"] for part in parts)]),
        (33, 264, "H", [round(chiplet["sm_mhz"]) for chiplet in chiplets]),
        (37, 304, "H", [round(parts[0]["mem_mhz"])]),
    ]
    if card.model.metrics == 9:
        return _version_9([*fields, (40, 0, "I", busy)])
    each = len(busy) // len(parts)
    fields += [(40, 312 + 168 * n, "I", busy[n * each :][:each]) for n in range(len(parts))]
    return _fixed(6, 1664, [field[1:] for field in fields])


def _version_3(now: Shown, watts: int, energy: int) -> bytes:
    bits = bool(int(now["event_reasons"]) & physics.POWER_CAP) | int(now["hot"]) << 36
    halves = {
        6: now["temp_c"], 8: now["temp_c"] - 5, 16: now["gpu_util"], 18: now["mem_util"],
        22: watts, 54: now["sm_mhz"], 58: now["mem_mhz"],
    }  # fmt: skip
    fields = [(offset, "H", [round(value)]) for offset, value in halves.items()]
    return _fixed(3, 120, [*fields, (24, "Q", [energy]), (112, "Q", [bits])])


def _fixed(revision: int, size: int, fields: list[tuple[int, str, list[int]]]) -> bytes:
    data = bytearray(struct.pack("<HBB", size, 1, revision).ljust(size, b"\xff"))
    for offset, code, values in fields:
        struct.pack_into(f"<{len(values)}{code}", data, offset, *values)
    return bytes(data)


def _version_9(fields: list[tuple[int, int, str, list[int]]]) -> bytes:
    body = b""
    for number, _, code, values in fields:
        tag = len(values) | number << 10 | {"H": 2, "I": 4, "Q": 6}[code] << 20
        body += struct.pack(f"<Q{len(values)}{code}", tag, *values)
    return struct.pack("<HBBi", 8 + len(body), 1, 9, len(fields)) + body
