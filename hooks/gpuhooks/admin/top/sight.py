"""What one look at the running jobs found. Its figures go on ageing until the next."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Protocol

from gpuhooks.analysis.top import jobs
from gpuhooks.analysis.top.model import Process, View
from gpuhooks.records.snapshot import JobOnNode


@dataclass
class Sight:
    parts: list[JobOnNode]
    processes: dict[str, list[Process]] | None = None  # by node, if one job was asked for
    warnings: list[str] = field(default_factory=list)
    taken_at: float = field(default_factory=time.monotonic)

    def view(self) -> View:
        view = jobs.view_of(
            aged(self.parts, time.monotonic() - self.taken_at), self.processes is not None
        )
        for job in view.jobs:
            if job.gpus is not None and self.processes:
                on_nodes = (self.processes.get(node, []) for node in job.nodes)
                job.processes = jobs.in_order(process for its in on_nodes for process in its)
        return dataclasses.replace(view, warnings=list(dict.fromkeys(self.warnings)))


def aged(parts: list[JobOnNode], by_s: float) -> list[JobOnNode]:
    return [part.older(by_s) for part in parts] if round(by_s, 1) else parts


class Source(Protocol):
    def look(self) -> Sight:
        """Raise Failure or OSError if there is nothing to show. It may hang."""

    def close(self) -> None: ...
