"""Other processes, through psutil, which never takes a later process for one with its PID."""

from __future__ import annotations

import functools
import pwd
from collections.abc import Collection, Iterable

import psutil

from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure
from gpuhooks.system.proc import GONE, read_uid

# The process has ended, or `hidepid` keeps it from us.
OUT_OF_SIGHT = (psutil.NoSuchProcess, psutil.AccessDenied, *GONE)


def real_uid(process: psutil.Process) -> int:
    """Not psutil's `uids`, which believes a process whose name is a line such as `Uid: 0 0 0`."""
    return read_uid(process.pid)


@functools.cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def has_ended(process: psutil.Process) -> bool:
    """A process whose first thread has ended shows as a zombie, while the others run on."""
    try:
        is_zombie = process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        return not process.is_running() or (is_zombie and len(process.threads()) <= 1)
    except OUT_OF_SIGHT:
        return True


def signal_all(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        try:
            process.send_signal(number)
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            raise Failure(f"you may not signal PID {process.pid}") from None


def all_end(processes: Collection[psutil.Process], deadline: Deadline) -> bool:
    """Unlike `psutil.wait_procs`, this does not wait for a zombie's parent to collect it."""
    return deadline.poll(lambda: all(map(has_ended, processes)), every=0.02)
