"""Finds a job's records, in the spool or the archive, and groups them into runs."""

from __future__ import annotations

import fnmatch
import functools
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence

from gpuhooks.analysis.report.nodes import ended_at, listed
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import arrays, store
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.system.deadline import Call, Deadline, TimedOut
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

_ANSWER_S = 5.0
_CLOCK_SLACK_S = 600.0
_JOB_ID = re.compile(r"[0-9]{1,10}")


class Search:
    def __init__(
        self,
        roots: Sequence[str],
        warn: Callable[[str], None],
        archive: str | None = None,
        *,
        config_is_unusable: bool = False,
    ) -> None:
        """The first copy of a record is preferred, so the spool comes first among `roots`.

        `archive` says which of them is the archive.
        """
        self._places = list(dict.fromkeys(roots))
        self.archive, self._config_is_unusable = archive, config_is_unusable
        self.warn = functools.cache(warn)  # Each warning is given once, however often we look.
        self.look_again()

    def look_again(self) -> None:
        self.roots = [root for root in self._places if self._answers(root)]

    def _answers(self, root: str) -> bool:
        try:
            return Call(functools.partial(_is_there, root)).result(Deadline(_ANSWER_S), root)
        except TimedOut as error:
            self.warn(f"{error}; its records are left out")
            return False

    def runs_of(self, job: str) -> list[Run]:
        """The job's runs, oldest first: one for each attempt, and each time its id came round."""
        if not re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?|run-[0-9-]{1,60}", job):
            raise InputError(f"'{printable(job, 80)}' is not a job id such as 4242 or 4242_7")
        array, _, task = job.partition("_")
        if task:
            return self.elements(array, str(int(task))).get(int(task), [])
        for uid in _whose():
            folders = (path for root in self.roots for path in store.job_folders(root, job, uid))
            if runs := self._runs(folders):
                return runs
        return []

    def no_record(self, job: str | None) -> Failure:
        what = f"of job {job} that you may read" if job else "of any job of yours"
        looked = "".join(f"; looked in {root}" for root in self.roots)
        elsewhere = "" if self.archive else "; with no archive, records stay on the job's nodes"
        if self._config_is_unusable:
            elsewhere = "; any archive is named in the config, which an admin must correct first"
        return Failure(f"no record {what}{looked}{elsewhere}")

    def elements(self, array: str, task: str | None = None) -> dict[int, list[Run]]:
        """The runs of each of an array's elements, by task id. Empty if it is no array."""
        if not _JOB_ID.fullmatch(array):
            return {}
        for uid in _whose():
            found: dict[int, list[Run]] = {}
            for folders in self._element_folders(array, task, uid).values():
                for run in self._runs(folders):
                    its_array, its_task = run.array_ids
                    wanted = its_array == array and task in (None, its_task)
                    if wanted and its_task and _JOB_ID.fullmatch(its_task):
                        found.setdefault(int(its_task), []).append(run)
            if found:
                return {n: sorted(found[n], key=lambda run: run.started_at) for n in sorted(found)}
            if task is None and uid is not None and self._has_job(array, uid):
                break
        return {}

    def _has_job(self, job: str, uid: int) -> bool:
        return any(any(store.job_folders(root, job, uid)) for root in self.roots)

    def _element_folders(
        self, array: str, task: str | None, uid: int | None
    ) -> dict[str, list[str]]:
        jobs: set[tuple[str, str]] = set()
        for root in self.roots:
            for owner in _owners(root) if uid is None else [str(uid)]:
                indexed = arrays.elements(f"{root}/{owner}", array)
                jobs.update((owner, job) for its_task, job in indexed if task in (None, its_task))
        return {f"{o}/{job}": [f"{root}/{o}/{job}" for root in self.roots] for o, job in jobs}

    def recent(
        self, uid: int | None, count: int | None, since: float = 0, name: str | None = None
    ) -> list[Run]:
        """The newest runs of one user, or of all whom the caller may read, newest first."""
        by_job: dict[str, list[tuple[str, str]]] = {}
        for root in self.roots:
            for path in store.job_folders(root, uid=uid):
                by_job.setdefault(os.path.basename(path), []).append((_last_start(path), path))
        earliest = time.strftime("%Y%m%dT%H%M%S", time.gmtime(max(0, since)))
        newest = sorted((f for f in by_job.values() if max(f)[0] >= earliest), key=max)[::-1]

        def wanted(found: list[tuple[str, str]]) -> list[Run]:
            return [
                run
                for run in self._runs(path for _, path in found)
                if run.started_at >= since
                and (name is None or fnmatch.fnmatchcase(run.name or "", name))
            ]

        jobs = itertools.islice(
            filter(None, map(wanted, newest)), count and min(count, len(newest))
        )
        runs = [run for of_job in jobs for run in of_job]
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
            return None  # It is someone else's, or is still being written.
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


def _owners(root: str) -> list[str]:
    return [name for name in map(os.path.basename, store.records_in(root)) if name.isdecimal()]


def _whose() -> list[int | None]:
    """The caller's own first: another user can put any job id in their folder."""
    return [os.getuid(), None] if os.getuid() else [None]


def _belongs(summary: Summary, run: Run) -> bool:
    """`summary` started no earlier than any node of `run`."""
    first = run.nodes[0]
    if (summary.cluster, summary.uid, summary.attempt) != (first.cluster, first.uid, first.attempt):
        return False
    if any(node.node == summary.node for node in run.nodes):
        return False
    # No two jobs have one id at the same time, so this holds for a node that joined later too.
    if any(summary.started_at < ended_at(node) for node in run.nodes):
        return True
    if first.node_count == summary.node_count == 1:
        return False
    if summary.started_at <= max(map(ended_at, run.nodes)) + _CLOCK_SLACK_S:
        return True
    # Without PrologFlags=Alloc, a node's Prolog comes only with its first step.
    return run.running and (not summary.nodelist or first.node in listed([summary]))
