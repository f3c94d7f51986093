"""Finds a job's records, in the spool or the archive, and groups them into runs."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gpuhooks.analysis.job import Run
from gpuhooks.deadline import Call, Deadline, TimedOut
from gpuhooks.errors import Failure, InputError
from gpuhooks.records import store
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.text import printable

_ANSWER_S = 5.0
_CLOCK_SLACK_S = 600.0
_ARRAY_SEARCH_JOBS = 20_000


@dataclass
class Search:
    roots: Sequence[str]  # the first copy of a record is preferred, so the spool comes first
    warn: Callable[[str], None]
    archive: str | None = None  # which of the roots that is

    def __post_init__(self) -> None:
        self.roots = [root for root in dict.fromkeys(self.roots) if self._answers(root)]

    def _answers(self, root: str) -> bool:
        try:
            return Call(functools.partial(_is_there, root)).result(Deadline(_ANSWER_S), root)
        except TimedOut as error:
            self.warn(f"{error}; its records are left out")
            return False

    def runs_of(self, job: str) -> list[Run]:
        """The job's runs, oldest first: one for each attempt, and each time its id came round."""
        if not re.fullmatch(r"[0-9]+(_[0-9]+)?|run-[0-9-]+", job):
            raise InputError(f"'{printable(job, 80)}' is not a job id such as 4242 or 4242_7")
        array, _, task = job.partition("_")
        if task:
            runs = (run for run in self.recent(None, _ARRAY_SEARCH_JOBS, from_id=int(array)))
            return _own_or_all([run for run in runs if run.array_ids == (array, task)][::-1])
        folders = (path for root in self.roots for path in store.job_folders(root, job))
        return _own_or_all(self._runs(folders))

    def recent(self, uid: int | None, count: int, from_id: int = 0) -> list[Run]:
        """The newest runs of one user, or of all whom the caller may read, newest first."""
        by_job: dict[str, list[tuple[str, str]]] = {}
        for root in self.roots:
            for path in store.job_folders(root, uid=uid):
                job = os.path.basename(path)
                if not from_id or (job.isdecimal() and int(job) >= from_id):
                    by_job.setdefault(job, []).append((_last_start(path), path))
        newest = sorted(by_job.values(), key=max, reverse=True)
        readable = filter(None, (self._runs(path for _, path in found) for found in newest))
        runs = [run for of_job in itertools.islice(readable, count) for run in of_job]
        return sorted(runs, key=lambda run: run.started_at, reverse=True)[:count]

    def _runs(self, job_folders: Iterable[str]) -> list[Run]:
        found: dict[tuple[int, str], tuple[Summary, str]] = {}
        for job_folder in job_folders:
            for folder in store.records_in(job_folder):
                if summary := self._load(folder):
                    key = (summary.uid, os.path.basename(folder))
                    if key not in found or (found[key][0].state == RUNNING != summary.state):
                        found[key] = summary, folder
        runs: list[Run] = []
        for summary, folder in sorted(found.values(), key=lambda pair: pair[0].started_at):
            run = next((run for run in reversed(runs) if _belongs(summary, run)), None)
            if run is None:
                runs.append(run := Run([]))
            run.nodes.append(summary)
            run.folders[summary.node] = folder
        return runs

    def _load(self, folder: str) -> Summary | None:
        if not os.access(os.path.join(folder, store.SUMMARY), os.R_OK):
            return None  # someone else's, or being written
        try:
            summary = store.load(folder)
        except Failure as error:
            self.warn(printable(str(error)))
            return None
        # In the archive users can write their own folders, but must not speak for others.
        owner, job = folder.split("/")[-3:-1]
        theirs = os.lstat(folder).st_uid in (0, summary.uid)
        if not theirs or (str(summary.uid), summary.job_id) != (owner, job):
            self.warn(f"{printable(folder)} is not what its place says, and is left out")
            return None
        return summary


def _is_there(root: str) -> bool:
    """NFS answers stat from its cache when its server is gone, but not statfs."""
    try:
        os.statvfs(root)
    except OSError:
        return False
    return os.path.isdir(root)


def _last_start(job_folder: str) -> str:
    """From the records' names: in the archive a folder's own date is that of the copy."""
    names = map(os.path.basename, store.records_in(job_folder))
    return max((name.partition(".")[2] for name in names), default="")


def _own_or_all(runs: list[Run]) -> list[Run]:
    """Another user can put any job id in their folder, and must not displace the caller's job."""
    own = [run for run in runs if run.nodes[0].uid == os.getuid()]
    return own if own and os.getuid() != 0 else runs


def _belongs(summary: Summary, run: Run) -> bool:
    first = run.nodes[0]
    if (summary.cluster, summary.uid, summary.attempt) != (first.cluster, first.uid, first.attempt):
        return False
    if any(node.node == summary.node for node in run.nodes):
        return False
    if first.node_count == summary.node_count == 1:
        return False
    # Without PrologFlags=Alloc, a node's Prolog comes only with its first step.
    still_on = any(node.state == RUNNING for node in run.nodes)
    return still_on or summary.started_at <= run.started_at + run.duration_s + _CLOCK_SLACK_S
