"""What a run would change: it can be shown, and then carried out in order."""

from __future__ import annotations

import difflib
import errno
import functools
import itertools
import os
import shutil
import signal
import stat
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field

from gpuhooks.admin.conf_edit import marks
from gpuhooks.admin.doctor.access import nearest_existing
from gpuhooks.slurm.conf import MAX_BYTES
from gpuhooks.system import files
from gpuhooks.system.errors import Failure

BACKUP = ".before-gpuhooks"
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Change:
    what: str
    do: Callable[[], object]
    diff: str = ""
    path: str | None = None  # what must be writable


@dataclass
class Plan:
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # to be read before agreeing
    next_steps: list[str] = field(default_factory=list)
    reconfigure: bool = False
    unfinished: bool = False  # the command must be run again

    def write(self, path: str, text: str, mode: int = 0o644, why: str = "") -> None:
        """A file of our own."""
        if read(path) != text or stat.S_IMODE(os.stat(path).st_mode) != mode:
            do = functools.partial(_write, path, text, mode)
            self.changes.append(Change(f"write {path}{why}", do, path=path))

    def remove(self, path: str) -> None:
        if os.path.lexists(path):
            self.changes.append(Change(f"remove {path}", lambda: files.remove(path), path=path))

    def edit(self, path: str, old: str, new: str) -> None:
        """A file of the site's. Its backup is of its last state without our marks."""
        path = os.path.realpath(path)
        backup = path + BACKUP
        if old == new:
            return
        kept = read(backup)
        if kept != old and not marks.has_marks(old):
            keep = functools.partial(_replace, backup, old, like=path)
            self.changes.append(Change(f"keep a backup in {backup}", keep, path=backup))
        do = functools.partial(_edit, path, old, new)
        self.changes.append(Change(f"edit {path}", do, diff(path, old, new), path))
        if kept == new and marks.has_marks(old):
            self.remove(backup)

    def check_writable(self) -> None:
        for path in filter(None, (change.path for change in self.changes)):
            folder = nearest_existing(os.path.dirname(path))
            if os.statvfs(folder).f_flag & os.ST_RDONLY:
                cure = "run this first on a host that can write there"
                raise Failure(f"{folder} is read-only, so nothing was changed: {cure}")
            if not os.access(folder, os.W_OK):
                raise Failure(f"you may not write in {folder}, so nothing was changed")

    def carry_out(self) -> None:
        """Another run does what is left. A signal waits for the files, which belong together."""
        os.umask(0o022)
        for is_file, changes in itertools.groupby(self.changes, lambda change: bool(change.path)):
            before = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING if is_file else ())
            try:
                for change in changes:
                    change.do()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)


def read(path: str) -> str | None:
    try:
        return files.read(os.path.realpath(path), MAX_BYTES).decode(errors="surrogateescape")
    except (FileNotFoundError, NotADirectoryError):
        return None


def diff(path: str, old: str, new: str) -> str:
    lines = difflib.unified_diff(marks.split(old), marks.split(new), path, path, n=1)
    return "".join(line if line.endswith("\n") else f"{line}\n" for line in lines)


def _write(path: str, text: str, mode: int) -> None:
    files.make_folder(os.path.dirname(path))
    _replace(path, text, mode=mode)


def _edit(path: str, old: str, new: str) -> None:
    now = read(path)
    if now == new:  # another node shares the file, and was quicker
        return
    if now != old:
        raise Failure(f"{path} has changed meanwhile, and was left alone: run this again")
    if os.stat(path).st_nlink == 1:
        try:
            _replace(path, new, like=path)
        except OSError as error:
            if error.errno != errno.EBUSY:  # the file itself is mounted, as in a container
                raise
        else:
            return
    with open(path, "r+b") as file:
        file.write(new.encode(errors="surrogateescape"))
        file.truncate()


def _replace(path: str, text: str, mode: int = 0o644, like: str | None = None) -> None:
    """Under a name of its own, since other nodes may be writing the same file."""
    fd, temporary = tempfile.mkstemp(prefix=".gpuhooks-", dir=os.path.dirname(path))
    try:
        with open(fd, "wb") as file:
            os.fchmod(fd, mode)
            if like:
                os.fchown(fd, os.stat(like).st_uid, os.stat(like).st_gid)
                shutil.copystat(like, temporary)  # with its ACL and its SELinux label
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(fd)
        os.rename(temporary, path)
    finally:
        files.remove(temporary)
