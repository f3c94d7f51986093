"""Finds a job's records, in the spool or the archive, and groups them into runs."""

from __future__ import annotations

import fnmatch
import functools
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from gpuhooks.analysis.report import identity
from gpuhooks.analysis.report.identity import Submission
from gpuhooks.analysis.report.nodes import ended_at, listed
from gpuhooks.analysis.report.run import Run
from gpuhooks.records import arrays, store
from gpuhooks.records.admin_comment import JobFigures
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.system.deadline import Call, Deadline, TimedOut
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

_ANSWER_S = 5.0
_CLOCK_SLACK_S = 600.0
_JOB_ID = re.compile(r"[0-9]{1,10}")
_Listing = list[tuple["int | None", str, "str | None"]]


class Slurm(Protocol):
    """For what the records lack. Where it can't be asked, it says nothing."""

    cluster: str | None  # In lower case.

    def complete(self, runs: Sequence[Sequence[Summary]]) -> set[str]:
        """Add the facts that these runs lack. Return the ids of the jobs still completing."""

    def would_ask(self, nodes: Sequence[Summary]) -> bool:
        """Whether `complete` has a question about this run."""

    def listing(self, job_id: str) -> _Listing:
        """The uid, id and array task id of the job that last had this id, or of each element."""

    def has_later_job(self, job_id: str, since: float) -> bool: ...

    def accounted(self, job: str | None) -> list[tuple[Summary, JobFigures]]:
        """The summaries in sacct of a job, of an array's elements, or of the caller's latest."""


class Listed(Protocol):
    @property
    def started_at(self) -> float: ...

    @property
    def name(self) -> str | None: ...


_Listed = TypeVar("_Listed", bound=Listed)


