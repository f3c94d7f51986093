"""Each user's records that wait for another try at the archive: links in BACKLOG/UID.

One entry in the outbox, UID.backlog, stands for them all and carries their back-off. So the
outbox, which every hook looks at, stays short however many records wait.
"""

from __future__ import annotations

import os
import random

from gpuhooks.node.control.index import Index
from gpuhooks.node.filing import backoff
from gpuhooks.node.filing.sink import BACKLOG
from gpuhooks.system import files
from gpuhooks.system.layout import Layout


def owner_of(record: str) -> str:
    return os.path.basename(os.path.dirname(os.path.dirname(record)))


class Backlog:
    """Only the process that has the archive's lane changes it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @staticmethod
    def owner_of(marker: str) -> str:
        return os.path.basename(marker).removesuffix(BACKLOG)

    def add(self, record: str) -> None:
        owner = owner_of(record)
        # The marker comes first and goes last, so that no crash can hide a backlog.
        Index(self._layout.outbox).add(owner + BACKLOG, self._folder(owner))
        files.make_folder(self._layout.backlog)
        Index(self._folder(owner)).add(".".join(record.split("/")[-2:]), record)

    def move_in(self, entry: str) -> None:
        self.add(os.readlink(entry))
        os.unlink(entry)

    def take_up(self, owner: str) -> list[str]:
        """In a new order each time, so that a record which is too large holds up no other."""
        backoff.note_try(self._marker(owner))
        self.remove_if_empty(owner)
        names = files.names_in(folder := self._folder(owner))
        random.shuffle(names)
        return [f"{folder}/{name}" for name in names]

    def remove_if_empty(self, owner: str) -> None:
        try:
            os.rmdir(self._folder(owner))
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                return
        files.remove(self._marker(owner))

    def _folder(self, owner: str) -> str:
        return f"{self._layout.backlog}/{owner}"

    def _marker(self, owner: str) -> str:
        return f"{self._layout.outbox}/{owner}{BACKLOG}"
