"""Reads the command lines of a job's processes for the sampler, which must never hang.

The kernel takes one from the process's memory, and so waits while that hangs in mmap on a dead
mount.
"""

from __future__ import annotations

from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.proc import read_argv

_WAIT_S, _MAX_STUCK = 1.0, 3
_stuck: dict[int, Call[list[str]]] = {}


def argv_of(pid: int) -> list[str] | None:
    """None if the process has ended or hangs, and for all while several hang."""
    for its in [its for its, call in _stuck.items() if call.done()]:
        del _stuck[its]
    if pid in _stuck or len(_stuck) >= _MAX_STUCK:
        return None
    if not (call := Call(lambda: read_argv(pid))).done(Deadline(_WAIT_S)):
        _stuck[pid] = call
    return call.result(Deadline(0)) if call.succeeded() else None
