"""Moves a job's marks from its drop folder to its record. They are the job's own word."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuhooks.records import marks
from gpuhooks.records.marks import Mark
from gpuhooks.slurm import hostlist
from gpuhooks.system import files, schema
from gpuhooks.system.errors import InputError

if TYPE_CHECKING:
    from gpuhooks.node.control.claims import Claim

_WIDE = 16  # nodes
_MAX_LINES = 2**14  # More than the inbox has room for, if `gpuhooks` wrote them.
# Ends a file that folding can't shrink, such as one of starts that are never stopped.
_CLOSED = schema.dumps(Mark(marks.FORMAT, marks.FULL, 0)).encode()


def keep(lines: list[bytes], claim: Claim, started_boot_s: float, *, some_lost: bool) -> None:
    """Raise OSError if the spool has no room."""
    own = {uuid for uuid, gpu in claim.recorded_gpus.items() if not gpu.mig}
    found = []
    for mark in map(marks.parse, dict.fromkeys(lines[:_MAX_LINES])):
        if mark and mark.kind not in (marks.FULL, marks.FOLD):
            mark.elapsed_s = round(max(0, mark.elapsed_s - started_boot_s), 6)
            mark.counters_mj = {uuid: mj for uuid, mj in mark.counters_mj.items() if uuid in own}
            found.append(mark)
    found.sort(key=lambda mark: mark.elapsed_s)
    if found and some_lost:
        found.insert(0, Mark(marks.FORMAT, marks.FULL, found[0].elapsed_s))
    path = os.path.join(claim.record, marks.FILE)
    if found and os.path.exists(path) and os.path.getsize(path) > (room := _room(claim)):
        _fold_and_add(path, found, room, claim.readers)
    elif found:
        marks.append(claim.record, found, claim.readers)


def _room(claim: Claim) -> int:
    """A report reads the marks of all nodes, so each node of a wide job keeps fewer."""
    try:
        nodes = hostlist.count(claim.job.nodelist or "")
    except InputError:
        nodes = 1
    return marks.MAX_BYTES * _WIDE // min(max(nodes, _WIDE), _WIDE**2)


def _fold_and_add(path: str, found: Iterable[Mark], room: int, readers: files.Readers) -> None:
    from gpuhooks.records.folding import folded

    if (earlier := files.read(path, marks.MAX_STORED_BYTES)).endswith(_CLOSED):
        return
    lines = [schema.dumps(mark).encode() for mark in found]
    # A killed collector may have stored the new lines before. Once folded, they would count twice.
    new = set(lines)
    old = [line for line in earlier.splitlines(keepends=True) if line not in new]
    kept = folded(old, room // 2)
    if sum(map(len, kept)) > marks.MAX_BYTES:
        lines = [_CLOSED]
    with files.replacing(path, readers) as fd, open(fd, "wb", closefd=False) as file:
        file.writelines(kept + lines)
