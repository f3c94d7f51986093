"""Rows on their way out of `export` and `import`, whatever they came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Union

Cell = Union[str, int, float, None]
Part = Union[Sequence[Cell], bytes]  # one row, or many as lines of CSV
TEXT, INTEGER, REAL = "TEXT", "INTEGER", "REAL"

# Our name for each of dmon's columns that a record has too, in dmon's order.
FROM_DMON = {
    "pwr": "power_w", "gtemp": "gpu_temp_c", "mtemp": "mem_temp_c", "sm": "util_pct",
    "mem": "mem_util_pct", "enc": "enc_pct", "dec": "dec_pct", "jpg": "jpg_pct", "ofa": "ofa_pct",
    "mclk": "mem_clock_mhz", "pclk": "sm_clock_mhz", "fb": "memory_used_mib",
    "smutil": "sm_active_pct", "mmaact": "tensor_active_pct", "dram": "dram_active_pct",
}  # fmt: skip


@dataclass
class Table:
    name: str  # samples | processes, or a sweep's runs | phases | metrics
    columns: dict[str, str]  # each one's type
    rows: Iterable[Sequence[Cell]]  # to be read once; None is unknown
    for_dmon: list[str] = field(default_factory=list)  # the columns that dmon's text is to have
    # If the rows are no time series, the columns that tell one run from another.
    run_keys: tuple[str, ...] = ()
    # In place of `rows`, for a writer that takes CSV. It is told `is_final`, as csv_text.py is.
    in_bulk: Callable[[bool], Iterable[Part]] | None = None
