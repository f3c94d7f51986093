"""Writes a node's snapshot, only ever into a folder that is root's and closed to users."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from gpuhooks.node.filing import access
from gpuhooks.node.site import Site
from gpuhooks.records import places, running, snapshot
from gpuhooks.records.snapshot import Snapshot
from gpuhooks.system import files, schema

_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class SnapshotFile:
    def __init__(self, archive: str, node: str) -> None:
        self.archive, self._node = archive, node
        self._name: str | None = None
        # It stays open, since a user could take its name if it were removed.
        self._folder: int | None = None
        self._readers: files.Readers | None = None

    def write(self, new: Snapshot, site: Site) -> None:
        # Several clusters may share an archive, and have nodes of the same name.
        cluster = next((job.cluster for job in new.jobs if job.cluster), None)
        name = f"{self._node}@{cluster or ''}.json".replace("/", "_")
        if name != self._name:
            self.remove()
        readers, text = site.readers(os.geteuid()), schema.dumps(new)
        if self._folder is not None:
            with contextlib.suppress(OSError):  # it may have been removed, and is looked for anew
                if readers != self._readers or os.fstat(self._folder).st_mode & 0o027:
                    access.open_to_admins(self._folder, readers)
                _replace(self._folder, name, text)
                self._name, self._readers = name, readers
                return
            os.close(self._folder)
        self._folder = self._name = None
        self._folder = self._write_anywhere(name, text, readers)
        self._name, self._readers = name, readers

    def remove(self) -> None:
        if self._name:
            name, self._name = self._name, None
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self._folder)

    def _write_anywhere(self, name: str, text: str, readers: files.Readers) -> int:
        os.statvfs(self.archive)  # hang here, and not in a mkdir, which would keep it locked
        refusals = []
        for path in self._folders():
            with contextlib.ExitStack() as undo:
                try:
                    undo.callback(os.close, folder := os.open(path, _OPEN_FOLDER))
                    access.open_to_admins(folder, readers)
                    _replace(folder, name, text)
                except (PermissionError, NotADirectoryError) as error:
                    refusals.append(error)  # the server's root made it, and ours is squashed
                else:
                    undo.pop_all()
                    return folder
        raise refusals[0]

    def _folders(self) -> Iterator[str]:
        """The trusted ones, and after them one new one."""
        yield from (known := running.snapshot_folders(self.archive))
        made = f"{self.archive}/{snapshot.FOLDER}"
        try:
            os.mkdir(made, 0o700)
        except FileExistsError:
            if made not in known and made in running.snapshot_folders(self.archive):
                yield made  # another node has just made it
                return
            os.mkdir(made := places.new_stand_in(made), 0o700)
        if made not in running.snapshot_folders(self.archive):
            owner = os.lstat(made).st_uid
            os.rmdir(made)
            raise PermissionError(f"{made} can't be trusted: root's files go to uid {owner} there")
        yield made


def _replace(folder: int, name: str, text: str) -> None:
    new = f".{name}"
    with contextlib.suppress(FileNotFoundError):  # a node that died in mid-write left it
        os.unlink(new, dir_fd=folder)
    with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), "w") as out:
        out.write(text)
    os.rename(new, name, src_dir_fd=folder, dst_dir_fd=folder)
