"""The filing step: it asks Slurm about each job, and hands each closed record to every sink."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from typing import NoReturn

from gpuhooks.node.control.claims import Claims
from gpuhooks.node.control.index import Index
from gpuhooks.node.filing import asking
from gpuhooks.node.filing.archive import ArchiveSink
from gpuhooks.node.filing.compression import CompressionSink
from gpuhooks.node.filing.exporters.publish import ExportersSink
from gpuhooks.node.filing.ledger import LedgerSink
from gpuhooks.node.filing.log import FilingLog
from gpuhooks.node.filing.request import Request
from gpuhooks.node.filing.sacct.sink import SacctSink
from gpuhooks.node.filing.shared_ledger import SharedLedgerSink
from gpuhooks.node.filing.sink import Sink, Undelivered
from gpuhooks.node.logs import crashes
from gpuhooks.records import rows, slurm_facts, store
from gpuhooks.records.summary import RUNNING
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline, TimedOut
from gpuhooks.system.errors import EXPECTED, report_crash
from gpuhooks.system.layout import Layout

SINKS = (LedgerSink, CompressionSink, SharedLedgerSink, ArchiveSink, SacctSink)
_LOCK_S = 5.0
_SMALL_BYTES = 2**20  # of rows, which take no time to compress


class Filing:
    def __init__(self, layout: Layout, request: Request) -> None:
        self._layout, self._request, self._claims = layout, request, Claims(layout)
        self._sinks = [kind(layout, request) for kind in SINKS]
        self._log = FilingLog(layout, request.site.log)

    def run(self) -> None:
        """Return once the node's own disks have all. The lanes' processes go on from there."""
        crashes.send_to(self._log)
        for claim_id, folder in self._ask_slurm().items():
            with self._trying("file a record", job=claim_id.rpartition(".")[0]):
                self._take_in(claim_id, folder)
        lanes: dict[str, list[Sink]] = {}
        for sink in self._sinks:
            if sink.lane:
                lanes.setdefault(sink.lane, []).append(sink)
            else:
                self._deliver(sink)
        for lane, sinks in lanes.items():
            with self._trying(f"start the filing's {lane} lane"):
                self._start_lane(lane, sinks)
        # Last, since the metrics say what still waits, and their folder may hang too.
        self._deliver(ExportersSink(self._layout, self._request))

    def _ask_slurm(self) -> dict[str, str]:
        """Return the records that are closed. One that closes meanwhile has a filing of its own."""
        sink = asking.SlurmSink(self._layout, self._request, self._log)
        closed, awaited = {}, []
        for claim_id, folder in Index(self._layout.open_records).entries().items():
            is_live = claim_id not in self._request.closed and self._claims.is_live(claim_id)
            if is_live and os.path.exists(f"{folder}/{slurm_facts.FILE}"):
                continue
            with self._trying("file a record", job=claim_id.rpartition(".")[0]):
                if is_live and not os.path.exists(f"{folder}/{store.SUMMARY}"):
                    continue  # its Prolog is about to write it, or had no room
                summary = store.load_summary(folder)
                entry = sink.ask_about(claim_id, folder, summary)
                if not is_live and summary.state != RUNNING:
                    closed[claim_id] = folder
                    awaited += [entry] if entry else []
        with self._trying(sink.purpose):
            self._start_lane(sink.lane, [sink])
        # Under RunInJob the Epilog waits for us, and its job can't end until it returns.
        if self._request.hook or self._request.retry_all:
            asking.wait_for(awaited)
        return closed

    def _take_in(self, claim_id: str, folder: str) -> None:
        """Move a record from the open ones to the sinks' queues, if it is closed."""
        layout, site = self._layout, self._request.closed.get(claim_id, self._request.site)
        with contextlib.ExitStack() as locks:
            patience = Deadline(_LOCK_S)
            try:
                locks.enter_context(files.locked(layout.lock("open-records"), patience))
                with contextlib.suppress(FileNotFoundError):  # usually the claim is gone by now
                    locks.enter_context(self._claims.lock_one(claim_id, Deadline(0)))
            except TimedOut:
                return  # whoever is closing it will start a filing afterwards
            if not os.path.lexists(f"{layout.open_records}/{claim_id}"):
                return
            if (summary := store.load_summary(folder)).state == RUNNING:
                return
            with self._trying("compress a record", job=summary.job_id):
                files.remove_unfinished(folder)
                if rows.plain_bytes(folder) <= _SMALL_BYTES:
                    rows.compress(folder, site.readers(summary.uid))
            for sink in self._sinks:
                sink.offer(claim_id, folder, summary, site)
            Index(layout.open_records).remove(claim_id)

    def _deliver(self, sink: Sink) -> None:
        with self._trying(sink.purpose, sink.failure_event):
            if sink.is_due():
                sink.deliver()

    def _start_lane(self, lane: str, sinks: Sequence[Sink]) -> None:
        if (lock := self._lock_if_due(lane, sinks)) is None:
            return
        try:
            if os.fork() == 0:
                self._be_lane(lane, sinks, lock)
        finally:
            os.close(lock)

    def _lock_if_due(self, lane: str, sinks: Sequence[Sink]) -> int | None:
        """A lane has one process at a time, so a hung mount holds one and not one for each job."""
        if not any(sink.is_due() for sink in sinks):
            return None
        try:
            return files.lock(self._layout.lock(f"lane-{lane}"), Deadline(0))
        except TimedOut:
            return None

    def _be_lane(self, lane: str, sinks: Sequence[Sink], lock: int | None) -> NoReturn:
        try:
            nothing = os.open(os.devnull, os.O_WRONLY)
            for stream in (1, 2):  # whoever started the filing waits for its output to close
                os.dup2(nothing, stream)
            os.nice(10)
            while lock is not None:
                for sink in sinks:
                    self._deliver(sink)
                fcntl.flock(lock, fcntl.LOCK_UN)  # our parent may not have closed its copy yet
                os.close(lock)
                # A record may have come meanwhile, whose own filing found the lane taken.
                lock = self._lock_if_due(lane, sinks)
            self._deliver(ExportersSink(self._layout, Request(self._request.site)))
        except Exception as error:
            report_crash(error)
        finally:
            os._exit(0)

    @contextlib.contextmanager
    def _trying(self, what: str, event: str = "step_failed", **context: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log = self._log.bind(step=what, error=str(error), **context)
            if isinstance(error, Undelivered):
                log = log.bind(records=error.records)
            log.error(event, exc_info=not isinstance(error, EXPECTED))
            with contextlib.suppress(BrokenPipeError):
                os.write(1, os.fsencode(f"could not {what}: {error}\n"))
