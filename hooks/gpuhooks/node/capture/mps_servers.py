"""Tells an MPS server from a process that has only taken its name, as anyone can."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable

from gpuhooks.hardware.mps import CONTROL
from gpuhooks.node.mps.daemon import load_state
from gpuhooks.slurm.membership import MPS_NAME
from gpuhooks.system import files
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import read_argv, read_stat, read_uid

_SERVER = "nvidia-cuda-mps-server"


def is_server(pid: int, layouts: Iterable[Layout], *, simulated: bool) -> bool:
    """Any one proof will do. A server outlives its daemon, and an upgrade replaces its program."""
    with contextlib.suppress(OSError):  # it has ended
        if (found := read_stat(pid)).name != MPS_NAME:
            return False
        if simulated and _is_the_simulators(read_argv(pid)):
            return True
        return _runs_the_installed_program(pid) or _is_daemon(found.parent, layouts)
    return False


def _is_the_simulators(argv: list[str]) -> bool:
    return "--server" in argv and any(word.endswith("/simulator/mps_control.py") for word in argv)


def _runs_the_installed_program(pid: int) -> bool:
    try:
        path = os.readlink(f"/proc/{pid}/exe")
        folder, name = os.path.split(path)
        if name != _SERVER or not _is_roots_alone(path):
            return False
        # In a mount namespace of their own, users can put any file at any path.
        return os.path.samefile(path, f"/proc/{pid}/exe") and os.path.exists(f"{folder}/{CONTROL}")
    except OSError:
        return False


def _is_roots_alone(path: str) -> bool:
    """From the top down, so that we never enter a user's folder, which may hang."""
    names = path.split("/")
    for depth in range(2, len(names) + 1):
        status = os.lstat("/".join(names[:depth]))
        if status.st_uid or (status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX):
            return False
    return True


def _is_daemon(pid: int, layouts: Iterable[Layout]) -> bool:
    """One of root's, such as the admins' own, or one that a Prolog has started for a user."""
    if (found := read_stat(pid)).name != MPS_NAME:
        return False
    if read_uid(pid) == 0 and {"-d", "-f"}.intersection(read_argv(pid)):
        return True
    states = (load_state(at, name) for at in layouts for name in files.names_in(at.mps_state))
    return any(state and state.process == [pid, found.start_ticks] for state in states)
