"""Decodes `gpu_metrics`, the table in which the firmware gives nearly a whole sample."""

from __future__ import annotations

import struct

# Each field's values. One that the firmware does not fill is None, and so is a missing field.
Table = dict[str, list["int | None"]]

_HEADER = struct.Struct("<HBB")  # size, format, revision
_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
_CHIPLETS = 8
_SELF_DESCRIBED = 9
_SIZES = {3: 120, 4: 288, 5: 360, 6: 1664, 7: 2208, 8: 3872}
# Its width in bytes, its offset in 1.3 to 1.8, and its id in 1.9.
_FIELDS: dict[str, tuple[int, tuple[int | None, ...], int | None]] = {
    "hotspot_c": (2, (6, 4, 4, 4, 4, 4), 0),
    "memory_c": (2, (8, 6, 6, 6, 6, 6), 1),
    "watts": (2, (22, 10, 10, 10, 10, 10), 3),
    "busy_pct": (2, (16, 12, 12, 12, 12, 12), 4),
    "memory_busy_pct": (2, (18, 14, 14, 14, 14, 14), 5),
    "energy": (8, (24, 24, 88, 16, 24, 24), 7),
    "mhz": (2, (54, 240, 312, 264, 296, 296), 33),  # from 1.4, one for each chiplet
    "memory_mhz": (2, (58, 280, 352, 304, 336, 336), 37),
    "throttle_bits": (8, (112, None, None, None, None, None), None),
    "ticks": (4, (None, None, None, 32, 40, 40), 9),
    "power_ticks": (4, (None, None, None, 40, 48, 48), 11),
    "heat_ticks": (4, (None, None, None, 44, 52, 52), 12),
    "memory_heat_ticks": (4, (None, None, None, 52, 60, 60), 14),
    "chiplet_busy_pct": (4, (None,) * 6, 40),
}
_BY_ID = {field[2]: name for name, field in _FIELDS.items()}
_PARTITIONS = {6: (312, 168), 7: (344, 232), 8: (344, 440)}  # the first's offset, and the stride


def decode(data: bytes) -> Table:
    """Empty if the table is cut, garbled or of an unknown version."""
    try:
        size, major, revision = _HEADER.unpack_from(data)
        if major != 1 or len(data) < size:
            return {}
        if revision == _SELF_DESCRIBED:
            table = _self_described(data)
        else:
            table = _fixed(data, revision) if size == _SIZES.get(revision) else {}
    except struct.error:
        return {}
    # Any number could be a count of energy, or throttle bits, so the table is judged by these.
    is_garbled = (first(table, "busy_pct") or 0) > 100 and (first(table, "hotspot_c") or 0) > 150
    return {} if is_garbled else table


def first(table: Table, name: str) -> int | None:
    return (table.get(name) or [None])[0]


def of_partition(table: Table, name: str, partition: int, chiplets: int) -> list[int]:
    """A field's known values for the chiplets of one partition."""
    values = table.get(f"{name} {partition}") or table.get(name, [])[partition * chiplets :]
    return [value for value in values[:chiplets] if value is not None]


def _values(data: bytes, offset: int, width: int, count: int = 1) -> list[int | None]:
    absent = 256**width - 1
    values = struct.unpack_from(f"<{count}{_CODES[width]}", data, offset)
    return [None if value == absent else value for value in values]


def _fixed(data: bytes, revision: int) -> Table:
    table = {}
    for name, (width, offsets, _) in _FIELDS.items():
        if (offset := offsets[revision - 3]) is not None:
            count = _CHIPLETS if name == "mhz" and revision > 3 else 1
            table[name] = _values(data, offset, width, count)
    if revision in _PARTITIONS:
        offset, stride = _PARTITIONS[revision]
        for n in range(_CHIPLETS):
            table[f"chiplet_busy_pct {n}"] = _values(data, offset + n * stride, 4, _CHIPLETS)
    return table


def _self_described(data: bytes) -> Table:
    table, offset = {}, _HEADER.size + 4
    for _ in range(struct.unpack_from("<i", data, _HEADER.size)[0]):
        (tag,) = struct.unpack_from("<Q", data, offset)
        count, number, width = tag & 0x3FF, tag >> 10 & 0x3FF, 2 ** ((tag >> 20 & 0xF) // 2)
        if width not in _CODES:
            return {}
        if number in _BY_ID:
            table[_BY_ID[number]] = _values(data, offset + 8, width, count)
        offset += 8 + width * count
    return table if offset <= len(data) else {}
