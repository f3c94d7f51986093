"""Finds the ledgers that a question is about."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gpuhooks.records import ledger, ledger_folders
from gpuhooks.system import files
from gpuhooks.system.deadline import Call, Deadline, TimedOut
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import printable

ANSWER_S = 5.0
DAY_FILE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}\.jsonl")
CLUSTER, HOST, OWN = "cluster", "host", "own"
_ONLY_THIS_HOST = "Only this host's jobs: for the cluster's, set paths.archive or paths.ledger."


class Closed(Failure):
    """The caller may not read the ledger."""


class Missing(Failure):
    """The shared ledger is not there."""


@dataclass(frozen=True)
class Ledgers:
    node_folders: list[tuple[str, str]]  # Each is a node's name and a folder of its lines.
    scope: str  # cluster | host | own
    scope_note: str | None  # A line for the reader, if the figures are not the whole cluster's.
    entries: Sequence[ledger.Entry] = ()  # Lines that are in no file.
    has_running: bool = False  # Running jobs were asked for.
    may_cache: bool = True


def find(root: str | None, shared: str | None, warn: Callable[[str], None]) -> Ledgers:
    """The shared ledger, and this host's own under `root`, which may be ahead of it."""
    found = []
    if shared:
        try:
            nodes = Call(lambda: _shared_nodes(shared)).result(Deadline(ANSWER_S), shared)
        except TimedOut as error:
            raise Failure(f"{error}; repair the mount") from None
        if left_out := nodes.left_out:
            more = f" (and {len(left_out) - 1} more)" if left_out[1:] else ""
            warn(printable(f"{left_out[0]}, so it is left out of the ledger{more}"))
        found += [(ledger_folders.node_of(folder), folder) for folder in nodes.trusted]
    if root is not None:
        with as_admin():
            for node in files.names_in(os.path.dirname(Layout(root, "any").lib)):
                folder = Layout(root, node).ledger
                if not shared:
                    files.names_in(folder)  # so that a user learns at once that it is closed
                if not shared or os.access(folder, os.R_OK):
                    found.append((node, folder))
    return Ledgers(found, CLUSTER, None) if shared else Ledgers(found, HOST, _ONLY_THIS_HOST)


def _shared_nodes(shared: str) -> ledger_folders.Folders:
    ledgers = ledger_folders.Folders()
    with contextlib.suppress(FileNotFoundError):
        ledger_folders.wait_for_mount(shared)
        ledgers = ledger_folders.ledgers_at(shared)
    if not (ledgers.trusted or ledgers.left_out):
        raise Missing(
            f"there is no ledger at {shared}: it is not mounted, or no job has ended since it "
            "was configured"
        )
    nodes = ledger_folders.Folders(left_out=ledgers.left_out)
    with as_admin():
        for folder in ledgers.trusted:
            os.statvfs(folder)  # NFS answers stat from its cache when its server is gone
            has_days = any(map(DAY_FILE.fullmatch, files.names_in(folder)))
            if has_days and not ledger_folders.is_open_to_users(folder):
                raise Failure(f"{shared} is one node's part of a ledger: name the folder above it")
            inside = ledger_folders.nodes_in(folder)
            if ledger_folders.is_open_to_users(folder) and f"{folder}/ledger" in inside.trusted:
                raise Failure(f"{shared} is an archive: name its ledger, {folder}/ledger")
            nodes.trusted += inside.trusted
            nodes.left_out += inside.left_out
        for node in nodes.trusted[:1]:  # so that a user isn't first told to install DuckDB
            files.names_in(node)
    return nodes


@contextlib.contextmanager
def as_admin() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise Closed(
            f"can't read {error.filename}: the ledger is for root and, once it is shared, the "
            "config's admin_group; `gpuhooks usage --mine` sums your own jobs"
        ) from None
