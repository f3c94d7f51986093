"""What every sink has: a queue of its own, so that one that fails holds up no other."""

from __future__ import annotations

import abc
import os

from gpuhooks.node.control.index import Index
from gpuhooks.node.filing import backoff
from gpuhooks.node.filing.request import Request
from gpuhooks.node.site import Site
from gpuhooks.records.summary import Summary
from gpuhooks.system.errors import EXPECTED, Failure, report_crash
from gpuhooks.system.layout import Layout


class Undelivered(Failure):
    """Some records stay in the queue. The message is the first one's cause."""

    def __init__(self, errors: list[Exception]) -> None:
        super().__init__(str(errors[0]))
        self.records = len(errors)


class Sink(abc.ABC):
    purpose: str  # as in "could not ..."
    failure_event = "step_failed"

    def __init__(self, layout: Layout, request: Request) -> None:
        self.layout, self.request, self.site = layout, request, request.site

    @property
    def lane(self) -> str | None:
        """A sink that may hang or take long names a lane, and each lane has its own process."""
        return None

    def offer(self, claim_id: str, folder: str, summary: Summary, site: Site) -> None:  # noqa: B027
        """Queue a closed record, if this sink takes records. `site` is that of its job."""

    @abc.abstractmethod
    def is_due(self) -> bool:
        """Whether something waits that this process has not tried. Touch only local disks."""

    @abc.abstractmethod
    def deliver(self) -> None:
        """Raise Failure or OSError if anything is left for another try."""


class RecordSink(Sink):
    """Its queue is the links in the outbox whose names end in its suffix."""

    suffix: str

    def __init__(self, layout: Layout, request: Request) -> None:
        super().__init__(layout, request)
        self._outbox, self._tried = Index(layout.outbox), set[str]()

    @abc.abstractmethod
    def wants(self, folder: str, summary: Summary, site: Site) -> bool: ...

    @abc.abstractmethod
    def take(self, folder: str) -> None:
        """It may be given the same record again."""

    def offer(self, claim_id: str, folder: str, summary: Summary, site: Site) -> None:
        if self.wants(folder, summary, site):
            self._outbox.add(claim_id + self.suffix, folder)

    def _due(self) -> dict[str, str]:
        return {
            name: folder
            for name, folder in queued(self.layout, self.suffix).items()
            if name not in self._tried
            and (self.request.retry_all or backoff.is_over(f"{self.layout.outbox}/{name}"))
        }

    def is_due(self) -> bool:
        return bool(self._due())

    def deliver(self) -> None:
        errors: list[Exception] = []
        for name, folder in self._due().items():
            self._tried.add(name)
            try:
                backoff.note_try(f"{self.layout.outbox}/{name}")
                if os.path.isdir(folder):  # else it has been removed by hand
                    self.take(folder)
                self._outbox.remove(name)
            except EXPECTED as error:
                errors.append(error)
            except Exception as error:
                errors.append(report_crash(error))
        if errors:
            raise Undelivered(errors)


# An entry with none of these waits for the archive.
LEDGER, COMPRESSION, SLURM, ARCHIVE = ".ledger", ".compress", ".slurm", ""


def queued(layout: Layout, suffix: str) -> dict[str, str]:
    """The record of each entry that waits for one sink."""

    def suffix_of(name: str) -> str:
        return next(filter(name.endswith, (LEDGER, COMPRESSION, SLURM, ARCHIVE)))

    entries = Index(layout.outbox).entries()
    return {name: folder for name, folder in entries.items() if suffix_of(name) == suffix}
