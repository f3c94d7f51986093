"""Node-by-GPU heat maps, coloured by how far each GPU is from the job's median."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Sequence

from gpuhooks.analysis.report.parts import Report
from gpuhooks.analysis.report.words import known_values, place
from gpuhooks.system.data import dataclass

_SHADES = 4  # on each side of the median
_PAGE_PX, _CELL_PX, _CHAR_PX, _MARGIN_PX = 1064, 34, 7, 12
_LEAST_ROWS = 8
# The deepest shade is this far from the median at least, so that noise stays pale.
_MAPS = (
    ("sm_clock_mean_mhz", "SM clock", "MHz", 1, 200),
    ("util_mean_pct", "Utilisation", "%", 1, 20),
    ("power_mean_w", "Power", "W", 1, 80),
    ("temperature_peak_c", "Peak temperature", "°C", 1, 20),
    ("memory_peak_mib", "Peak memory", "GiB", 1024, 16),
)


@dataclass
class Cell:
    place: str
    text: str
    shade: int | None  # below the median is negative
    marked: bool


@dataclass
class HeatMap:
    title: str
    unit: str
    low: str
    median: str
    high: str
    contrast: float  # how far the GPUs of most interest stand out
    indices: list[int]
    blocks: list[list[tuple[str, list[Cell | None]]]]  # of rows, each with its node's name


def heat_maps(gpus: Sequence[Report], marked: Collection[str]) -> list[HeatMap]:
    maps = (_heat_map(gpus, marked, *spec) for spec in _MAPS if gpus[1:])
    return [found for found in maps if found]


def _heat_map(
    gpus: Sequence[Report],
    marked: Collection[str],
    key: str,
    title: str,
    unit: str,
    size: int,
    least_reach: float,
) -> HeatMap | None:
    if not (values := [value / size for value in known_values(gpus, key)]):
        return None
    median = statistics.median(values)
    # One idle GPU must not wash out a straggler, so the scale stretches only so far.
    reach = min(3 * least_reach, max(least_reach, *(abs(value - median) for value in values)))
    indices = sorted({gpu["nvml_index"] for gpu in gpus})
    rows: dict[str, dict[int, Cell]] = {}
    contrast = 0.0
    for gpu in gpus:
        cell = Cell(place(gpu), "-", None, place(gpu) in marked)
        if gpu[key] is not None:
            off = gpu[key] / size - median
            cell.text, cell.shade = (
                f"{gpu[key] / size:.0f}",
                round(_SHADES * max(-1, min(1, off / reach))),
            )
            contrast = max(contrast, abs(off) / least_reach * (cell.marked or not marked))
        rows.setdefault(gpu["node"], {})[gpu["nvml_index"]] = cell

    block_px = _MARGIN_PX + _CHAR_PX * max(map(len, rows)) + _CELL_PX * len(indices)
    height = max(_LEAST_ROWS, math.ceil(len(rows) / max(1, _PAGE_PX // block_px)))
    laid = [(node, [cells.get(index) for index in indices]) for node, cells in rows.items()]
    blocks = [laid[at : at + height] for at in range(0, len(laid), height)]
    ends = (f"{value:,.0f}" for value in (min(values), median, max(values)))
    low, middle, high = ends
    return HeatMap(title, unit, low, middle, high, contrast, indices, blocks)
