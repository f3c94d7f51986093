"""The Prolog and the Epilog, as their launchers start them."""

from __future__ import annotations

import os
import time

from gpuhooks.entry.main import STOP
from gpuhooks.node.lifecycle.hook import Hook
from gpuhooks.slurm.job import Job, exit_status
from gpuhooks.system.deadline import boot_time
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import read_stat


def prolog(root: str, launcher_pid: str, config_path: str = "") -> int:
    """It never fails: a refused job is stopped by its TaskProlog, and the node is not drained."""
    from gpuhooks.node.lifecycle.prolog import run

    hook = _this_hook(root, launcher_pid, config_path)
    hook.print(run(hook))
    return 0


def epilog(root: str, launcher_pid: str, config_path: str = "") -> int:
    from gpuhooks.node.lifecycle.epilog import run

    hook = _this_hook(root, launcher_pid, config_path)
    hook.print(result := run(hook, *exit_status(hook.env)))
    return STOP if result.status else 0


def _this_hook(root: str, launcher_pid: str, config_path: str) -> Hook:
    job = Job.from_env(os.environ)
    born = read_stat(int(launcher_pid)).start_ticks
    # Python's own start counts against the deadline. A chained script's time does not.
    age_s = boot_time() - read_stat(os.getpid()).start_ticks / os.sysconf("SC_CLK_TCK")
    started = time.monotonic() - age_s
    return Hook(Layout(root, job.node), job, born, os.environ, config_path or None, started=started)
