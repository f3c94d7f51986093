"""Text for terminals and logs, in which text from jobs stays text."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str, limit: int = 2000) -> str:
    """Return one harmless line: control characters and undecodable bytes become escapes."""
    line = "".join(char if char.isprintable() else _escape(char) for char in text[:limit])
    return line + "..." if len(text) > limit else line


def _escape(char: str) -> str:
    code = ord(char)
    if 0xDC80 <= code <= 0xDCFF:  # a byte that os.fsdecode could not decode
        code -= 0xDC00
    return f"\\x{code:02x}" if code <= 0xFF else ascii(char)[1:-1]


def table(rows: Sequence[Sequence[object]], right: Sequence[int] = ()) -> list[str]:
    """Align columns, those in `right` to the right. None is shown as a dash."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return [
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at])
            for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]
