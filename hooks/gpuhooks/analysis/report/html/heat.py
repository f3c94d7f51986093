"""Node-by-GPU heat maps, coloured by how far each GPU is from the job's median."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from gpuhooks.analysis.report.formatting import known
from gpuhooks.analysis.report.gpus import cores
from gpuhooks.analysis.report.model import GpuReport

_SHADES = 4  # on each side of the median
_PAGE_PX, _CELL_PX, _CHAR_PX, _MARGIN_PX = 1064, 34, 7, 12
_LEAST_ROWS = 8


@dataclass(frozen=True)
class _Quantity:
    title: str
    unit: str
    of: Callable[[GpuReport], float | None]
    least_reach: float  # The deepest shade is at least this far from the median, so noise is pale.


_QUANTITIES = (
    _Quantity("{cores} clock", "MHz", lambda gpu: gpu.sm_clock_mean_mhz, 200),
    _Quantity("Utilisation", "%", lambda gpu: gpu.util_mean_pct, 20),
    _Quantity("Power", "W", lambda gpu: gpu.power_mean_w, 80),
    _Quantity("Peak temperature", "°C", lambda gpu: gpu.temperature_peak_c, 20),
    _Quantity("Peak memory", "GiB", lambda g: g.memory_peak_mib and g.memory_peak_mib / 1024, 16),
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


def heat_maps(gpus: Sequence[GpuReport], marked: Collection[str]) -> list[HeatMap]:
    if len(gpus) < 2:
        return []
    maps = (_heat_map(gpus, marked, quantity) for quantity in _QUANTITIES)
    return [found for found in maps if found]


def _heat_map(
    gpus: Sequence[GpuReport], marked: Collection[str], quantity: _Quantity
) -> HeatMap | None:
    if not (values := known(map(quantity.of, gpus))):
        return None
    median, least_reach = statistics.median(values), quantity.least_reach
    # One idle GPU must not wash out a straggler, so the scale stretches only so far.
    reach = min(3 * least_reach, max(least_reach, *(abs(value - median) for value in values)))
    indices = sorted({gpu.nvml_index for gpu in gpus})
    rows: dict[str, dict[int, Cell]] = {}
    contrast = 0.0
    for gpu in gpus:
        cell = Cell(gpu.place, "-", None, gpu.place in marked)
        if (value := quantity.of(gpu)) is not None:
            off = value - median
            cell.text, cell.shade = f"{value:.0f}", round(_SHADES * max(-1, min(1, off / reach)))
            if cell.marked or not marked:
                contrast = max(contrast, abs(off) / least_reach)
        rows.setdefault(gpu.node, {})[gpu.nvml_index] = cell

    block_px = _MARGIN_PX + _CHAR_PX * max(map(len, rows)) + _CELL_PX * len(indices)
    height = max(_LEAST_ROWS, math.ceil(len(rows) / max(1, _PAGE_PX // block_px)))
    laid = [(node, [cells.get(index) for index in indices]) for node, cells in rows.items()]
    blocks = [laid[at : at + height] for at in range(0, len(laid), height)]
    low, middle, high = (f"{value:,.0f}" for value in (min(values), median, max(values)))
    title = quantity.title.format(cores=cores(gpus))
    return HeatMap(title, quantity.unit, low, middle, high, contrast, indices, blocks)
