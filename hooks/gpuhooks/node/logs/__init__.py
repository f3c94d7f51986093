"""The node's log. Hooks queue their events in /run; all other processes write through structlog."""

from __future__ import annotations

from typing import Any, Protocol

Event = dict[str, Any]


class Log(Protocol):
    """The part of a structlog logger that both kinds have."""

    def bind(self, **context: object) -> Log: ...

    def info(self, event: str, /, **fields: object) -> None: ...

    def warning(self, event: str, /, **fields: object) -> None: ...

    def error(self, event: str, /, **fields: object) -> None:
        """`exc_info`, True or an exception, adds a traceback and makes the event a crash."""
