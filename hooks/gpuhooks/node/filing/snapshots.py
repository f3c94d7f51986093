"""Keeps the archive up to date on this node's running jobs. One process does so while any run.

Each round writes the node's snapshot, and whatever has changed in each running record.
"""

from __future__ import annotations

import contextlib
import os
import time

from gpuhooks.node.control.claims import Claim, Claims, split_id
from gpuhooks.node.filing import archive_copy, destination
from gpuhooks.node.filing.request import SNAPSHOT_AFTER_S
from gpuhooks.node.filing.snapshot_file import SnapshotFile
from gpuhooks.node.site import Site
from gpuhooks.records import snapshot, store
from gpuhooks.records.snapshot import JobOnNode, Snapshot
from gpuhooks.records.summary import RUNNING
from gpuhooks.records.totals import ROUND_S
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline, TimedOut, boot_time
from gpuhooks.system.errors import EXPECTED, report_crash
from gpuhooks.system.layout import Layout

_LOOK_EVERY_S = 0.5
_AFTER_SAVES_S = 1.0  # The sampler saves all totals at each multiple of ROUND_S since boot.
_REST_S = 5.0  # between the rounds for jobs that come and go
_TICKS = os.sysconf("SC_CLK_TCK")


class Snapshots:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._claims = layout, Claims(layout)
        self._file: SnapshotFile | None = None
        self._copies: dict[str, archive_copy.RunningCopy] = {}  # by claim
        self._has_complained = False

    def run(self, sampler_pid: int) -> None:
        """It ends with its sampler, so that an upgrade replaces both."""
        try:
            files.lock(self._layout.snapshot_lock, Deadline(1))
        except TimedOut:
            return
        os.nice(10)
        shown, last_round, rested_at = set[str](), -1, 0.0
        while True:
            is_orphan = os.getppid() != sampler_pid
            now, live = boot_time(), self._claims.live_ids()
            ripe = {name for name in live if now - split_id(name)[1] / _TICKS >= SNAPSHOT_AFTER_S}
            this_round = int((now - _AFTER_SAVES_S) // ROUND_S)
            is_whole = self._is_asked() or this_round != last_round
            if is_whole or (ripe != shown and (now >= rested_at or is_orphan)):
                self._write(ripe, is_whole)
                shown, last_round, rested_at = ripe, this_round, boot_time() + _REST_S
            if is_orphan:
                return
            time.sleep(_LOOK_EVERY_S)

    def _is_asked(self) -> bool:
        with contextlib.suppress(OSError):  # usually nobody has
            os.unlink(self._layout.copy_running)
            return True
        return False

    def _write(self, names: set[str], is_whole: bool) -> None:
        """Between whole rounds, only new records are copied."""
        claims = [c for c in self._claims.live() if c.id in names and c.sampled and c.record]
        claims.sort(key=lambda claim: split_id(claim.id)[1])
        site = next((c.site for c in reversed(claims) if c.site.archive), None)
        archive = site and destination.current(self._layout, site)
        if self._file and self._file.archive != archive:
            with contextlib.suppress(OSError):  # then it grows old, and is not shown
                self._file.remove()
            self._file, self._copies = None, {}
        if not (site and archive):
            return
        self._file = self._file or SnapshotFile(archive, self._layout.node)
        try:
            jobs = [job for claim in claims if (job := _job_of(claim))]
            self._file.write(Snapshot(snapshot.FORMAT, self._layout.node, jobs), site)
            self._has_complained = False
        except EXPECTED as error:
            self._complain(site, error)
        self._copies = {name: copy for name, copy in self._copies.items() if name in names}
        for claim in claims:
            if is_whole or claim.id not in self._copies:
                self._copy(claim, archive, site)

    def _copy(self, claim: Claim, archive: str, site: Site) -> None:
        earlier = self._copies.pop(claim.id, None)
        # This is only a preview. The closed record meets the same error, and logs it.
        with contextlib.suppress(*EXPECTED), archive_copy.turn(self._layout, archive):
            if copy := archive_copy.copy_running(claim.record, archive, site, earlier):
                self._copies[claim.id] = copy

    def _complain(self, site: Site, error: Exception) -> None:
        if not self._has_complained:
            from gpuhooks.node.logs import structured

            self._has_complained = True
            log = structured.logger(self._layout, site.log, "snapshots")
            log.error("snapshot_failed", error=str(error))


def _job_of(claim: Claim) -> JobOnNode | None:
    try:
        summary = store.load(claim.record)
        if summary.state == RUNNING and summary.totals:
            age_s = max(0, boot_time() - summary.started_boot_s - summary.totals.elapsed_s)
            return snapshot.job_on_node(summary, os.path.basename(claim.record), age_s)
    except EXPECTED:  # the spool had no room for it
        return None
    except Exception as error:
        report_crash(error)
    return None
