"""Writes rows as `nvidia-smi dmon -o DT` prints them, for scripts that read that."""

from __future__ import annotations

import functools
import time
from typing import BinaryIO

from gpuhooks.analysis.convert.dmon import SIMULATED
from gpuhooks.analysis.convert.table import FROM_DMON, Cell, Table
from gpuhooks.system.errors import InputError

_TO_DMON = {ours: theirs for theirs, ours in FROM_DMON.items()}
_UNITS = {
    "W": "pwr", "C": "gtemp mtemp", "%": "sm mem enc dec jpg ofa pviol", "MHz": "mclk pclk",
    "MB": "fb bar1 ccpm", "bool": "tviol", "errs": "sbecc dbecc pci", "MB/s": "rxpci txpci",
    "GPM:%": "smutil smocc mmaact dram",
}  # fmt: skip
_UNIT_OF = {name: unit for unit, names in _UNITS.items() for name in names.split()}
_STAMPS = {
    "time": ("#Date        Time        ", "#YYYYMMDD    HH:MM:SS    "),
    "time_of_day": ("#Time        ", "#HH:MM:SS    "),
}


def write(table: Table, file: BinaryIO) -> None:
    """`for_dmon` names the time if every row has it, the GPU's number, then the readings."""
    if not table.for_dmon:
        raise InputError("dmon's text has no place for processes: choose another --format")
    wanted = list(table.for_dmon)
    stamp = wanted.pop(0) if wanted[0] in _STAMPS else None
    names = [_TO_DMON.get(name, name) for name in wanted[1:]]
    form = "%4s" + "".join(f" %{max(6, len(name))}s" for name in names) + " \n"
    heads = _STAMPS[stamp] if stamp else ("#", "#")
    units = [_UNIT_OF.get(name, "-") for name in names]
    file.write((heads[0] + form % ("gpu", *names) + heads[1] + form % ("Idx", *units)).encode())

    at = {name: position for position, name in enumerate(table.columns)}
    positions, simulated = [at[name] for name in wanted], False
    for row in table.rows:
        if row[positions[0]] is None:
            raise InputError(
                "dmon's text needs each GPU's index, which this log lacks: choose another --format"
            )
        start = " "
        if stamp:
            when = row[at[stamp]] or 0
            start = f" {when}    " if isinstance(when, str) else _local(int(when))
        file.write((start + form % tuple(_whole(row[n]) for n in positions)).encode())
        simulated |= bool(row[at["simulated"]])
    if simulated:
        file.write(f"{SIMULATED}\n".encode())


@functools.lru_cache(2)
def _local(unix_time: int) -> str:
    return time.strftime(" %Y%m%d    %H:%M:%S    ", time.localtime(unix_time))


def _whole(cell: Cell) -> Cell:
    return "-" if cell is None else round(cell) if isinstance(cell, float) else cell
