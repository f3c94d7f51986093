"""The filing step's log. Most filings have nothing to say, and structlog is half their start."""

from __future__ import annotations

from gpuhooks.node.filing.request import ROLE
from gpuhooks.node.logs import Log
from gpuhooks.system.layout import Layout


class FilingLog:
    def __init__(self, layout: Layout, folder: str) -> None:
        self._layout, self._folder = layout, folder
        self._logger: Log | None = None

    def _loaded(self) -> Log:
        from gpuhooks.node.logs import structured

        if self._logger is None:
            self._logger = structured.logger(self._layout, self._folder, ROLE)
        return self._logger

    def bind(self, **context: object) -> Log:
        return self._loaded().bind(**context)

    def info(self, event: str, /, **fields: object) -> None:
        self._loaded().info(event, **fields)

    def warning(self, event: str, /, **fields: object) -> None:
        self._loaded().warning(event, **fields)

    def error(self, event: str, /, **fields: object) -> None:
        self._loaded().error(event, **fields)
