"""Keeps our faults out of the user's program."""

from __future__ import annotations

_MAX_WARNINGS = 20
_warned: set[str] = set()


def warn_once(message: str) -> None:
    """Through `logging`, since the `warnings` module can be told to raise."""
    if message not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(message)
        import logging

        logging.getLogger("gpuhooks").warning("gpuhooks: %s", message)


class Guard:
    """A `with` block whose errors become a warning. Ctrl-C and `sys.exit` pass through."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        warn_once(f"{self._consequence}: {str(error) or type(error).__name__}")
        return True
