"""The sink that enters each closed record in the node's own ledger."""

from __future__ import annotations

import contextlib
import json
import os
import time

from gpuhooks.node.filing.sink import LEDGER, RecordSink
from gpuhooks.node.site import Site
from gpuhooks.records import store
from gpuhooks.records.ledger import KEY, Entry, entry_for, file_name, is_billed, parse
from gpuhooks.records.ledger_folders import shared_folder
from gpuhooks.records.summary import Summary
from gpuhooks.system import files
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.layout import Layout

_LOCK_PATIENCE_S = 10


class LedgerSink(RecordSink):
    suffix, purpose, failure_event = LEDGER, "enter records in the ledger", "ledger_failed"

    def wants(self, folder: str, summary: Summary, site: Site) -> bool:
        return is_billed(summary)

    def take(self, folder: str) -> None:
        add(self.layout, store.load_summary(folder))


class Ledger:
    def __init__(self, layout: Layout) -> None:
        self.folder = layout.ledger
        self.unsent = f"{self.folder}/unsent"  # an empty file for each day that has news
        self.sent_to = f"{self.folder}/sent-to"  # the shared folder's inode, a space, its path

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return files.locked(self.folder, Deadline(_LOCK_PATIENCE_S), folder=True)

    def mark_unsent(self, name: str) -> None:
        """Opening it afresh also ends its back-off."""
        os.close(os.open(f"{self.unsent}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))

    def destination(self) -> str:
        try:
            return os.fsdecode(files.read(self.sent_to, 2**13))
        except FileNotFoundError:
            return ""


def add(layout: Layout, summary: Summary) -> None:
    """Enter a closed record, unless the ledger has it as it is now."""
    ledger, entry = Ledger(layout), entry_for(summary)
    name = file_name(summary.started_at + (summary.duration_s or 0))
    for folder in (layout.lib, ledger.folder, ledger.unsent):
        files.make_folder(folder, 0o700)
    with ledger.lock(), DayFile(f"{ledger.folder}/{name}", 0o600) as day:
        if earlier := _latest(day.lines, entry):
            entry = _revised(earlier, entry, lost_totals=summary.totals is None)
            if entry == earlier:
                return
        entry["written_at"] = round(max(time.time(), entry["written_at"] + 0.001), 3)
        ledger.mark_unsent(name)
        day.append([json.dumps(entry, allow_nan=False, separators=(",", ":")).encode()])


def waiting(layout: Layout, archive: str | None, named: str | None) -> bool:
    """Whether the shared ledger lacks something. This looks at the node's own disk alone."""
    ledger, shared = Ledger(layout), shared_folder(archive, named)
    if not shared or not os.path.isdir(ledger.unsent):
        return False
    return bool(files.names_in(ledger.unsent)) or ledger.destination().partition(" ")[2] != shared


def _latest(lines: list[bytes], entry: Entry) -> Entry | None:
    start = json.dumps(entry["started_at"]).encode()
    for found in filter(None, (parse(line) for line in reversed(lines) if start in line)):
        if all(found.get(name) == entry[name] for name in KEY) and "written_at" in found:
            return found
    return None


def _revised(earlier: Entry, entry: Entry, lost_totals: bool) -> Entry:
    """A restore that once failed stays so. The totals are lost if the record was pruned."""
    both = [*earlier.get("gpus", []), *entry["gpus"]]
    failed = {gpu["uuid"]: {"restore_failed": True} for gpu in both if "restore_failed" in gpu}
    was_read_before_slurm_answered = "elapsed_s" in earlier and "elapsed_s" not in entry
    if was_read_before_slurm_answered or (
        lost_totals
        and earlier.get("incomplete") == entry.get("incomplete")
        and earlier.get("measured_s")
    ):
        entry = earlier
    gpus = [gpu | failed.get(gpu["uuid"], {}) for gpu in entry.get("gpus", [])]
    return entry | {"gpus": gpus, "written_at": earlier["written_at"]}


class DayFile:
    """For a file's only writer. It clears away a last line that a crash or a full disk tore."""

    def __init__(self, path: str, mode: int) -> None:
        self._path, self._mode = path, mode

    def __enter__(self) -> DayFile:
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        self._file = open(os.open(self._path, flags, self._mode), "r+b", buffering=0)
        try:
            *self.lines, tail = self._file.readall().split(b"\n")
            if tail and parse(tail):
                self._file.write(b"\n")
                self.lines.append(tail)
            elif tail:
                self._file.truncate(self._file.tell() - len(tail))
        except OSError:
            self._file.close()
            raise
        return self

    def append(self, lines: list[bytes]) -> None:
        data = b"".join(line + b"\n" for line in lines)
        while data:
            data = data[self._file.write(data) :]

    def __exit__(self, *_: object) -> None:
        with self._file:  # also with nothing added: the writer before may have died unsynced
            os.fsync(self._file.fileno())
