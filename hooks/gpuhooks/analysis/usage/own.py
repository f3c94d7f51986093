"""A user's own records, as the lines that the ledger has for them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence

from gpuhooks.analysis.usage.ledgers import OWN, Ledgers
from gpuhooks.analysis.usage.period import Period
from gpuhooks.records import ledger, places, store
from gpuhooks.records.summary import RUNNING, Summary
from gpuhooks.system.errors import Failure
from gpuhooks.system.text import printable

_SLACK_S = 86400  # between the clocks of a node and a file server
_MOST = 1e18


def find(
    roots: Sequence[str], has_archive: bool, period: Period, warn: Callable[[str], None]
) -> Ledgers:
    note = "Only your own jobs, from their records" + ("." if has_archive else " on this host.")
    return Ledgers([], OWN, note, list(_entries(roots, period, warn)))


def _entries(
    roots: Sequence[str], period: Period, warn: Callable[[str], None]
) -> Iterator[ledger.Entry]:
    jobs = (folder for root in roots for folder in store.job_folders(root, uid=os.getuid()))
    for folder in (folder for job in jobs for folder in store.records_in(job)):
        # A summary is written after its job's end, so years of old ones need not be read.
        status = places.status_of(f"{folder}/{store.SUMMARY}")
        if status is None or status.st_mtime < period.since - _SLACK_S:
            continue
        try:
            summary = store.load_summary(folder)
        except Failure as error:
            warn(printable(f"{error}; that record is left out"))
            continue
        if not store.is_in_place(folder, summary):
            warn(f"{printable(folder)} is not what its place says, and is left out")
        elif summary.state != RUNNING and ledger.is_billed(summary):
            if (entry := _entry(summary)) is None:
                warn(f"{printable(folder)} has impossible figures, and is left out")
                continue
            # Of a record's copies in the spool and the archive, the one that knows more counts.
            yield entry | {"written_at": 1 + ("incomplete" not in entry) + 2 * ("state" in entry)}


def _entry(summary: Summary) -> ledger.Entry | None:
    """Users can edit their copies."""
    if (summary.duration_s or 0) < 0:
        return None
    entry = ledger.entry_for(summary)
    return entry if all(abs(v) < _MOST for v in entry.values() if isinstance(v, float)) else None
