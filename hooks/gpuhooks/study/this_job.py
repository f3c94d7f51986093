"""The job that a command runs in, under Slurm or `gpuhooks run`, and the way into its record."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

from gpuhooks.entry.task_prolog import read_verdicts
from gpuhooks.node.control import drop
from gpuhooks.records import marks
from gpuhooks.system import files, schema
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout, slurmds_node

RUN = "GPUHOOKS_RUN"  # root, node, job id and script, as `gpuhooks run` tells its command
_CROWDED = drop.MAX_FILES * 3 // 4
_COLLECTED_S = 3  # The sampler looks every second.
_WRITES = 100  # On a crowded core, the collector can overtake one writer several times in a row.
_TOO_MANY = "marks come faster than they are taken from {}, or the sampler has died"
Verdict = dict[str, Any]


class MarkNotKept(Failure):
    """The mark is sound, but the node can't take it."""


class ThisJob:
    def __init__(
        self, id: str, layout: Layout, under_slurm: bool, script: str | None = None
    ) -> None:
        self.id, self.layout, self.under_slurm = id, layout, under_slurm
        self.script = script  # Only `gpuhooks run` names it.
        self._verdicts: list[Verdict] = []

    def verdicts(self) -> list[Verdict]:
        """The node may run an earlier or a later release, so a new key may be missing."""
        if not self._verdicts:
            with contextlib.suppress(OSError):  # No hook has run on this node.
                self._verdicts = read_verdicts(self.layout, self.id)
        return self._verdicts

    def leave(
        self, found: Sequence[marks.Mark], *, is_owed: bool = False, patience_s: float = 0
    ) -> None:
        """Put marks in the drop folder, from which the sampler or the Epilog takes them.

        Some room is kept for those that are owed, as the stop of a phase that has started is.
        """
        verdict = self._recording()
        folder = verdict["drop"]
        try:
            if verdict.get("has_inbox"):
                _append(folder, found, drop.INBOX_BYTES * (3 if is_owed else 2) // 2)
                return
            most = drop.MAX_FILES - 8 if is_owed else _CROWDED
            if not Deadline(patience_s).poll(lambda: len(os.listdir(folder)) < most, 0.1):
                raise MarkNotKept(_TOO_MANY.format(folder))
            for mark in found:
                _write_alone(folder, mark)
        except OSError as error:
            raise MarkNotKept(str(error)) from error

    def _recording(self) -> Verdict:
        for verdict in self.verdicts():
            if verdict["record"]:
                return verdict
        raise MarkNotKept(f"job {self.id} has no record on {self.layout.node}")

    def wait_until_collected(self) -> None:
        """So that a report has this node's marks so far, and totals that are no older."""
        with contextlib.suppress(MarkNotKept, OSError):
            verdict, patience = self._recording(), Deadline(_COLLECTED_S)
            folder = verdict["drop"]
            if not (drop.has_marks(folder) or os.path.exists(f"{verdict['record']}/{marks.FILE}")):
                return
            names = [name for name in os.listdir(folder) if name.startswith(drop.MARK_PREFIX)]
            if verdict.get("has_inbox"):
                files.append(f"{folder}/{drop.REFRESH}", "")
                names += [drop.INBOX, drop.TAKEN, drop.REFRESH]
            # Other ranks may go on marking, so this follows the files that are there now.
            waited = []
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    waited.append(os.open(f"{folder}/{name}", os.O_RDONLY))
            try:
                patience.poll(lambda: not any(os.fstat(fd).st_nlink for fd in waited), 0.02)
            finally:
                for fd in waited:
                    os.close(fd)


def new_mark(
    kind: str,
    name: str | None,
    at_s: float,
    metrics: dict[str, float] | None = None,
    rates: list[str] | None = None,
    counters: dict[str, int] | None = None,
) -> marks.Mark:
    """`at_s` counts from the node's boot."""
    return marks.Mark(
        marks.FORMAT, kind, at_s, os.getpid(), name, metrics or {}, rates, counters or {}
    )


def _append(folder: str, found: Sequence[marks.Mark], room: int) -> None:
    """The ranks need no lock: each line is one write, and one that comes twice counts once."""
    path, data = f"{folder}/{drop.INBOX}", "".join(map(schema.dumps, found)).encode()
    for _ in range(_WRITES):
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            if (status := os.fstat(fd)).st_size >= room:
                raise MarkNotKept(_TOO_MANY.format(folder))
            if os.write(fd, data) < len(data):
                raise MarkNotKept(f"there is no room in {folder}")
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(status, os.stat(path)):  # else the collector may have missed it
                    return
        finally:
            os.close(fd)
    raise MarkNotKept(f"{path} was taken away during each of {_WRITES} writes")


def _write_alone(folder: str, mark: marks.Mark) -> None:
    """For a node of version 0.3 or before, which has no use for the counters."""
    text = schema.dumps({**vars(mark), "counters_mj": {}})
    if len(text) > drop.MAX_FILE_BYTES:
        raise MarkNotKept("it is too long for this node's gpuhooks: use shorter names")
    files.write(f"{folder}/{drop.MARK_PREFIX}{mark.elapsed_s}.{mark.pid}", text)


def default_place() -> tuple[str, str]:
    """The root and the node that the commands take when they are given none."""
    root = os.path.abspath(os.environ.get("GPUHOOKS_ROOT") or "/")
    node = os.environ.get("SLURMD_NODENAME") or slurmds_node(root)
    return root, node or os.uname().nodename.partition(".")[0]


def find(root: str, node: str) -> ThisJob | None:
    """`root` and `node` say where a Slurm job's state is. A run tells that itself."""
    if run := _run():
        return run
    job_id = os.environ.get("SLURM_JOB_ID")
    return ThisJob(job_id, Layout(root, node), under_slurm=True) if job_id else None


def _run() -> ThisJob | None:
    try:
        told = json.loads(os.environ.get(RUN, "null"))
    except json.JSONDecodeError:
        return None
    if not isinstance(told, list) or len(told) != 4:
        return None
    root, node, job_id, script = told
    if not all(isinstance(text, str) for text in (root, node, job_id, script or "")):
        return None
    layout = Layout(root, node)
    try:
        verdicts = files.names_in(layout.verdicts)
    except OSError:  # The run is another user's, whose state is private.
        return None
    # A job that was submitted from a run inherits the variable, and outlives the run.
    if any(name.startswith(f"{job_id}.") for name in verdicts):
        return ThisJob(job_id, layout, under_slurm=False, script=script)
    return None
