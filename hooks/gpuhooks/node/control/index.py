"""Folders of links to the records that still need something done, so that none scans the spool."""

from __future__ import annotations

import contextlib
import os

from gpuhooks.system import files


class Index:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def add(self, name: str, record: str) -> None:
        files.make_folder(os.path.dirname(self._folder), 0o700)
        with contextlib.suppress(FileExistsError):
            os.symlink(record, os.path.join(files.make_folder(self._folder), name))

    def remove(self, name: str) -> None:
        files.remove(os.path.join(self._folder, name))

    def entries(self) -> dict[str, str]:
        found = {}
        for name in files.names_in(self._folder):
            with contextlib.suppress(FileNotFoundError):  # another process has just dealt with it
                found[name] = os.readlink(os.path.join(self._folder, name))
        return found
