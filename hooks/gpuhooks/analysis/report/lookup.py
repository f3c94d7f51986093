"""Which run or array `gpuhooks report` is to show, and waiting for its records."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass

from gpuhooks.analysis.report import identity, nodes
from gpuhooks.analysis.report.accounted import Accounted
from gpuhooks.analysis.report.array import unrecorded
from gpuhooks.analysis.report.run import Run
from gpuhooks.analysis.report.search import Search, own_runs
from gpuhooks.records.summary import RUNNING
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import printable

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.15, 5
_TO_THE_ARCHIVE_S = 60  # A record that has not come by then is not waited for.


@dataclass(frozen=True)
class Query:
    job: str | None = None  # None means the job that we run in, or else the caller's latest.
    attempt: int | None = None
    earlier: int = 0  # How many runs to go back from the id's last.
    will_wait: bool = False


class Lookup:
    """It holds the `runs` of one job, oldest first, or the `elements` of an array.

    Where there are neither, it holds what Slurm's accounting has of them, as `accounted`.
    """

    def __init__(self, search: Search, query: Query) -> None:
        self._search, self._query = search, query
        self._look()

    def _look(self) -> None:
        self.runs, self.elements = self._find()
        self.accounted: list[Accounted] = []
        query = self._query
        if not (self.runs or self.elements or query.earlier):
            job = query.job or (_this_job() if query.will_wait else None)
            found = (Accounted(*each) for each in self._search.accounted(job))
            self.accounted = [each for each in found if self._is_named(each)]

    def _is_named(self, found: Accounted) -> bool:
        """As with records, an array's id with an attempt means the element that has that id."""
        query, job = self._query, found.job
        if query.attempt is None:
            return True
        is_other = query.job == job.array_job_id and query.job not in (None, job.job_id)
        return query.attempt == job.attempt and not is_other

    @property
    def is_accounted_array(self) -> bool:
        query = self._query
        arrays = {each.job.array_job_id for each in self.accounted}
        return query.job is not None and query.attempt is None and query.job in arrays

    def wait(self, patience: Deadline) -> None:
        """Look again until every node's final record is here, or the time is up."""
        pause_s = _FIRST_PAUSE_S
        while (awaited := self.awaited()) and patience.left():
            self._search.warn(f"waiting for {awaited}")
            time.sleep(min(pause_s, patience.left()))
            pause_s = min(_LONGEST_PAUSE_S, pause_s * 1.5)
            self._search.look_again()
            self._look()

    def awaited(self) -> str | None:
        """What has not come yet, in words."""
        wanted = [runs[-1] for runs in self.elements.values()]
        wanted += self._of_attempt()[::-1][self._query.earlier :][:1]
        if not wanted:
            return self._awaited_in_sacct() if self.accounted else "the first record"
        names = [name for run in wanted for name in nodes.missing(run.nodes)]
        # A job can't wait for its own end.
        others = (node for run in wanted for node in run.nodes if node.job_id != _this_job())
        names += [node.node for node in others if node.state == RUNNING]
        if names:
            return printable(nodes.fold(names))
        if unrecorded(self.elements):
            return "more of the array's elements"
        if any(run.is_completing and run.job_id != _this_job() for run in wanted):
            return "Slurm to say how the job ended"
        return "more nodes" if any(run.missing_count for run in wanted) else None

    def _awaited_in_sacct(self) -> str | None:
        if names := [name for each in self.accounted for name in each.figures.missing_nodes]:
            return printable(nodes.fold(names))
        if self.is_accounted_array and unrecorded(dict(enumerate([a.run] for a in self.accounted))):
            return "more of the array's elements"
        ended_at = max(each.job.started_at + each.figures.elapsed_s for each in self.accounted)
        is_coming = self._search.archive in self._search.roots
        is_coming &= time.time() - ended_at < _TO_THE_ARCHIVE_S
        return "the first record" if is_coming else None

    def choose(self) -> Run:
        """The one of `runs` that the query names. Raise Failure if there is none."""
        query = self._query
        if not self.runs:
            raise self._search.no_record(query.job or (_this_job() if query.will_wait else None))
        job = self.runs[-1].job_id
        if not (runs := self._of_attempt()):
            there = ", ".join(map(str, sorted({run.attempt for run in self.runs})))
            raise Failure(f"no record of attempt {query.attempt} of job {job}, only of {there}")
        if not 0 <= query.earlier < len(runs):
            raise InputError(f"--earlier can be 0 to {len(runs) - 1} for this job")
        return runs[-1 - query.earlier]

    def _find(self) -> tuple[list[Run], dict[int, list[Run]]]:
        search, query = self._search, self._query
        one_run = query.attempt is not None or query.earlier
        job = query.job or _this_job()
        found = search.submissions(job) if job else []
        if job and not found and not query.job and not query.will_wait:
            # This happens in an editor or a notebook that runs in a job of its own.
            search.warn(f"this job ({job}) has no record here, so this is your latest")
            job = None
        if job is None and (latest := search.recent(os.getuid(), 1)):
            found = search.submissions(job := latest[0].job_id)
        if not job or not found:
            return [], {}
        if query.will_wait and not query.earlier and self._awaits_a_newer_job(job, found[-1]):
            return [], {}
        if found[1:] and not query.earlier:
            search.warn(identity.others_note(job, found[:-1]))
        if (its := found[-1].runs[0].cluster) and search.cluster not in (None, its.lower()):
            search.warn(
                printable(f"this is job {job} of the cluster {its}, not of {search.cluster}")
            )
        if query.job and found[-1].is_array and not one_run:
            return [], found[-1].elements()
        return own_runs(found if query.earlier else found[-1:], job), {}

    def _awaits_a_newer_job(self, job: str, last: identity.Submission) -> bool:
        if any(run.running for run in last.runs) or not self._search.has_come_round(job, last):
            return False
        self._search.warn(
            f"job {job} has no record yet; its id was also that of {printable(str(last))}"
        )
        return True

    def _of_attempt(self) -> list[Run]:
        return [run for run in self.runs if self._query.attempt in (None, run.attempt)]


def _this_job() -> str | None:
    job = os.environ.get("SLURM_JOB_ID", "")
    return job if re.fullmatch(r"[0-9]{1,10}", job) else None
