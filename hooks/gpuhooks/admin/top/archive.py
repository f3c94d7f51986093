"""The running jobs as the archive has them."""

from __future__ import annotations

import contextlib
import os

from gpuhooks.admin.top.sight import Sight
from gpuhooks.analysis.report.nodes import fold
from gpuhooks.analysis.top import jobs
from gpuhooks.analysis.top.model import Process
from gpuhooks.records import running, store
from gpuhooks.records.snapshot import JobOnNode
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import EXPECTED

_ANSWER_S = 5.0


class ArchiveSource:
    def __init__(self, archive: str, job: str | None, cluster: str | None, is_admin: bool) -> None:
        self._archive, self._job, self._cluster, self._is_admin = archive, job, cluster, is_admin
        self._warnings: list[str] = []
        opening = Call(lambda: running.Reader(archive, lambda text: self._warnings.append(text)))
        self._reader = opening.result(Deadline(_ANSWER_S), f"the archive, {archive},")

    def look(self) -> Sight:
        self._warnings = []
        parts = [
            part
            for part in self._reader.jobs(everyone=self._is_admin)
            if not (self._cluster and part.cluster) or part.cluster.lower() == self._cluster
        ]
        if self._job is None:
            return Sight(parts, None, self._warnings)
        sight = Sight(jobs.named(parts, self._job), None, self._warnings)
        live = [part for part in sight.parts if running.is_live(part)]
        if len({(part.uid, part.job_id) for part in live}) == 1:
            found = {part.node: self._processes(part) for part in live}
            sight.processes = {node: its for node, its in found.items() if its is not None}
            if unread := found.keys() - sight.processes.keys():
                self._warnings.append(f"The processes on {fold(unread)} can't be read.")
        return sight

    def _processes(self, part: JobOnNode) -> list[Process] | None:
        """They are only in the record, which keeps the snapshot small."""
        for owner in store.owner_folders(self._archive, part.uid):
            folder = f"{owner}/{part.job_id}/{part.record}"
            with contextlib.suppress(*EXPECTED):
                os.listdir(folder)  # which has NFS look for new files
                return jobs.processes_of(store.load(folder))
        return None

    def close(self) -> None:
        pass