class Search:
    def __init__(
        self,
        roots: Sequence[str],
        warn: Callable[[str], None],
        archive: str | None = None,
        *,
        config_is_unusable: bool = False,
        slurm: Slurm | None = None,
    ) -> None:
        """The first copy of a record is preferred, so the spool comes first among `roots`.

        `archive` says which of them is the archive.
        """
        self._slurm, self.cluster = slurm, slurm.cluster if slurm else None
        self._places = list(dict.fromkeys(roots))
        self.archive, self._config_is_unusable = archive, config_is_unusable
        self.warn = functools.cache(warn)  # Each warning is given once, however often we look.
        self.each_process = True  # Whoever shows only their groups can spare reading them.
        self.look_again()

    def look_again(self) -> None:
        self.roots = [root for root in self._places if self._answers(root)]

    def _answers(self, root: str) -> bool:
        try:
            return Call(functools.partial(_is_there, root)).result(Deadline(_ANSWER_S), root)
        except TimedOut as error:
            self.warn(f"{error}; its records are left out")
            return False

    def submissions(self, job: str, *, with_elements: bool = True) -> list[Submission]:
        """The jobs and arrays that have had this id. The last is the one that it now means."""
        if component := re.fullmatch(r"([0-9]{1,9})\+([0-9]{1,3})", job):
            leader, offset = map(int, component.groups())
            found = self.submissions(str(leader + offset), with_elements=False)
            return [each for each in found if _is_component(each.runs[-1], leader)]
        if not re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?|run-[0-9-]{1,60}", job):
            raise InputError(f"'{printable(job, 80)}' is not a job id such as 4242 or 4242_7")
        number, _, task = job.partition("_")
        task = task and str(int(task))
        listing = functools.cache(lambda: self._slurm.listing(number) if self._slurm else [])
        for uid in _whose():
            if found := self._submissions(number, task, uid, listing, with_elements):
                # Any user can put any id into their own folder of the archive.
                owners = listing() if len({each.uid for each in found}) > 1 else []
                return identity.ranked(found, self.cluster, owners[0][0] if owners else None)
        return []

    def _submissions(
        self,
        number: str,
        task: str,
        uid: int | None,
        listing: Callable[[], _Listing],
        with_elements: bool,
    ) -> list[Submission]:
        folders = [path for root in self.roots for path in store.job_folders(root, number, uid)]
        runs = [] if task else self._completed(self.runs_in(folders))
        if not (_JOB_ID.fullmatch(number) and (task or with_elements)):
            return identity.jobs_among(runs)
        plain = [run for run in runs if run.array_ids[0] != number]
        jobs = self._indexed(number, task, uid)
        # An element is in the index only once its first node has had Slurm's answer.
        is_array = jobs or len(plain) < len(runs) or not runs
        listed = listing() if is_array and not (task and jobs) else []
        jobs.update(
            (owner, job)
            for owner, job, its_task in listed
            if its_task and task in ("", its_task) and uid in (None, owner)
        )
        folders_of = functools.cache(self._owner_folders)
        elements = [run for run in runs if run.array_ids[0] == number]
        elements += self._completed([
            run
            for owner, job in jobs
            if task or job != number
            for run in self.runs_in(f"{folder}/{job}" for folder in folders_of(owner))
        ])  # fmt: skip
        elements = [run for run in elements if _is_element(run, number, task)]
        if task:
            return identity.jobs_among(elements)
        found = identity.ranked(identity.arrays_among(elements), self.cluster, None)
        if found and listed and found[-1].uid == listed[0][0]:
            found[-1].runs[0].array_size = len({its for _, _, its in listed if its})
        return [*identity.jobs_among(plain), *found]

    def runs_of(self, job: str) -> list[Run]:
        """One for each attempt of each job with this id. The last is the one that it now means."""
        return own_runs(self.submissions(job, with_elements=False), job)

    def has_come_round(self, job: str, last: Submission) -> bool:
        """Whether Slurm has given the id to a newer job than `last`."""
        first = last.runs[0]
        since = first.slurm.submitted_at if first.slurm and not first.attempt else None
        since_s = since or first.started_at + _CLOCK_SLACK_S
        return bool(self._slurm and self._slurm.has_later_job(job.partition("_")[0], since_s))

    def accounted(self, job: str | None) -> list[tuple[Summary, JobFigures]]:
        """For a job that has no record here."""
        if not self._slurm or (job or "").startswith("run-"):
            return []
        found = self._slurm.accounted(job and re.sub(r"(?<![0-9])0+(?=[0-9])", "", job))
        if found and (first := found[0][0]).slurm and job and job == first.array_job_id:
            first.slurm.array_size = len({task for _, _, task in self._slurm.listing(job) if task})
        return found

    def _completed(self, runs: list[Run]) -> list[Run]:
        completing = self._slurm.complete([run.nodes for run in runs]) if self._slurm else ()
        for run in runs:
            run.is_completing = run.job_id in completing
        return runs

    def is_settled(self, run: Run) -> bool:
        """Whether it has ended, and its records have all that Slurm could say."""
        is_told = run.slurm is not None and run.slurm.is_final and not run.running
        return is_told and not (self._slurm and self._slurm.would_ask(run.nodes))

    def no_record(self, job: str | None) -> Failure:
        what = f"of job {job} that you may read" if job else "of any job of yours"
        looked = "".join(f"; looked in {root}" for root in self.roots)
        elsewhere = "" if self.archive else "; with no archive, records stay on the job's nodes"
        if self._config_is_unusable:
            elsewhere = "; any archive is named in the config, which an admin must correct first"
        return Failure(f"no record {what}{looked}{elsewhere}")

    def _indexed(self, array: str, task: str, uid: int | None) -> set[tuple[int | None, str]]:
        """The owner and the job id of each element that an index names."""
        return {
            (store.uid_of(folder), job)
            for folder in self._owner_folders(uid)
            for its_task, job in arrays.elements(folder, array)
            if task in ("", its_task)
        }

    def _owner_folders(self, uid: int | None) -> list[str]:
        return [folder for root in self.roots for folder in store.owner_folders(root, uid)]

    def recent(
        self, uid: int | None, count: int | None, since: float = 0, name: str | None = None
    ) -> list[Run]:
        """The newest runs of one user, or of all whom the caller may read, newest first."""
        return self.newest(self.runs_in, uid, count, since, name)

    def newest(
        self,
        load: Callable[[list[str]], Sequence[_Listed]],
        uid: int | None,
        count: int | None,
        since: float,
        name: str | None,
    ) -> list[_Listed]:
        """`load` gives the runs in the folders of one job id, or what stands for them."""
        by_job: dict[str, list[tuple[str, str]]] = {}
        for root in self.roots:
            for path in store.job_folders(root, uid=uid):
                by_job.setdefault(os.path.basename(path), []).append((_last_start(path), path))
        earliest = time.strftime("%Y%m%dT%H%M%S", time.gmtime(max(0, since)))
        newest = sorted((f for f in by_job.values() if max(f)[0] >= earliest), key=max)[::-1]

        nameless: list[_Listed] = []  # Slurm may know their names.

        def wanted(found: list[tuple[str, str]]) -> list[_Listed]:
            runs = [run for run in load([path for _, path in found]) if run.started_at >= since]
            nameless.extend(run for run in runs if name and not run.name)
            return [run for run in runs if is_named(run)]

        def is_named(run: _Listed) -> bool:
            return name is None or fnmatch.fnmatchcase(run.name or "", name)

        jobs = itertools.islice(
            filter(None, map(wanted, newest)), count and min(count, len(newest))
        )
        runs = [run for of_job in jobs for run in of_job]
        runs += [run for run in nameless if not is_named(run)]
        self._completed([run for run in runs if isinstance(run, Run)])
        return sorted(filter(is_named, runs), key=lambda run: run.started_at, reverse=True)[:count]

    def runs_in(self, job_folders: Iterable[str]) -> list[Run]:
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
            summary = store.load(folder, each_process=self.each_process)
        except Failure as error:
            self.warn(printable(str(error)))
            return None
        if not store.is_in_place(folder, summary):
            self.warn(f"{printable(folder)} is not what its place says, and is left out")
            return None
        return summary


