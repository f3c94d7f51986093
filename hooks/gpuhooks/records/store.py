"""Record folders, in the spool and the archive alike: ROOT/UID/JOB/ATTEMPT.START.NODE/."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterator
from typing import TypeVar

from gpuhooks.records import arrays, energy, places, slurm_facts
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import FORMAT, RUNNING, Summary
from gpuhooks.records.totals import Totals
from gpuhooks.system import files, schema
from gpuhooks.system.data import replace

SUMMARY, TOTALS, EVENTS = "summary.json", "totals.json", "events.jsonl"
ARCHIVED = "archived"  # an empty file: the archive has a verified copy
_MAX_JSON_BYTES = 64 * 2**20
_MAX_GPUS = 256  # on one node
_FEW_PROCESSES = 16
_PROCESSES_IN = {Summary: ("totals", "processes"), Totals: ("processes",)}
_Stored = TypeVar("_Stored", Summary, Totals)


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
    files.write(os.path.join(folder, SUMMARY), _dumps(summary), readers, sync=closed)
    arrays.add(os.path.dirname(os.path.dirname(folder)), summary)


def save_totals(folder: str, totals: Totals, readers: files.Readers) -> None:
    files.write(os.path.join(folder, TOTALS), _dumps(totals), readers)


def _dumps(value: Summary | Totals) -> str:
    """Many processes come last in the file, and a digest of them before that."""
    totals = value if isinstance(value, Totals) else value.totals
    if not totals or len(totals.processes) <= _FEW_PROCESSES:
        return schema.dumps(value)
    from gpuhooks.records.process_digest import digest_of

    totals = replace(totals, process_digest=digest_of(totals))
    value = totals if isinstance(value, Totals) else replace(value, totals=totals)
    return schema.dumps_with_tail(value, *_PROCESSES_IN[type(value)])


def _read(kind: type[_Stored], path: str, each_process: bool) -> _Stored:
    found = schema.read(kind, path, _MAX_JSON_BYTES, () if each_process else _PROCESSES_IN[kind])
    totals = found if isinstance(found, Totals) else found.totals
    if totals and (each_process or totals.processes):
        totals.process_digest = None  # It would not follow a change to the processes.
        if not each_process:
            from gpuhooks.records.process_digest import digest_of

            totals.process_digest, totals.processes = digest_of(totals), {}
    return found


def load_totals(folder: str, *, each_process: bool = True) -> Totals | None:
    """None before the sampler's first save, and if the file is torn."""
    try:
        return _read(Totals, os.path.join(folder, TOTALS), each_process)
    except (FileNotFoundError, schema.Unreadable):
        return None


def load_summary(folder: str, *, each_process: bool = True) -> Summary:
    """Without `each_process` it has only their digest, and must not be saved."""
    path = os.path.join(folder, SUMMARY)
    try:
        summary = _read(Summary, path, each_process)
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


def load(folder: str, *, each_process: bool = True) -> Summary:
    """A record with its totals, which for a running job are those so far."""
    summary = load_summary(folder, each_process=each_process)
    if summary.state == RUNNING:
        energy.add_totals(summary, load_totals(folder, each_process=each_process))
    return summary


def end_of_closed(folder_fd: int) -> float | None:
    """From the first keys of a summary of our own. None if they don't settle it."""
    data = files.read(SUMMARY, _MAX_JSON_BYTES, folder_fd, os.geteuid(), until=b",")
    start, end = (pattern.search(data) for pattern in _start_and_end())
    if start and end and data.startswith(b'{"format":%d,' % FORMAT):
        return float(start[1]) + float(end[1])
    return None


@functools.cache
def _start_and_end() -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Text can't pass for a key, since its quotes are escaped."""
    number = rb"([0-9]{1,12}(?:\.[0-9]+)?)"
    start = rb',"started_at":%s,"started_boot_s":' % number
    return re.compile(start), re.compile(rb',"state":"(?:in)?complete","duration_s":%s,' % number)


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
