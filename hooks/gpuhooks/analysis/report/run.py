"""A run: the records that a job's nodes wrote for one attempt."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from gpuhooks.analysis.report.nodes import missing
from gpuhooks.records.slurm_facts import SlurmFacts
from gpuhooks.records.summary import RUNNING, Summary

T = TypeVar("T")


@dataclass
class Run:
    nodes: list[Summary]
    folders: dict[str, str] = field(default_factory=dict)  # Where each node's record is.
    is_completing: bool = False  # Slurm will soon say how it ended.
    array_size: int = 0  # As Slurm has just listed it.

    @property
    def job_id(self) -> str:
        return self.nodes[0].job_id

    @property
    def cluster(self) -> str | None:
        return self.nodes[0].cluster

    @property
    def attempt(self) -> int:
        return self.nodes[0].attempt

    @property
    def started_at(self) -> float:
        return min(node.started_at for node in self.nodes)

    @property
    def duration_s(self) -> float:
        """From the first node's Prolog to the last one's Epilog."""
        start = self.started_at
        return round(
            max(node.started_at - start + (node.duration_s or 0) for node in self.nodes), 3
        )

    @property
    def running(self) -> bool:
        return any(node.state == RUNNING for node in self.nodes)

    @property
    def missing_count(self) -> int:
        """How many nodes have no record here. A record may give their number without names."""
        unnamed = max(node.node_count for node in self.nodes) - len(self.nodes)
        return max(unnamed, len(missing(self.nodes)))

    @property
    def slurm(self) -> SlurmFacts | None:
        """Only the job's first node asks, and those with shards. The last word counts."""
        told = [node.slurm for node in self.nodes if node.slurm]
        return max(told, key=lambda f: (f.is_final, bool(f.state), bool(f.name)), default=None)

    @property
    def name(self) -> str | None:
        return self.any_node(lambda node: node.name)

    @property
    def array_ids(self) -> tuple[str | None, str | None]:
        return self.any_node(lambda n: n.array_job_id), self.any_node(lambda n: n.array_task_id)

    def any_node(self, value_of: Callable[[Summary], T]) -> T:
        """The value from the first node that knows it. A failure beats a success."""
        return max(map(value_of, self.nodes), key=lambda value: (bool(value), value is not None))


def attempts_of(runs: Sequence[Run], chosen: Run) -> list[Run]:
    """Those of `runs` that are one job with `chosen`, whose id may have come round again."""
    jobs: list[list[Run]] = []
    for run in runs:
        if not jobs or not is_requeue(run, jobs[-1][-1]):
            jobs.append([])
        jobs[-1].append(run)
    return next(attempts for attempts in jobs if any(run is chosen for run in attempts))


def is_requeue(run: Run, before: Run) -> bool:
    same_owner = (before.nodes[0].uid, before.cluster) == (run.nodes[0].uid, run.cluster)
    return same_owner and before.attempt < run.attempt
