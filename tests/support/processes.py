"""Processes that cost next to nothing: in a job or outside all, and on simulated GPUs or not."""

import contextlib
import os
import pwd
import shlex
import subprocess
import time

import psutil

from gpuhooks.hardware.simulator.physics import Load
from support.site import as_user, until


class Processes:
    def __init__(self, node):
        self._node, self._children, self._all = node, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._all:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for child in self._children:
            child.kill()
            child.communicate()

    def in_job(self, job, user="root", title="sleep", program="sleep"):
        """Return a sleeping process of the job, whose parent is the job's slurmstepd."""
        account = pwd.getpwnam(user)
        become = f"setpriv --reuid={account.pw_uid} --regid={account.pw_gid} --clear-groups"
        sleep = shlex.join(["bash", "-c", 'exec -a "$0" "$1" 600', title, str(program)])
        stepd = self._node.step(job, f"{become} {sleep}", PATH=os.environ["PATH"])
        self._children.append(stepd)

        def sleeping():
            return [p for p in psutil.Process(stepd.pid).children() if p.cmdline()[1:] == ["600"]]

        self._all += until(sleeping, "the job's process")
        return self._all[-1]

    def escape(self, process):
        """End the step around a process, which then belongs to no job that Slurm knows of."""
        (stepd,) = (child for child in self._children if child.pid == process.ppid())
        stepd.kill()
        stepd.wait()

    def outside(self, user=None):
        self._children.append(subprocess.Popen(["sleep", "600"], **as_user(user)))
        return psutil.Process(self._children[-1].pid)

    def put_on(self, process, index, work="hold", mib=1000):
        self._node.sim().save_load(index, Load(process.pid, work, mib, time.monotonic()))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def own_job_ids(count):
    """Every sampler sees every process, so tests that run side by side must not share an id."""
    return [1_000_000_000 + count * os.getpid() + n for n in range(count)]
