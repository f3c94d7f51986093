"""Which records have outlived the limits on age and size."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection

from gpuhooks.records import store
from gpuhooks.records.summary import RUNNING
from gpuhooks.system.data import dataclass
from gpuhooks.system.errors import Failure


@dataclass(frozen=True)
class Stored:
    folder: str
    ended_at: float
    size: int
    running: bool
    archived: bool


def stored_in(spool: str, still_open: Collection[str]) -> list[Stored]:
    """Oldest first. A folder in `still_open` is a running job's, even if its summary is torn."""
    found = []
    for job_folder in store.job_folders(spool):
        for folder in store.records_in(job_folder):
            with contextlib.suppress(OSError):
                found.append(_stored(folder, folder in still_open))
    return sorted(found, key=lambda record: record.ended_at)


def _stored(folder: str, is_open: bool) -> Stored:
    with os.scandir(folder) as entries:
        sizes = {entry.name: entry.stat(follow_symlinks=False).st_size for entry in entries}
    try:
        summary = store.load_summary(folder)
        ended_at, running = summary.started_at + (summary.duration_s or 0), summary.state == RUNNING
    except Failure:
        ended_at, running = os.stat(folder).st_mtime, False
    return Stored(
        folder, ended_at, sum(sizes.values()), running or is_open, store.ARCHIVED in sizes
    )


def remove(record: Stored) -> None:
    shutil.rmtree(record.folder)
    with contextlib.suppress(OSError):  # it still has another attempt
        os.rmdir(os.path.dirname(record.folder))
