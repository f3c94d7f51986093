"""Processes that psutil alone would get wrong: zombies, and those with odd names or arguments."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil

from gpuhooks.admin.processes import all_end, has_ended, signal_all
from gpuhooks.admin.ps.live import Watcher
from gpuhooks.hardware.survey import Use
from gpuhooks.system.deadline import Deadline
from support.site import until

FIRST_THREAD_ENDS = """
import ctypes, threading, time
threading.Thread(target=time.sleep, args=[600]).start()
ctypes.CDLL(None).pthread_exit(None)
"""


@contextlib.contextmanager
def running(*argv):
    with subprocess.Popen(argv, stdin=subprocess.PIPE) as child:
        try:
            yield psutil.Process(child.pid)
        finally:
            child.kill()


def row_of(process):
    """What `ps` has of a process that the driver lists."""
    rows = []
    Watcher(None, lambda pid: False).add_gpus(
        rows, [Use(process.pid, 0, "GPU-1", 1, None)], strays=True
    )
    return rows[0]


def test_a_killed_process_has_ended_before_its_parent_collects_it():
    with running("sleep", "600") as process:
        assert not all_end([process], Deadline(0))
        signal_all([process], signal.SIGKILL)
        assert all_end([process], Deadline(10))
        assert (process.status(), row_of(process).name) == (psutil.STATUS_ZOMBIE, None)
    signal_all([process], signal.SIGKILL)
    assert has_ended(process)


def test_a_process_runs_on_after_its_first_thread_has_ended():
    with running(sys.executable, "-c", FIRST_THREAD_ENDS) as process:
        until(lambda: process.status() == psutil.STATUS_ZOMBIE, "its first thread to end")
        assert not has_ended(process)
        row = row_of(process)
        assert (row.uid, row.command, row.rss_kib) == (os.getuid(), f"[{row.name}]", 0)


def test_a_name_is_never_taken_for_the_uid_and_a_command_keeps_its_characters():
    name, script = "Uid:\t7\t7\t7", 'printf "$0" >/proc/$$/comm; read end'
    with running("sh", "-c", script, name, "a\r\nb") as process:
        until(lambda: process.name() == name, "its new name")
        row = row_of(process)
    assert (row.uid, row.name) == (os.getuid(), name)
    assert row.command == f"sh -c {script} {name} a\r\nb"
