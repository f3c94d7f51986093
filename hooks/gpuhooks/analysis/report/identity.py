"""Tells apart the jobs that have had one id: a job is its cluster, its id and its submission."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpuhooks.analysis.report.formatting import local_time
from gpuhooks.analysis.report.run import Run, is_requeue
from gpuhooks.system.text import printable

_SKEW_S = 5
_MAX_NAMED = 5


@dataclass
class Submission:
    """One job with its attempts, or one array with all its elements'."""

    runs: list[Run]  # Oldest first.
    is_array: bool

    @property
    def uid(self) -> int:
        return self.runs[0].nodes[0].uid

    def elements(self) -> dict[int, list[Run]]:
        found: dict[int, list[Run]] = {}
        for run in self.runs:
            found.setdefault(int(run.array_ids[1] or 0), []).append(run)
        return dict(sorted(found.items()))

    def __str__(self) -> str:
        first = self.runs[0]
        name = f" ({first.name})" if first.name else ""
        where = f" on {first.cluster}" if first.cluster else ""
        kind = "an array" if self.is_array else "a job"
        return f"{kind}{name} of {first.nodes[0].user}{where} from {local_time(first.started_at)}"


def jobs_among(runs: Iterable[Run]) -> list[Submission]:
    found: list[Submission] = []
    for run in sorted(runs, key=lambda run: run.started_at):
        alike = [job for job in found if _has_owner_of(job, run)]
        if alike and is_requeue(run, alike[-1].runs[-1]):
            alike[-1].runs.append(run)
        else:
            found.append(Submission([run], is_array=False))
    return found


def arrays_among(elements: Iterable[Run]) -> list[Submission]:
    found: list[Submission] = []
    last_runs: dict[tuple[int, str | None], Run] = {}  # By the array's place, and the task id.
    for run in sorted(elements, key=lambda run: run.started_at):
        at = max((at for at, array in enumerate(found) if _has_owner_of(array, run)), default=None)
        before = None if at is None else last_runs.get((at, run.array_ids[1]))
        if at is None or (before and not is_requeue(run, before)) or _is_later(run, found[at]):
            at = len(found)
            found.append(Submission([], is_array=True))
        found[at].runs.append(run)
        last_runs[at, run.array_ids[1]] = run
    return found


def ranked(found: Iterable[Submission], cluster: str | None, uid: int | None) -> list[Submission]:
    """The last is the newest of this cluster. `uid` is the id's owner, where Slurm has told it."""

    def rank(job: Submission) -> tuple[bool, bool, float]:
        its_cluster = (job.runs[0].cluster or cluster or "").lower()
        return its_cluster == cluster, job.uid == uid, job.runs[0].started_at

    return sorted(found, key=rank)


def others_note(job_id: str, others: Sequence[Submission]) -> str:
    named = [str(job) for job in reversed(others[-_MAX_NAMED:])]
    if len(others) > _MAX_NAMED:
        named.append(f"and {len(others) - _MAX_NAMED} more")
    return printable(f"the id {job_id} was also that of {'; '.join(named)} (see --earlier)", 1000)


def _has_owner_of(job: Submission, run: Run) -> bool:
    return (job.uid, job.runs[0].cluster) == (run.nodes[0].uid, run.cluster)


def _is_later(run: Run, array: Submission) -> bool:
    """A requeue gives an element a new submission time, so only a first attempt's tells."""
    if run.attempt or not (run.slurm and run.slurm.submitted_at):
        return False
    first = array.runs[0]
    if not first.attempt and first.slurm and first.slurm.submitted_at:
        return run.slurm.submitted_at != first.slurm.submitted_at
    return run.slurm.submitted_at > first.started_at + _SKEW_S
