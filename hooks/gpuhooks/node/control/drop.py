"""The one folder that a job can write and root reads. Nothing in it is trusted.

The job can make any call on it fail, at any moment. So an OSError here is routine, and is ignored.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator

from gpuhooks.system import files
from gpuhooks.system.layout import TASK_CRASH
from gpuhooks.system.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuhooks.node.control.claims import Claim

MARK_PREFIX = "mark."  # a file with one mark, which is all that version 0.3 writes or takes
INBOX, TAKEN = "marks", "marks.taken"  # every rank appends its marks to the first
INBOX_BYTES = 2**20  # Beyond this no phase is started. Those that are open may still be stopped.
REFRESH = "refresh"  # asks the sampler to save the totals now, and is gone when it has
MAX_FILES, MAX_FILE_BYTES = 128, 4096
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def create(path: str, uid: int) -> None:
    files.make_folder(path, 0o700)
    os.chown(path, uid, -1)


@contextlib.contextmanager
def _opened(path: str, dir_fd: int | None = None) -> Iterator[int]:
    fd = os.open(path, _FOLDER, dir_fd=dir_fd)
    try:
        yield fd
    finally:
        os.close(fd)


def task_crash(path: str, uid: int) -> str | None:
    """What a task hook that met a bug has left. It is the job's own word, like all else here."""
    with contextlib.suppress(OSError), _opened(path) as fd:
        return printable(os.fsdecode(files.read(TASK_CRASH, MAX_FILE_BYTES, fd, owner=uid)), 4096)
    return None


def has_marks(path: str) -> bool:
    with contextlib.suppress(OSError), _opened(path) as fd:
        return any(entry.name.startswith((MARK_PREFIX, INBOX)) for entry in _some_entries(fd))
    return False


def collect_marks(path: str, claim: Claim, started_boot_s: float) -> None:
    """Move the job's marks into its record. Those that find no room there stay for the next try."""
    with contextlib.suppress(OSError), _opened(path) as fd:
        names = {entry.name for entry in _some_entries(fd)}
        taken = [name for name in names if name.startswith(MARK_PREFIX) or name == TAKEN]
        _collect(fd, taken, claim, started_boot_s)
        # A writer whose file was renamed before it had finished writes its line again.
        os.rename(INBOX, TAKEN, src_dir_fd=fd, dst_dir_fd=fd)
        _collect(fd, [TAKEN], claim, started_boot_s)


def _collect(fd: int, names: list[str], claim: Claim, started_boot_s: float) -> None:
    if not names:
        return
    from gpuhooks.node.control import job_marks

    lines, some_lost = [], False
    for name in names:
        with contextlib.suppress(OSError):
            data = files.read(name, _limit(name), fd, owner=claim.job.uid)
            lines += data.splitlines() if name == TAKEN else [data]
            some_lost |= len(data) >= INBOX_BYTES
    job_marks.keep(lines, claim, started_boot_s, some_lost=some_lost)
    for name in names:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=fd)


def _limit(name: str) -> int:
    return 2 * INBOX_BYTES if name in (INBOX, TAKEN) else MAX_FILE_BYTES


def sweep(path: str, keep: int = MAX_FILES) -> bool:
    """Remove all but `keep` small files, with bounded work. Return whether that is achieved."""
    with contextlib.suppress(OSError), _opened(path) as fd:
        for _ in range(20):
            if not _sweep_once(fd, keep):
                return True
    return not os.path.lexists(path)


def _sweep_once(fd: int, keep: int) -> bool:
    found_any = False
    for entry in _some_entries(fd):
        with contextlib.suppress(FileNotFoundError):
            status = entry.stat(follow_symlinks=False)
            if keep and stat.S_ISREG(status.st_mode) and status.st_size <= _limit(entry.name):
                keep -= 1
                continue
            found_any = True
            if stat.S_ISDIR(status.st_mode):
                _unnest(fd, entry.name)
            else:
                os.unlink(entry.name, dir_fd=fd)
    return found_any


def _unnest(fd: int, name: str) -> None:
    """Take a tree apart from the top: it may be too deep for shutil.rmtree's recursion."""
    for _ in range(100):
        moved = []
        with _opened(name, fd) as inner:
            for entry in _some_entries(inner):
                moved.append(os.urandom(8).hex())
                os.rename(entry.name, moved[-1], src_dir_fd=inner, dst_dir_fd=fd)
        with contextlib.suppress(OSError):
            os.rmdir(name, dir_fd=fd)
        if len(moved) != 1 or not stat.S_ISDIR(os.lstat(moved[0], dir_fd=fd).st_mode):
            return
        name = moved[0]


def _some_entries(fd: int) -> list[os.DirEntry[str]]:
    with os.scandir(fd) as entries:
        return list(itertools.islice(entries, 8 * MAX_FILES))


def remove(path: str) -> None:
    """Take the folder from its user and remove it. What is left goes at the next attempt."""
    with contextlib.suppress(OSError):
        os.chown(path, os.geteuid(), -1)
        os.chmod(path, 0o700)
        if sweep(path, keep=0):
            os.rmdir(path)
