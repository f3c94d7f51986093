"""FOLDER/NODE.log: a JSON object on each line."""

from __future__ import annotations

import os

from gpuhooks.node.logs import Event
from gpuhooks.system import files
from gpuhooks.system.deadline import Call, Deadline

FORMAT = 1
_PATIENCE_S = 5.0


def context_of(node: str, hook: str) -> Event:
    """The keys that every line has after `time`, `level` and `event`."""
    return {"job": None, "gpu": None, "format": FORMAT, "node": node, "hook": hook}


class LogFile:
    """It never raises and never waits long, since putting a GPU back must not depend on a disk."""

    def __init__(self, folder: str, node: str) -> None:
        self._folder, self._path = folder, os.path.join(folder, f"{node}.log")
        self._stalled = False

    def append(self, lines: str) -> None:
        def write() -> None:
            files.make_folder(self._folder)
            files.append(self._path, lines)

        self._stalled = not Call(write).done(Deadline(0.01 if self._stalled else _PATIENCE_S))