def own_runs(found: Sequence[Submission], job: str) -> list[Run]:
    """Of an array, only the element that has the array's own id."""
    return [run for each in found for run in each.runs if not each.is_array or run.job_id == job]


def _is_component(run: Run, leader: int) -> bool:
    return run.slurm is not None and run.slurm.het_job_id == str(leader)


def _is_element(run: Run, array: str, task: str) -> bool:
    its_array, its_task = run.array_ids
    return its_array == array and task in ("", its_task) and bool(_JOB_ID.fullmatch(its_task or ""))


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


def _whose() -> list[int | None]:
    """The caller's own first: another user can put any job id in their folder."""
    return [os.getuid(), None] if os.getuid() else [None]


def _belongs(summary: Summary, run: Run) -> bool:
    """`summary` started no earlier than any node of `run`."""
    first = run.nodes[0]
    if (summary.cluster, summary.uid, summary.attempt) != (first.cluster, first.uid, first.attempt):
        return False
    if summary.node in run.folders:
        return False
    if summary.slurm and run.slurm and summary.slurm.submitted_at and run.slurm.submitted_at:
        return summary.slurm.submitted_at == run.slurm.submitted_at
    # No two jobs have one id at the same time, so this holds for a node that joined later too.
    if any(summary.started_at < ended_at(node) for node in run.nodes):
        return True
    if first.node_count == summary.node_count == 1:
        return False
    if summary.started_at <= max(map(ended_at, run.nodes)) + _CLOCK_SLACK_S:
        return True
    # Without PrologFlags=Alloc, a node's Prolog comes only with its first step.
    return run.running and (not summary.nodelist or first.node in listed([summary]))
