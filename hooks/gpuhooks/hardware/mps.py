"""nvidia-cuda-mps-control, for one pipe folder."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence

from gpuhooks.hardware.device import Simulation
from gpuhooks.system.deadline import Call, Deadline, TimedOut
from gpuhooks.system.errors import Failure

CONTROL = "nvidia-cuda-mps-control"
PIPES, LOGS = "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"
_CONTROL_DEVICE = "/dev/nvidiactl"
_SOCKET_PATH_BYTES = 107
_SCOPE_S = 5.0  # after which systemd is taken to be silent


class Control:
    """Runs as `uid`, so that root never talks to what a user may have put in the folder."""

    def __init__(self, folder: str, simulation: Simulation | None, uid: int, gid: int) -> None:
        self._folder, self._simulation, self._uid, self._gid = folder, simulation, uid, gid

    def start(self, uuids: Sequence[str], deadline: Deadline, way_in: Sequence[str] = ()) -> None:
        """Return once it answers: a client that can't reach it runs on, without a word.

        `way_in` is a command of root's that runs the rest of its words in other namespaces.
        """
        if len(os.fsencode(f"{self._folder}/control_privileged")) > _SOCKET_PATH_BYTES:
            raise Failure(f"{self._folder} is too long a path for the MPS daemon's sockets")
        # Only the daemon is told the log folder, so that marks it and its servers.
        env = {LOGS: self._folder, "CUDA_VISIBLE_DEVICES": ",".join(uuids)}
        command, groups = [*self._command(), "-d"], self._groups(deadline)
        as_user = [*way_in, *self._setpriv(groups), *command]
        scoped = False
        if os.geteuid() == 0 and os.path.isdir("/run/systemd/system"):
            # systemd-run is missing, or systemd is silent: it is then started without a scope.
            with contextlib.suppress(FileNotFoundError, PermissionError, TimedOut):
                in_scope = [*_scope(), *as_user]
                scoped = self._run(in_scope, deadline.within(_SCOPE_S), env, groups=None)
        if not scoped and way_in:
            self._run(as_user, deadline, env, groups=None)
        elif not scoped:
            self._run(command, deadline, env, groups)
        if not self.answers(deadline):
            raise Failure("the MPS daemon did not start, or did not answer")

    def answers(self, deadline: Deadline) -> bool:
        """Raise TimedOut if it is there, but silent."""
        return self._run(self._command(), deadline, {}, [], say=b"get_server_list\n")

    def quit(self, deadline: Deadline) -> bool:
        return self._run(self._command(), deadline, {}, [], say=b"quit\n")

    def _command(self) -> list[str]:
        if self._simulation:
            script = os.path.normpath(f"{__file__}/../simulator/mps_control.py")
            return [sys.executable, "-IS", script, self._simulation.folder]
        import shutil

        if found := shutil.which(CONTROL):
            return [found]
        raise Failure(f"{CONTROL} is not installed on this node")

    def _setpriv(self, groups: Sequence[int]) -> list[str]:
        listed = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
        return ["setpriv", f"--reuid={self._uid}", f"--regid={self._gid}", listed]

    def _groups(self, deadline: Deadline) -> list[int]:
        """Listing them may ask the network, so only where the GPUs are kept for a group."""
        if self._uid == os.geteuid() or not _is_kept_for_a_group(_CONTROL_DEVICE):
            return []

        def look_up() -> list[int]:
            import pwd

            try:
                user = pwd.getpwuid(self._uid).pw_name
            except KeyError:  # the node does not know the job's user
                return []
            return os.getgrouplist(user, self._gid)

        return Call(look_up).result(deadline, "the group list")

    def _run(
        self,
        command: Sequence[str],
        deadline: Deadline,
        env: dict[str, str],
        groups: Sequence[int] | None,  # None: the command itself becomes the user
        say: bytes = b"",
    ) -> bool:
        import subprocess

        passed = {
            name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ
        }
        switch = groups is not None and self._uid != os.geteuid()
        reading, writing = os.pipe()
        os.write(writing, say)
        os.close(writing)
        try:
            process = subprocess.Popen(
                command,
                stdin=reading,
                stdout=subprocess.DEVNULL,  # the daemon would keep a pipe open
                stderr=subprocess.DEVNULL,
                env={**passed, **env, PIPES: self._folder},
                cwd="/",
                start_new_session=True,
                user=self._uid if switch else None,
                group=self._gid if switch else None,
                extra_groups=groups if switch else None,
            )
        finally:
            os.close(reading)
        if not deadline.poll(lambda: process.poll() is not None, every=0.002):
            process.kill()  # and no wait: its user could be holding it under a debugger
            raise TimedOut("the MPS daemon did not answer in time")
        return process.returncode == 0


def _scope() -> list[str]:
    """Outside slurmd's cgroup, where a restart of slurmd could end it under its clients."""
    return [
        *("systemd-run", "--scope", "--quiet", "--collect", "--description=gpuhooks MPS"),
        f"--unit=gpuhooks-mps-{os.urandom(6).hex()}",
    ]


def _is_kept_for_a_group(device: str) -> bool:
    try:
        return os.stat(device).st_mode & 0o6 != 0o6
    except FileNotFoundError:  # as with simulated GPUs
        return False
