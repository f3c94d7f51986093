"""Finds the running jobs in the archive. What the caller may see is left to the files' modes.

The admins read each node's snapshot. A user has an empty file, UID/.running/JOB.RECORD, for each
running record, and reads those records.

Ages go by the files' dates, so by the file server's clock: the nodes' clocks may differ.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import time
from collections.abc import Callable, Iterator

from gpuhooks.records import ledger_folders, places, snapshot, store
from gpuhooks.records.snapshot import JobOnNode, Snapshot
from gpuhooks.records.summary import RUNNING
from gpuhooks.records.totals import ROUND_S
from gpuhooks.system import schema
from gpuhooks.system.errors import EXPECTED, Failure
from gpuhooks.system.text import printable

INDEX = ".running"
_SILENT_S = 2 * ROUND_S + 10  # so one write may fail
_FORGOTTEN_S = 3600.0  # A node that is gone for good leaves its files behind.


def index_name(job_id: str, record: str) -> str:
    return f"{job_id}.{record}"


def is_live(job: JobOnNode) -> bool:
    """Otherwise its node has fallen silent, and the job may be long over."""
    return job.age_s <= _SILENT_S + job.interval_s


def snapshot_folders(archive: str) -> list[str]:
    """Those that no user can have made."""
    return ledger_folders.ledgers_at(f"{archive}/{snapshot.FOLDER}").trusted


def clock_of(archive: str) -> Callable[[], float]:
    """The file server's. Whoever may write in a folder may have it dated, which the server does."""
    ahead_s = 0.0
    with contextlib.suppress(OSError):  # it is mounted read-only, and our own clock must do
        os.utime(archive)
        ahead_s = os.stat(archive).st_mtime - time.time()
    return lambda: time.time() + ahead_s


class Reader:
    """It reads a file again only if that has changed. Any call can hang with the archive."""

    def __init__(self, archive: str, warn: Callable[[str], None]) -> None:
        os.statvfs(archive)  # hang here, and not in a look-up, which keeps the folder locked
        self._archive, self._warn, self._now = archive, warn, clock_of(archive)
        self._known: dict[tuple[str, int, int], list[JobOnNode]] = {}

    def jobs(self, everyone: bool) -> list[JobOnNode]:
        """Each job on each node, silent ones too. Ask for `everyone` only for an admin."""
        known, self._known = self._known, {}
        folders = snapshot_folders(self._archive) if everyone else []
        for shut in [folder for folder in folders if not os.access(folder, os.R_OK | os.X_OK)]:
            self._warn(f"you can't read {shut}, so other users' jobs may be missing")
            folders.remove(shut)
        if folders:
            paths, load = _snapshots(folders), self._from_snapshot
        else:
            paths, load = self._indexed(None if everyone else os.getuid()), self._from_record
        found = [job for path in paths for job in self._read(path, load, known)]
        # A node or a user may have moved on to a stand-in, so the newest copy comes last.
        found.sort(key=lambda job: -job.age_s)
        newest = {(job.uid, job.job_id, job.record): job for job in found}.values()
        owners = functools.cache(functools.partial(store.owner_folders, self._archive))
        return [job for job in newest if is_live(job) or not _has_closed(job, owners(job.uid))]

    def _read(
        self,
        path: str,
        load: Callable[[str], list[JobOnNode]],
        known: dict[tuple[str, int, int], list[JobOnNode]],
    ) -> list[JobOnNode]:
        for is_last_try in (False, True):  # over NFS, a file that is replaced fails its readers
            try:
                status = os.lstat(path)
                if (age_s := max(0, self._now() - status.st_mtime)) > _FORGOTTEN_S:
                    return []
                key = path, status.st_ino, status.st_mtime_ns
                jobs = self._known[key] = known[key] if key in known else load(path)
                return [job.older(age_s) for job in jobs]
            except FileNotFoundError:  # it has just ended
                break
            except (Failure, OSError) as error:
                if is_last_try:
                    self._warn(printable(f"{error}; its jobs are left out"))
        return []

    def _from_snapshot(self, path: str) -> list[JobOnNode]:
        # The folder may once have been open to users.
        owner = os.lstat(path).st_uid
        if owner != os.stat(os.path.dirname(path)).st_uid and not places.is_roots(owner):
            raise Failure(f"{path} belongs to uid {owner}")
        return schema.read(Snapshot, path, snapshot.MAX_BYTES).jobs

    def _from_record(self, path: str) -> list[JobOnNode]:
        summary = store.load(folder := os.path.dirname(path), each_process=False)
        if not store.is_in_place(folder, summary):
            raise Failure(f"{folder} is not what its place says")
        if summary.state != RUNNING:
            return []
        if not summary.totals:
            raise Failure(f"{path} is damaged")
        try:
            schema.dumps(job := snapshot.job_on_node(summary, os.path.basename(folder), 0))
        except (ValueError, ArithmeticError):  # its user can edit it
            raise Failure(f"{folder} has figures that can't be") from None
        return [job]

    def _indexed(self, uid: int | None) -> Iterator[str]:
        for owner in store.owner_folders(self._archive, uid):
            for name in _listed(f"{owner}/{INDEX}"):
                folder = "/".join((owner, *name.split(".", 1)))
                if store.TOTALS in _listed(folder):
                    yield f"{folder}/{store.TOTALS}"


def _has_closed(job: JobOnNode, owners: list[str]) -> bool:
    """After a reboot, nothing replaces a node's snapshot until its next job."""
    for folder in (f"{owner}/{job.job_id}/{job.record}" for owner in owners):
        with contextlib.suppress(*EXPECTED):  # it may never have arrived
            # A closed record has no such file. That spares thousands of reads in an outage.
            if places.status_of(f"{folder}/{store.TOTALS}"):
                continue
            if store.load_summary(folder, each_process=False).state != RUNNING:
                return True
    return False


def _snapshots(folders: list[str]) -> Iterator[str]:
    return (f"{folder}/{name}" for folder in folders for name in _listed(folder))


def _listed(folder: str) -> list[str]:
    """Opening a folder also makes NFS look for new files in it, which else takes up to a minute."""
    try:
        return places.listable(folder)
    except OSError as error:
        if error.errno != errno.ESTALE:  # it has just been removed
            raise
        return []
