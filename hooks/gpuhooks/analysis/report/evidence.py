"""One thing found on one GPU or node, before like findings are put together."""

from __future__ import annotations

from dataclasses import dataclass

from gpuhooks.analysis.report.model import Facts
from gpuhooks.records.gpu_totals import Spent


@dataclass
class Evidence:
    """Those with the same kind and text become one finding, so the text has no measured figure."""

    kind: str
    text: str
    seconds: float | None = None
    joules: float | None = None
    wasted: bool = False  # Its seconds are GPU time that went unused.
    advice: str | None = None  # This replaces the usual advice for its kind.
    facts: Facts | None = None
    harmless: bool = False
    percent: tuple[float, str] | None = None  # a figure, and the words after it


def wasted(kind: str, text: str, spent: Spent, advice: str | None = None) -> Evidence:
    return Evidence(kind, text, spent.seconds, spent.joules or None, wasted=True, advice=advice)


def mib(value: float) -> str:
    return f"{value / 1024:,.1f} GiB" if value >= 1024 else f"{value:,.0f} MiB"


def tenths(part: float) -> str:
    return f"about {max(1, round(10 * part)) * 10} %"


def some_of(names: list[str], between: str = ", ") -> str:
    return between.join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
