"""An MPS control daemon with a pipe folder of its own."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from gpuhooks import files
from gpuhooks.deadline import Deadline
from gpuhooks.errors import Failure
from gpuhooks.gpu.device import Simulation

CONTROL = "nvidia-cuda-mps-control"


class Daemon:
    def __init__(self, folder: str, simulation: Simulation | None) -> None:
        self.folder = folder
        self._simulation = simulation

    def _command(self) -> list[str]:
        if self._simulation:
            script = os.path.join(os.path.dirname(__file__), "sim", "mps_control.py")
            return [sys.executable, "-IS", script, self._simulation.folder]
        if found := shutil.which(CONTROL):
            return [found]
        raise Failure(f"{CONTROL} is not installed on this node")

    def _control(self, deadline: Deadline, *options: str, say: str = "", **env: str) -> bool:
        env |= {"CUDA_MPS_PIPE_DIRECTORY": self.folder, "CUDA_MPS_LOG_DIRECTORY": self.folder}
        env |= {
            name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ
        }
        try:
            done = subprocess.run(
                [*self._command(), *options],
                input=say.encode(),
                stdout=subprocess.DEVNULL,  # the daemon would keep a pipe open
                stderr=subprocess.DEVNULL,
                env=env,
                cwd="/",
                start_new_session=True,
                timeout=deadline.left(),
            )
        except subprocess.TimeoutExpired:
            return False
        return done.returncode == 0

    def start(self, uuids: Sequence[str], deadline: Deadline) -> int:
        """Return its PID once it answers: a client that can't reach it runs on, without a word."""
        started = self._control(deadline, "-d", CUDA_VISIBLE_DEVICES=",".join(uuids))
        if not (started and self._control(deadline, say="get_server_list\n")):
            raise Failure("the MPS daemon did not start, or did not answer")
        if (pid := self.pid()) is None:
            raise Failure("the MPS daemon left no PID file")
        return pid

    def pid(self) -> int | None:
        """From a world-writable file: to be believed only while the folder is closed."""
        with contextlib.suppress(OSError, ValueError):
            return int(files.read(os.path.join(self.folder, f"{CONTROL}.pid"), 100))
        return None

    def is_process(self, pid: int) -> bool:
        """Only the daemon and its servers are given the log folder."""
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            return os.fsencode(f"CUDA_MPS_LOG_DIRECTORY={self.folder}") in file.read().split(b"\0")
        return False

    def quit(self, deadline: Deadline) -> bool:
        return self._control(deadline, say="quit\n")
