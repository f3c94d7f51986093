"""Real and false MPS servers, and zombies, for tests of who is on a GPU."""

import contextlib
import os
import subprocess
import sys

from gpuhooks.hardware.simulator import mps_control
from gpuhooks.system.proc import read_stat
from support.site import until


@contextlib.contextmanager
def mps_server(sim):
    """The PID of the simulator's server, on no GPU yet."""
    account = map(str, (os.geteuid(), os.getegid()))
    argv = [sys.executable, "-IS", mps_control.__file__, sim.folder, "--server", *account]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            yield server.pid
        finally:
            server.kill()


@contextlib.contextmanager
def zombie():
    with subprocess.Popen(["true"]) as child:
        until(lambda: read_stat(child.pid).zombie, "the child to end")
        yield child.pid
