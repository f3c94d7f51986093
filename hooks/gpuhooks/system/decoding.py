"""The one place where the bytes of a user's file become text.

A file is UTF-8 unless it begins with a byte order mark, as those that Excel and PowerShell save do.
"""

from __future__ import annotations

import io
import json

# Given more than the mark, the library would also guess from NUL bytes. A crash or logrotate's
# copytruncate leaves those at the start of a UTF-8 file.
_MARK_BYTES = 3


def decode(data: bytes, errors: str = "replace") -> str:
    """`errors` says what becomes of bytes that are not text, as it does for `bytes.decode`."""
    return data.decode(_encoding(data), errors)


def as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """For a file that is too large to hold, or a pipe."""
    return io.TextIOWrapper(file, _encoding(file.peek(_MARK_BYTES)), "replace")


def _encoding(start: bytes) -> str:
    return json.detect_encoding(start[:_MARK_BYTES])
