"""Processes as /proc shows them, for the hooks and the sampler, which psutil would slow down."""

from __future__ import annotations

import os

from gpuhooks.system.data import dataclass

# The process has ended, or `hidepid` keeps it from us.
GONE = (FileNotFoundError, ProcessLookupError, PermissionError)


@dataclass(frozen=True)
class Stat:
    name: str
    parent: int
    start_ticks: int
    zombie: bool
    cpu_ticks: int


def read_stat(pid: int) -> Stat:
    """Raise OSError if the process has gone."""
    head, _, tail = read_text(pid, "stat").rpartition(")")  # the name may hold anything, ")" too
    if len(fields := tail.split()) < 20:
        raise ProcessLookupError(pid)
    # A process whose first thread has ended shows as a zombie, while the others run on.
    zombie = fields[0] in "ZX" and int(fields[17]) <= 1
    cpu_ticks = int(fields[11]) + int(fields[12])
    return Stat(head.partition("(")[2], int(fields[1]), int(fields[19]), zombie, cpu_ticks)


def all_pids() -> list[int]:
    return sorted(map(int, filter(str.isdecimal, os.listdir("/proc"))))


def exists(pid: int) -> bool:
    return os.access(f"/proc/{pid}", os.F_OK)


def read_uid(pid: int) -> int:
    """The real one."""
    if not (uids := read_text(pid, "status").partition("\nUid:")[2].split(None, 1)):
        raise ProcessLookupError(pid)
    return int(uids[0])


def read_argv(pid: int) -> list[str]:
    text = read_text(pid, "cmdline").rstrip("\0")
    return text.split("\0") if text else []


def is_running(pid: int, start_ticks: int) -> bool:
    """Whether this very process is still there, and not another with its number."""
    try:
        stat = read_stat(pid)
    except OSError:
        return False
    return stat.start_ticks == start_ticks and not stat.zombie


def send_signal(pid: int, start_ticks: int, number: int) -> bool:
    """Signal this very process, and never a later one with its number. False: it has gone."""
    import signal

    try:
        fd = os.pidfd_open(pid)
    except (AttributeError, OSError):  # before Linux 5.3, a moment stays between check and signal
        fd = None
    try:
        if not is_running(pid, start_ticks):
            return False
        if fd is None:
            os.kill(pid, number)
        else:
            signal.pidfd_send_signal(fd, number)
    except ProcessLookupError:
        return False
    finally:
        if fd is not None:
            os.close(fd)
    return True


def read_text(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return os.fsdecode(file.read())
