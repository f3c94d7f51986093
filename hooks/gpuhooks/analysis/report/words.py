"""A report's figures in words, for the terminal and the HTML page alike."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence

from gpuhooks.analysis.report.nodes import natural
from gpuhooks.analysis.report.parts import Report
from gpuhooks.system.text import printable


def joules(value: float | None) -> str:
    if value is None:
        return "unknown"
    for unit, size in (("GJ", 1e9), ("MJ", 1e6), ("kJ", 1e3)):
        if value >= 10 * size:
            return f"{value / size:,.1f} {unit}"
    return f"{value:,.0f} J"


def watt_hours(energy_j: float) -> str:
    if energy_j >= 3.6e10:
        return f"{energy_j / 3.6e9:,.1f} MWh"
    return f"{energy_j / 3600:,.3g} Wh" if energy_j < 3.59e6 else f"{energy_j / 3.6e6:,.1f} kWh"


def local_time(unix_time: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))
    except (OverflowError, OSError, ValueError):
        return "an unknown time"


def outcome(report: Report) -> str:
    if report["refusals"]:
        return "refused"
    if report["running"]:
        return "running"
    if report["ended_by"]:
        return printable(report["ended_by"], 20)
    if number := report["exit_signal"]:
        return next((s.name for s in signal.Signals if s == number), f"signal {number}")
    return "end not seen" if report["exit_code"] is None else f"exit {report['exit_code']}"


def mean_of(rows: Sequence[Report], key: str) -> float | None:
    values = known_values(rows, key)
    return sum(values) / len(values) if values else None


def known_values(rows: Sequence[Report], key: str) -> list[float]:
    return [row[key] for row in rows if row[key] is not None]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def whole(value: float | None) -> str | None:
    return None if value is None else f"{value:,.0f}"


def estimated(gpu: Report) -> bool:
    return bool(gpu["energy_method"] == "integrated" or gpu["energy_scope"] == "share")


def by_number(gpus: Sequence[Report]) -> list[Report]:
    """A report has each node's GPUs in Slurm's order, which need not be NVML's."""
    return sorted(gpus, key=lambda gpu: (natural(gpu["node"]), gpu["nvml_index"]))


def place(gpu: Report) -> str:
    return f"{gpu['node']}:{gpu['nvml_index']}"
