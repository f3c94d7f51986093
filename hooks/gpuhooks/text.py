"""Keeps text from jobs as text."""

from __future__ import annotations


def printable(text: str, limit: int = 2000) -> str:
    """Return one harmless line: control characters and undecodable bytes become escapes."""
    line = "".join(char if char.isprintable() else _escape(char) for char in text[:limit])
    return line + "..." if len(text) > limit else line


def _escape(char: str) -> str:
    code = ord(char)
    if 0xDC80 <= code <= 0xDCFF:  # a byte that os.fsdecode could not decode
        code -= 0xDC00
    return f"\\x{code:02x}" if code <= 0xFF else ascii(char)[1:-1]
