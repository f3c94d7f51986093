"""How a job's other nodes give their parts to its first, which then writes once for all.

A part is a file in the first node's folder of the shared ledger, where no user can write. The
first node removes it once the database has it. The archive is no way, since users own their
records there.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from gpuhooks.node.filing.sacct.figures import Part
from gpuhooks.records import ledger_folders
from gpuhooks.records.summary import Summary
from gpuhooks.system import files, schema
from gpuhooks.system.deadline import Call, Deadline, TimedOut, any_call_is_unfinished

T = TypeVar("T")
_ANSWER_S = 5.0
_MAX_BYTES = 64 * 2**20


class Handover:
    """Its methods raise OSError or Failure if the shared ledger is no use."""

    def __init__(self, shared: str, first_node: str, summary: Summary) -> None:
        self._shared, self._first_node, self._node = shared, first_node, summary.node
        self._prefix = f"{summary.uid}.{summary.job_id}.{summary.attempt}."
        self._folder: str | None = None

    def give(self, part: Part) -> bool:
        """False until the first node has its folder, which its first record makes."""

        def write() -> bool:
            if folder := self._find():
                files.make_folder(folder, 0o700)
                files.write(self._path(self._node), schema.dumps(part))
            return bool(folder)

        return self._in_time(write)

    def nodes(self) -> list[str]:
        """Those whose parts are there. NFS would answer a look-up of one name from its cache."""
        names = self._in_time(lambda: files.names_in(folder) if (folder := self._find()) else [])
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]

    def read(self, node: str) -> Part | None:
        with contextlib.suppress(FileNotFoundError, schema.Unreadable):  # its node will write it
            return self._in_time(lambda: schema.read(Part, self._path(node), _MAX_BYTES))
        return None

    def remove(self, nodes: Iterable[str]) -> None:
        for path in map(self._path, nodes):
            self._in_time(lambda path=path: files.remove(path))  # type: ignore[misc]

    def _path(self, node: str) -> str:
        return f"{self._folder}/{self._prefix}{node}"

    def _find(self) -> str | None:
        if self._folder is None:
            ledger_folders.wait_for_mount(self._shared)
            for ledger in ledger_folders.ledgers_at(self._shared).trusted:
                os.statvfs(ledger)  # it may be a mount of its own
                if found := ledger_folders.nodes_in(ledger, self._first_node).trusted:
                    self._folder = f"{found[0]}/sacct"
                    break
        return self._folder

    def _in_time(self, work: Callable[[], T]) -> T:
        if any_call_is_unfinished():
            raise TimedOut(f"{self._shared} still hangs")
        return Call(work).result(Deadline(_ANSWER_S), self._shared)
