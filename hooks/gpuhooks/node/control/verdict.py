"""What the Prolog leaves for the job's tasks.

It is JSON, which entry/task_*.py read. Its key `task` says the same in lines that /bin/sh
can read, for admin/task_launchers.py. Launchers outlast upgrades, so a kind of line never changes.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from gpuhooks.slurm.job import Job
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import printable

PENDING, READY, REFUSED = "pending", "ready", "refused"
_MAX_LINE = 2**16
_PLAIN = bytes(byte for byte in range(0x20, 0x7F) if byte not in b'"\\|')


@dataclass
class Numbered:
    """One of the node's devices, at the place that Slurm's numbers give it."""

    uuid: str | None
    file: str | None


@dataclass
class Verdict:
    FORMAT = 1

    format: int
    state: str
    required: bool  # a task must not start while this is pending
    wait_until: float  # on the monotonic clock
    drop: str
    refusals: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # that every node of the job has
    node_notices: list[str] = field(default_factory=list)
    numbering: list[Numbered] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # the job's places in `numbering`
    allocated: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    exports: dict[str, str] = field(default_factory=dict)
    locks_clocks: bool = False
    record: str | None = None
    summary: str = "never"
    quiet: bool = False  # there is nothing to tell a task, so its launcher starts no Python
    deadline_s: float = 10.0  # for the TaskEpilog
    report_from: str | None = None  # archive | sacct: where a login node will find the job
    has_inbox: bool = False  # the node takes marks from drop.INBOX, as 0.3 did not
    runtime: list[Numbered] = field(default_factory=list)  # AMD's GPUs, as ROCm numbers them


def _job_ids(job: Job) -> list[str]:
    """A heterogeneous job's tasks have their leader's id."""
    return sorted({job.id, job.het_leader or job.id})


def _path(layout: Layout, job_id: str, claim_id: str) -> str:
    return os.path.join(layout.verdicts, f"{job_id}.{claim_id}")


def write(layout: Layout, job: Job, claim_id: str, verdict: Verdict) -> None:
    text = dumps(verdict, layout.node)
    for job_id in _job_ids(job):
        files.write(_path(layout, job_id, claim_id), text, files.Readers(job.uid))


def dumps(verdict: Verdict, node: str) -> str:
    """A quiet job's launcher reads only the first line, and no launcher reads the last.

    A shell takes a system call for each byte, so the lists of devices go there.
    """
    first = dict(vars(verdict))
    last = {key: first.pop(key) for key in ("numbering", "positions", "allocated", "runtime")}
    lines = "".join(f'"{line}",\n' for line in _task_lines(verdict, node))
    return f'{schema.dumps(first)[:-2]},"task":[\n{lines}"end"],\n{schema.dumps(last)[1:]}'


def _task_lines(verdict: Verdict, node: str) -> Iterator[str]:
    """Each has a kind, one word, and any text."""
    stopping = f"print gpuhooks: stopping the job on {node}"
    if verdict.state == PENDING:  # a shell's only clock is /proc/uptime
        until = verdict.wait_until - time.monotonic() + boot_time()
        yield f"pending {until * 100:.0f} {verdict.deadline_s:.0f}"
    if verdict.state == PENDING and verdict.required:
        yield f"required - {_encoded(stopping)}"
    else:
        yield from ("refusal - " + _encoded(f"{stopping}: {why}") for why in verdict.refusals)
    yield from (_notice("notice", notice) for notice in verdict.notices)
    if verdict.locks_clocks:
        yield "locks-clocks - -"
    yield from (_notice("node-notice", f"{node}: {notice}") for notice in verdict.node_notices)
    if verdict.runtime:
        yield "rocm - -"
    yield from (f"render {d.uuid or '-'} {_encoded(d.file or '-')}" for d in verdict.runtime)
    yield f"positions {len(verdict.positions)} -"
    for position, device in enumerate(verdict.numbering):
        kind = "own" if position in verdict.positions else "other"
        uuid = device.uuid if device.uuid in verdict.allocated else "-"
        yield f"{kind} {position}={uuid} {_encoded(device.file or '-')}"
    yield f"allocated - {' '.join(verdict.allocated) or '-'}"
    if verdict.hidden:
        yield f"hidden - {' '.join(verdict.hidden)}"
    for name, value in verdict.exports.items():
        yield f"export {name} {_encoded(value)}"


def _notice(kind: str, text: str) -> str:
    import zlib

    key = zlib.crc32(text.encode(errors="replace"))
    return f"{kind} {key:08x} " + _encoded(f"print gpuhooks: {text}")


def _encoded(text: str) -> str:
    """For `printf %b`. The shell's `read` takes away one of the two backslashes, as JSON does."""
    if len(text) > _MAX_LINE or not text.isprintable():
        text = printable(text, _MAX_LINE)
    if not (data := text.encode()).translate(None, _PLAIN):
        return text
    return "".join(chr(byte) if byte in _PLAIN else f"\\\\0{byte:03o}" for byte in data)


def read(layout: Layout, job: Job, claim_id: str) -> Verdict | None:
    try:
        return schema.read(Verdict, _path(layout, job.id, claim_id), 2**20)
    except (FileNotFoundError, schema.Unreadable):
        return None


def withdraw(layout: Layout, job: Job, claim_id: str) -> None:
    """Let the tasks start as if there were no hooks. This needs no disk space."""
    for job_id in _job_ids(job):
        with contextlib.suppress(OSError):  # /run is read-only, so none was written
            files.remove(_path(layout, job_id, claim_id))


def remove(layout: Layout, claim_id: str) -> None:
    """With all else that is named after the claim there."""
    with contextlib.suppress(OSError):  # whatever is left, the next hook tries again
        for name in os.listdir(layout.verdicts):
            if f".{claim_id}." in name + ".":
                files.remove(os.path.join(layout.verdicts, name))
