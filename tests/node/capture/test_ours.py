"""Our own processes inside a job are not among the job's, and a user's can't pass for one."""

import contextlib
import os
import shlex
import shutil
import sys

import psutil
import pytest

from gpuhooks.slurm import stream
from gpuhooks.system.deadline import Call, Deadline
from support import mounts
from support.processes import Processes, own_job_ids
from support.replay import Replay
from support.site import until

pytestmark = pytest.mark.root


def test_our_processes_are_left_out_until_they_use_a_gpu_and_namesakes_are_not(node):
    (job,) = own_job_ids(1)
    node.add_to_module("entry/task_epilog.py", "import time; time.sleep(600)")
    (home := node.folder / "home").mkdir()
    (home / "task-epilog").write_text("#!/bin/sh\nsleep 601; :\n")
    (home / "task-epilog").chmod(0o755)
    shutil.copy("/bin/sleep", home / "gpuhooks-top")
    hook = node.hooks / "task-epilog"
    python = f"{node.installation.python} -IS -c 'import time; time.sleep(600)' task_epilog"
    top = "sleep 602 | " + shlex.join(["/bin/sh", "-c", stream.SCRIPT, stream.NAME, "/"])
    commands = [top, hook, hook, home / "task-epilog", f"{home}/gpuhooks-top 600", python]
    env = {**node.variables(job), "PATH": os.environ["PATH"]}

    node.prolog(job)
    with node.step(job, " & ".join(map(str, [*commands, "wait"])), **env) as stepd:
        try:
            family = psutil.Process(stepd.pid)

            def with_word(word):
                return [p for p in family.children(recursive=True) if word in p.cmdline()]

            until(lambda: len(with_word("task_epilog")) == 3 and with_word("601"), "them to start")
            busy = next(p for p in with_word("task_epilog") if p.parent().pid != stepd.pid)
            node.wait_for_rows(job, 3)
            Processes(node).put_on(busy, node.index(0))
            until(lambda: any(row["gpu"] for row in node.rows(job, "processes.csv")), "its row")
            ours = {p.pid for top in with_word(str(hook)) for p in (top, *top.children(True))}
            ours |= {p.pid for p in with_word(stream.SCRIPT)}
            everyone = {p.pid for p in family.children(recursive=True)}
            node.epilog(job)
        finally:
            for process in family.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):  # one's death ends another
                    process.kill()

    assert len(ours) == 5
    assert {p["pid"] for p in node.report(job)["processes"]} == everyone - ours | {busy.pid}


def test_a_command_line_that_never_comes_does_not_stop_the_sampler(tmp_path):
    """The kernel gives none while a process hangs in mmap. A FIFO in its place hangs the same."""
    os.mkfifo(fifo := tmp_path / "fifo")
    python = f"{sys.executable} -IS -c 'import time; time.sleep(600)'"
    with Replay(tmp_path, command_lines=True) as node:
        claim = node.start(7, command=python)
        (pid,) = node.pids[7]
        until(lambda: psutil.Process(pid).name().startswith("python"), "it to start")
        with mounts.bound(fifo, f"/proc/{pid}/cmdline"):
            try:
                Call(lambda: node.run(3)).result(Deadline(30), "the sampler")
            finally:
                os.close(os.open(fifo, os.O_RDWR))
        totals = node.end(claim).totals

    assert pid in totals.pids
    assert [gpu.samples for gpu in totals.gpus.values()] == [3]
