"""The bars, next time, where the time went, the speed and the governor's receipt, as text."""

from __future__ import annotations

from gpuhooks.analysis.report import governor_text, use_text
from gpuhooks.analysis.report.formatting import sparkline, wrapped
from gpuhooks.analysis.report.model import JobReport
from gpuhooks.analysis.report.use_model import NextTime
from gpuhooks.system.text import duration, paint, table, terminal_width

_COLUMNS = 80  # These lines keep to it also in a pipe, as they are often pasted.
_LABEL, _BAR, _FIGURE = 11, 16, 7
_CLOCKS_WIDTH = 48


def _width() -> int:
    return min(_COLUMNS, terminal_width() or _COLUMNS)


def _hanging(head: str, text: str) -> list[str]:
    """On a narrow terminal the text goes below its head."""
    if _width() - len(head) < 32:
        return [head.rstrip(), *wrapped([text], "    ", "    ", _width())]
    return wrapped([text], head, " " * len(head), _width()) or [head.rstrip()]


def _bar(pct: float | None, unicode: bool) -> str:
    if pct is None:
        return " " * _BAR
    full, empty = "█░" if unicode else "#."
    filled = min(_BAR, max(round(pct / 100 * _BAR), pct >= 0.5))
    return full * filled + empty * (_BAR - filled)


def _row(bar: use_text.Bar, unicode: bool) -> list[str]:
    head = f"{bar.label:{_LABEL}}  {_bar(bar.pct, unicode)} {bar.figure:>{_FIGURE}}  "
    return _hanging(head, bar.detail)


def bar_lines(report: JobReport, unicode: bool) -> list[str]:
    bars = use_text.bars(report)
    if report.efficiency.time_limit_s is None:  # The heading has its time.
        bars.pop()
    return [line for bar in bars for line in _row(bar, unicode)]


def next_time_lines(advice: NextTime, title: str = use_text.NEXT_TIME) -> list[str]:
    """A line starts at the margin and its reason is a comment, so that it can be pasted whole."""
    lines = []
    if advice.lines:
        lines = [paint(line, "bold") for line in wrapped([title], width=_width())]
    widest = max((len(found.line) for found in advice.lines), default=0)
    for found in advice.lines:
        whole = f"{found.line:{widest}}  # {found.reason}"
        if len(whole) <= _width():
            lines.append(whole)
        else:
            lines += [found.line, *wrapped([found.reason], "# ", "# ", _width())]
    return lines + wrapped(use_text.next_time_notes(advice), width=_width())


def time_lines(report: JobReport) -> list[str]:
    parts = [
        f"{name} {duration(seconds)} ({pct:.0f} %)".replace(" ", "~")
        for name, seconds, pct in use_text.time_parts(report)
    ]
    lines = _hanging(f"{'GPU time':{_LABEL}}  ", ", ".join(parts)) if parts else []
    return [line.replace("~", " ") for line in lines]  # No line has broken within a part.


def speed_lines(report: JobReport) -> list[str]:
    figures = use_text.speed_figures(report)
    lines = [line for label, text in figures for line in _hanging(f"{label:{_LABEL}}  ", text)]
    for reason in report.speed.reasons:
        lines += [paint(line, "yellow") for line in _hanging(f"{'Slowed':{_LABEL}}  ", reason)]
    return lines


def governor_blocks(report: JobReport, bars: str) -> list[list[str]]:
    if not (its := report.governor):
        return []
    lines = []
    for label, text in governor_text.facts(report, its):
        lines += _hanging(f"{label:{_LABEL}}  ", text)
        if label == "Clocks" and (gpu := governor_text.shown_gpu(report, its.nodes[0])):
            seen, top_mhz = gpu.series.get("sm_clock_mhz", []), gpu.sm_clock_max_mhz or 0
            width = min(_CLOCKS_WIDTH, max(1, _width() - _LABEL - 2))
            if line := sparkline(seen, top_mhz, bars, width):
                lines.append(f"{'Over time':{_LABEL}}  {line}")
    rows, fixed = governor_text.curve_rows(its), governor_text.suggestion(report, its)
    return [
        lines,
        table(rows, right=range(1, 5)) if rows else [],
        next_time_lines(NextTime([fixed]), governor_text.NEXT_TIME) if fixed else [],
    ]
