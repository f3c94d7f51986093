"""Record folders, in the spool and the archive alike: ROOT/UID/JOB/ATTEMPT.START.NODE/."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from gpuhooks.records import arrays, energy, places, slurm_facts
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.records.totals import Totals
from gpuhooks.system import files, schema

SUMMARY, TOTALS, EVENTS = "summary.json", "totals.json", "events.jsonl"
ARCHIVED = "archived"  # an empty file: the archive has a verified copy
_MAX_JSON_BYTES = 64 * 2**20
_MAX_GPUS = 256  # on one node


def folder_for(spool: str, summary: Summary) -> str:
    """The start time keeps apart the records of a job id that came round again."""
    start = time.strftime("%Y%m%dT%H%M%S", time.gmtime(summary.started_at))
    name = f"{summary.attempt}.{start}{int(summary.started_at % 1 * 1000):03}Z.{summary.node}"
    return os.path.join(spool, str(summary.uid), summary.job_id, name)


def save(folder: str, summary: Summary, readers: files.Readers) -> None:
    if not os.path.isdir(folder):
        owners = os.path.dirname(os.path.dirname(folder))
        files.make_folder(os.path.dirname(owners))
        files.grant(files.make_folder(owners, 0o700), readers.of_folder(owners))
        files.make_folder(folder)
    # A busy disk can take seconds over a sync, which a job's start must not wait for.
    closed = summary.state != RUNNING
    files.write(os.path.join(folder, SUMMARY), schema.dumps(summary), readers, sync=closed)
    arrays.add(os.path.dirname(os.path.dirname(folder)), summary)


def save_totals(folder: str, totals: Totals, readers: files.Readers) -> None:
    files.write(os.path.join(folder, TOTALS), schema.dumps(totals), readers)


def load_totals(folder: str) -> Totals | None:
    """None before the sampler's first save, and if the file is torn."""
    try:
        return schema.read(Totals, os.path.join(folder, TOTALS), _MAX_JSON_BYTES)
    except (FileNotFoundError, schema.Unreadable):
        return None


def load_summary(folder: str) -> Summary:
    path = os.path.join(folder, SUMMARY)
    try:
        summary = schema.read(Summary, path, _MAX_JSON_BYTES)
    except FileNotFoundError as error:
        raise schema.unreadable(path, error) from None
    if max(len(summary.gpus), len(summary.totals.gpus) if summary.totals else 0) > _MAX_GPUS:
        raise schema.Unreadable(f"{path} has more than the limit of {_MAX_GPUS} GPUs")
    add_slurm_facts(folder, summary)
    return summary


def add_slurm_facts(folder: str, summary: Summary) -> None:
    """Until Slurm has answered, and if the file is torn, the summary stays as it is."""
    with contextlib.suppress(FileNotFoundError, schema.Unreadable):
        summary.learn(schema.read(SlurmFacts, os.path.join(folder, slurm_facts.FILE), 2**20))


def load(folder: str) -> Summary:
    """A record with its totals, which for a running job are those so far."""
    summary = load_summary(folder)
    if summary.state == RUNNING:
        energy.add_totals(summary, load_totals(folder))
    return summary


def owner_folders(root: str, uid: int | None = None) -> list[str]:
    """The folders of one user, or of all, without any that another user has made."""
    names = places.listable(root) if uid is None else places.names_for(str(uid), root)
    found = []
    for name in names:
        owner, path = uid_of(name), f"{root}/{name}"
        status = None if owner is None else places.status_of(path)
        if status and owner is not None and _may_speak_for(owner, status.st_uid):
            found.append(path)
    return found


def uid_of(owner_folder: str) -> int | None:
    name = places.stands_for(os.path.basename(owner_folder))
    return int(name) if name.isascii() and name.isdecimal() else None


def is_in_place(folder: str, summary: Summary) -> bool:
    """In the archive users can write their own folders, but must not speak for others."""
    owner, job = folder.split("/")[-3:-1]
    status = places.status_of(folder)
    is_theirs = status is not None and _may_speak_for(summary.uid, status.st_uid)
    return is_theirs and (summary.uid, summary.job_id) == (uid_of(owner), job)


def _may_speak_for(uid: int, owner: int) -> bool:
    return owner == 0 or places.was_made_by(uid, owner)


def job_folders(root: str, job_id: str | None = None, uid: int | None = None) -> Iterator[str]:
    """The folder of each job that the caller may list."""
    for owner in owner_folders(root, uid):
        for job in places.listable(owner) if job_id is None else [job_id]:
            if os.path.isdir(path := f"{owner}/{job}"):
                yield path


def records_in(job_folder: str) -> list[str]:
    return [f"{job_folder}/{name}" for name in places.listable(job_folder)]
