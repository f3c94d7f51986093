"""Which jobs are an array's elements: an empty file ROOT/UID/.arrays/ARRAY/TASK.JOB for each.

Slurm gives elements unrelated job ids. The index only says where to look; the record decides.
"""

from __future__ import annotations

import contextlib
import os

from gpuhooks.records.summary import Summary

FOLDER = ".arrays"
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def _is_id(text: str | None) -> bool:
    return text is not None and text.isascii() and text.isdecimal() and len(text) <= 10


def add(owner_folder: str, summary: Summary) -> None:
    """The ids are the job's own word, and the folder may be its user's: no link is followed."""
    if not all(map(_is_id, (summary.array_job_id, summary.array_task_id, summary.job_id))):
        return
    # Without its entry a record is still found by its job id, so this never fails a save.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(owner_folder, _OPEN_FOLDER))
        for name in (FOLDER, str(summary.array_job_id)):
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=fd)
            stack.callback(os.close, fd := os.open(name, _OPEN_FOLDER, dir_fd=fd))
            if os.fstat(fd).st_uid == os.geteuid():
                os.fchmod(fd, 0o755)  # whatever the umask; the owner's folder keeps others out
        entry = f"{summary.array_task_id}.{summary.job_id}"
        os.close(os.open(entry, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=fd))


def elements(owner_folder: str, array: str) -> list[tuple[str, str]]:
    """Each element's task id and job id."""
    try:
        names = os.listdir(f"{owner_folder}/{FOLDER}/{array}")
    except OSError:
        return []
    pairs = (name.partition(".")[::2] for name in names)
    return [(task, job) for task, job in pairs if _is_id(task) and _is_id(job)]


def drop_stale(owner_folder: str) -> None:
    """Remove the entries of jobs whose records are gone."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, top := os.open(f"{owner_folder}/{FOLDER}", _OPEN_FOLDER))
        for array in os.listdir(top):
            with contextlib.suppress(OSError), contextlib.ExitStack() as inner:
                inner.callback(os.close, fd := os.open(array, _OPEN_FOLDER, dir_fd=top))
                for name in os.listdir(fd):
                    job = name.partition(".")[2]
                    if _is_id(job) and not os.path.isdir(f"{owner_folder}/{job}"):
                        os.unlink(name, dir_fd=fd)
                os.rmdir(array, dir_fd=top)
        os.rmdir(f"{owner_folder}/{FOLDER}")
