"""Text for terminals and logs, in which text from jobs stays text."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # the task hooks import this module, and typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Sequence

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}
_GAP = "  "
_LONGEST = 2000
_LEAST_CUT = 25  # keeps a time stamp whole, both ends of a UUID, and a closing "(simulated)"


def printable(text: str, limit: int = _LONGEST) -> str:
    """Return one harmless line: control characters and undecodable bytes become escapes."""
    if not (line := text[:limit]).isprintable():
        line = "".join(char if char.isprintable() else _escape(char) for char in line)
    return line + "..." if len(text) > limit else line


def _escape(char: str) -> str:
    code = ord(char)
    if 0xDC80 <= code <= 0xDCFF:  # a byte that os.fsdecode could not decode
        code -= 0xDC00
    return f"\\x{code:02x}" if code <= 0xFF else ascii(char)[1:-1]


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def terminal_width() -> int | None:
    """None unless standard output is a terminal."""
    try:
        columns = os.get_terminal_size(sys.stdout.fileno()).columns
    except (AttributeError, OSError, ValueError):
        return None
    named = os.environ.get("COLUMNS", "")
    return (int(named) if named.isdecimal() else 0) or columns or 80


def paint(text: str, style: str) -> str:
    """Colour text for standard output, if that is a terminal. Call it after `printable`."""
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not terminal_width():
        return text
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def table(rows: Sequence[Sequence[object]], right: Sequence[int] = ()) -> list[str]:
    """Align columns, those in `right` to the right. None is shown as a dash.

    On a terminal that is too narrow, long text loses its middle. If that is not enough, the table
    goes on below, with its first column again. Columns in `right` are never cut.
    """
    columns = [_printable_all(column) for column in zip(*rows)]
    widths = [max(map(len if "".join(its).isascii() else _width, its)) for its in columns]
    room = terminal_width() or sys.maxsize
    least = [width if at in right else min(width, _LEAST_CUT) for at, width in enumerate(widths)]
    lines: list[str] = []
    for block in _blocks(least, room):
        shown = {at: widths[at] for at in block}
        for _ in range(sum(shown.values()) + len(_GAP) * (len(block) - 1) - room):
            if spare := [at for at in block if shown[at] > least[at]]:
                shown[max(spare, key=shown.__getitem__)] -= 1
        lines += [""] * bool(lines)
        fitted = [_fit_all(columns[at], shown[at], at in right) for at in block]
        lines += [_GAP.join(row).rstrip() for row in zip(*fitted)]
    return lines


def _blocks(widths: Sequence[int], room: int) -> list[list[int]]:
    blocks = [[0]] if widths else []
    for at in range(1, len(widths)):
        used = sum(widths[column] + len(_GAP) for column in blocks[-1])
        if used + widths[at] > room and blocks[-1] != [0]:
            blocks.append([0])
        blocks[-1].append(at)
    return blocks


def _printable_all(column: Sequence[object]) -> list[str]:
    cells = ["-" if cell is None else str(cell) for cell in column]
    is_harmless = "".join(cells).isprintable() and max(map(len, cells)) <= _LONGEST
    return cells if is_harmless else list(map(printable, cells))


def _fit_all(cells: list[str], width: int, right: bool) -> list[str]:
    pad = str.rjust if right else str.ljust
    return [
        pad(cell, width) if cell.isascii() and len(cell) <= width else _fit(cell, width, right)
        for cell in cells
    ]


def _fit(cell: str, width: int, right: bool) -> str:
    if _width(cell) > width:
        keep = (width - 3) // 2
        while _width(cell[:keep] + cell[len(cell) - keep :]) > width - 3:
            keep -= 1
        cell = f"{cell[:keep]}...{cell[len(cell) - keep :]}"
    padding = " " * (width - _width(cell))
    return padding + cell if right else cell + padding


def _width(text: str) -> int:
    """In a terminal's cells, of which a Chinese character takes two and an accent none."""
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)
