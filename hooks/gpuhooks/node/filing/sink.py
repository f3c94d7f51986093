"""What every sink has: a queue of its own, so that one that fails holds up no other."""

from __future__ import annotations

import abc
import contextlib
import os

from gpuhooks.node.control.index import Index
from gpuhooks.node.filing import backoff
from gpuhooks.node.filing.request import Request
from gpuhooks.node.site import Site
from gpuhooks.records.summary import Summary
from gpuhooks.system import files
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


class OutboxSink(Sink):
    """Its queue is the links in the outbox whose names end in its suffix."""

    suffix: str

    def __init__(self, layout: Layout, request: Request) -> None:
        super().__init__(layout, request)
        self._outbox, self._tried = Index(layout.outbox), set[str]()

    @abc.abstractmethod
    def wants(self, folder: str, summary: Summary, site: Site) -> bool: ...

    def offer(self, claim_id: str, folder: str, summary: Summary, site: Site) -> None:
        if self.wants(folder, summary, site):
            self._outbox.add(claim_id + self.suffix, folder)

    def _due(self, suffix: str) -> list[str]:
        return [
            entry
            for entry in in_outbox(self.layout, suffix)
            if entry not in self._tried and (self.request.retry_all or backoff.is_over(entry))
        ]

    def is_due(self) -> bool:
        return bool(self._due(self.suffix))

    def _take_up(self, entry: str) -> str:
        """The entry gets another name, so that an offer which comes meanwhile makes a new one."""
        taken = entry.removesuffix(self.suffix).removesuffix(_TAKEN) + _TAKEN + self.suffix
        with contextlib.suppress(OSError):  # the disk is full, or another process was quicker
            os.rename(entry, taken)
            entry = taken
        self._tried.add(entry)
        return entry


class RecordSink(OutboxSink):
    """It deals with one record after another."""

    @abc.abstractmethod
    def take(self, folder: str) -> None:
        """It may be given the same record again."""

    def deliver(self) -> None:
        tries = (self._try(self._take_up(entry)) for entry in self._due(self.suffix))
        if errors := [error for error in tries if error]:
            raise Undelivered(errors)

    def _try(self, entry: str) -> Exception | None:
        try:
            backoff.note_try(entry)
            folder = record_of(entry)
            if folder and os.path.isdir(folder):  # else it has been removed by hand
                self.take(folder)
            files.remove(entry)
        except EXPECTED as error:
            return error
        except Exception as error:
            return report_crash(error)
        self._tried.discard(entry)
        return None


# An entry with none of these waits for the archive.
LEDGER, COMPRESSION, SLURM, BACKLOG, ARCHIVE = ".ledger", ".compress", ".slurm", ".backlog", ""
SACCT = ".sacct"
_SUFFIXES = (LEDGER, COMPRESSION, SLURM, BACKLOG, SACCT)
_TAKEN = ".taken"


def in_outbox(layout: Layout, suffix: str) -> list[str]:
    """The paths of one kind of entry. No link is read, since every hook's filing comes here."""
    return [
        f"{layout.outbox}/{name}"
        for name in files.names_in(layout.outbox)
        if (name.endswith(suffix) if suffix else not name.endswith(_SUFFIXES))
    ]


def queued(layout: Layout, suffix: str) -> list[str]:
    """The path of each entry that waits for one sink."""
    entries = in_outbox(layout, suffix)
    if suffix == ARCHIVE:
        for folder in (f"{layout.backlog}/{owner}" for owner in files.names_in(layout.backlog)):
            entries += [f"{folder}/{name}" for name in files.names_in(folder)]
    return entries


def record_of(entry: str) -> str | None:
    try:
        return os.readlink(entry)
    except FileNotFoundError:  # another process has just dealt with it
        return None
