"""Tells our own processes inside a job from its user's: the task hooks, and the step of `top`.

They run as the user and in the user's environment, so no test can prove what one is doing. A
process is therefore ours only for as long as it does next to nothing.
"""

from __future__ import annotations

import functools
import os
import sys

from gpuhooks.node.capture.command_lines import argv_of
from gpuhooks.slurm import stream
from gpuhooks.system.deadline import Call, Deadline

_ROLES = ("task_prolog", "task_epilog")
_LAUNCHERS = ("task-prolog", "task-epilog")
_PYTHON = os.path.basename(sys.executable)[:6]
_MAX_MIB, _MAX_CPU_S, _MAX_CPU_PART = 150, 5.0, 0.05
_WAIT_FOR_CONF_S = 0.2


def is_ours(pid: int, name: str, slurm_conf: str) -> bool:
    """It must be our very command line, run by our very program. The name only spares a look."""
    is_shell = name in (*_LAUNCHERS, stream.NAME)
    if not is_shell and not name.startswith(_PYTHON):
        return False
    try:
        program = os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return False
    if program != _real("/bin/sh" if is_shell else sys.executable) or not (argv := argv_of(pid)):
        return False
    if name == stream.NAME:
        return argv[1:3] == ["-c", stream.SCRIPT]
    if name in _LAUNCHERS:
        return len(argv) == 2 and argv[1] in _hooks(slurm_conf)
    if len(argv) < 5 or argv[4] not in _ROLES:
        return False
    from gpuhooks.system.spawn import python_command

    return argv[1:4] == python_command()[1:]


def is_slight(cpu_s: float, age_s: float, rss_mib: int) -> bool:
    return rss_mib <= _MAX_MIB and cpu_s <= _MAX_CPU_S + _MAX_CPU_PART * age_s


_real = functools.cache(os.path.realpath)


def _hooks(slurm_conf: str) -> list[str | None]:
    call = _reading(slurm_conf)
    return call.result(Deadline(0)) if call.succeeded() else []


@functools.cache
def _reading(slurm_conf: str) -> Call[list[str | None]]:
    """slurm.conf may be on a mount that hangs."""
    from gpuhooks.slurm.conf import read_slurm_conf

    call = Call(lambda: [*map(read_slurm_conf(slurm_conf).get, ("TaskProlog", "TaskEpilog"))])
    call.done(Deadline(_WAIT_FOR_CONF_S))
    return call
