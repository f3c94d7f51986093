"""What a CSV of `sweep report` says of itself, so that nothing is guessed when it is read back."""

from __future__ import annotations

from gpuhooks.records.sweep import UNITS
from gpuhooks.study.sweep.cells import Row
from gpuhooks.study.sweep.measurement import Measurement
from gpuhooks.system.errors import InputError


def columns(header: list[str]) -> dict[str, str]:
    names = {"time": "time_s", "energy": "energy_j", "memclock": "mem_clock_mhz"}
    return {role: name for role, name in names.items() if name in header}


def experiments(header: list[str], rows: list[Row]) -> list[int]:
    """The columns ahead of the setting, and the source if sweeps were overlaid."""
    by = list(range(next((at for at, name in enumerate(header) if name in UNITS), 0)))
    if "source" in header and len({row[header.index("source")] for _, row in rows}) > 1:
        by.append(header.index("source"))
    return by


def complete(
    runs: list[Measurement], header: list[str], rows: list[Row], node_watts: float
) -> None:
    for run, (_, row) in zip(runs, rows):
        named = dict(zip(header, row))
        run.gpu_models = [name for name in named.get("gpu_model", "").split("; ") if name]
        if not named.get("option_node_watts", "").strip("0.,"):
            run.energy_covers = sorted({"board", "module"} & {*named.get("covers", "").split()})
        elif node_watts:
            raise InputError("its energy has the node's in it already: leave out --node-watts")
