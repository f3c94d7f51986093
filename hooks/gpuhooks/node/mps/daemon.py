"""One MPS daemon: its pipe folder, its processes, and root's own note of whom it serves.

Nothing in the pipe folder is believed. A user owns it, or can write the PID file in it, so the
processes are found in /proc by their name and their log folder. To forge those gets one killed.
"""

from __future__ import annotations

import contextlib
import os

from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.mps import LOGS, Control
from gpuhooks.node.control import drop
from gpuhooks.slurm.membership import MPS_NAME
from gpuhooks.system import files, schema
from gpuhooks.system.data import dataclass, field
from gpuhooks.system.deadline import Call, Deadline
from gpuhooks.system.errors import Failure
from gpuhooks.system.layout import Layout
from gpuhooks.system.proc import GONE, all_pids, is_running, read_stat, send_signal

_QUIT_S = 3.0  # a running Epilog keeps new jobs off the whole node
_KILLED_S = 10.0  # a server has to give back its memory on the GPU


@dataclass
class State:
    """Written before anything is started, and removed after everything else."""

    FORMAT = 1

    format: int
    folder: str  # for its pipes; `gpuhooks run` may have put it outside the layout
    uuids: list[str]
    uid: int  # that the daemon runs as
    gid: int
    simulation: Simulation | None = None
    claims: dict[str, int] = field(default_factory=dict)  # those that it serves, and their uids
    process: list[int] | None = None  # PID and start time, while it is to be kept running
    restarts: int = 0
    outlived: bool = False  # by a server, which in exclusive mode would lock the next one out
    way_in: list[str] = field(default_factory=list)  # to the job's namespaces, if it runs there
    init: list[int] | None = None  # of the job's PID namespace, whose end is the daemon's too


def shared_name(uuid: str) -> str:
    """Short, as a socket's path has to be. The TaskProlog repeats this."""
    return uuid[:12]


def private_name(claim_id: str) -> str:
    return claim_id.rpartition("-")[2]  # `gpuhooks run` puts the date before its PID


def load_state(layout: Layout, name: str) -> State | None:
    try:
        return schema.read(State, f"{layout.mps_state}/{name}", 2**20)
    except (FileNotFoundError, schema.Unreadable):
        return None


class Daemon:
    def __init__(self, layout: Layout, name: str, state: State) -> None:
        self.name, self.state, self._layout = name, state, layout
        self.folder = state.folder
        self.shared = name.startswith(("GPU-", "MIG-"))
        self.control = Control(self.folder, state.simulation, state.uid, state.gid)

    def lock(self, patience: Deadline) -> contextlib.AbstractContextManager[None]:
        # Named after a GPU, as a lock file can never be removed.
        key = self.name if self.shared else shared_name("".join(self.state.uuids))
        return files.locked(self._layout.lock(f"mps-{key}"), patience)

    def save(self) -> None:
        folder = files.make_folder(self._layout.mps_state, 0o700)
        files.write(f"{folder}/{self.name}", schema.dumps(self.state))

    def is_running(self) -> bool:
        return self.state.process is not None and is_running(*self.state.process)

    def has_socket(self) -> bool:
        """A daemon that was told to quit takes it away, and one that crashed does not."""
        return os.path.lexists(f"{self.folder}/control")

    def admit(self) -> None:
        """The socket is world-writable, so the folder has to keep other users out."""
        if not self.shared:
            os.chown(self.folder, self.state.uid, self.state.gid)
        elif uids := list(self.state.claims.values()):
            files.set_acl(self.folder, files.Readers(uids[0]), 0o5, also=uids)

    def start(self, deadline: Deadline) -> None:
        """Replace any earlier daemon, but spare its servers, which may have clients at work."""
        self.state.process = None
        self.save()
        if found := self.processes(deadline):
            daemons = self._daemons(deadline)
            self.state.outlived |= bool(found - daemons)
            self._kill(daemons, deadline)
        files.make_folder(os.path.dirname(self.folder))
        files.make_folder(self.folder, 0o700)
        drop.sweep(self.folder, keep=0)
        self.admit()
        self.control.start(self.state.uuids, deadline, self.state.way_in)
        self.note_process(deadline)

    def note_process(self, deadline: Deadline) -> None:
        found = sorted(self._daemons(deadline), key=lambda process: process[::-1])
        self.state.process = list(found[0]) if found else None
        if found and any(word.startswith("--pid=") for word in self.state.way_in):
            with contextlib.suppress(*GONE):
                init = read_stat(found[0][0]).parent  # it has adopted the daemon
                self.state.init = [init, read_stat(init).start_ticks]
        self.save()

    def stop(self, deadline: Deadline) -> None:
        """Raise Failure, and keep the state for another try, if any of it is left."""
        self.state.process = None
        with contextlib.suppress(OSError):  # a full /run must not keep it running
            self.save()
        found = self.processes(deadline)
        patience = deadline.within(_QUIT_S)
        with contextlib.suppress(Failure, OSError):  # if it will not quit, it is killed
            if self.has_socket() and self.control.quit(patience):
                patience.poll(lambda: not any(is_running(*process) for process in found))
        # The folder goes first: one that a killed hook has only just started then can't come up.
        drop.remove(self.folder)
        self._kill({*found, *self.processes(deadline)}, deadline)
        drop.remove(self.folder)
        if os.path.lexists(self.folder):
            raise Failure(f"{self.folder} can't be removed yet")
        files.remove_unfinished(self._layout.mps_state, f"{self.name}.")
        files.remove(f"{self._layout.mps_state}/{self.name}")

    def processes(self, deadline: Deadline) -> set[tuple[int, int]]:
        """The PIDs and start times of the daemon and its servers."""
        # The environment of a process that is stuck in the driver may take any time to read.
        return Call(self._scan).result(deadline, "an MPS process")

    def _scan(self) -> set[tuple[int, int]]:
        mark, named, marked = os.fsencode(f"{LOGS}={self.folder}"), {}, set()
        for pid in all_pids():
            with contextlib.suppress(*GONE):
                if (stat := read_stat(pid)).name == MPS_NAME and not stat.zombie:
                    named[pid] = stat
                    marked |= {pid} if mark in _words(pid, "environ") else set()
        return {(pid, s.start_ticks) for pid, s in named.items() if marked & {pid, s.parent}}

    def _daemons(self, deadline: Deadline) -> set[tuple[int, int]]:
        def is_daemon(pid: int) -> bool:
            with contextlib.suppress(*GONE):
                ours = f"\nUid:\t{self.state.uid}\t".encode() in _words(pid, "status")[0]
                return ours and b"-d" in _words(pid, "cmdline")
            return False

        search = Call(lambda: {process for process in self._scan() if is_daemon(process[0])})
        return search.result(deadline, "an MPS process")

    def _kill(self, processes: set[tuple[int, int]], deadline: Deadline) -> None:
        import signal

        for pid, ticks in processes:
            send_signal(pid, ticks, signal.SIGKILL)
        patience = deadline.within(_KILLED_S)
        if not patience.poll(lambda: not any(is_running(*process) for process in processes)):
            left = ", ".join(str(pid) for pid, ticks in sorted(processes) if is_running(pid, ticks))
            raise Failure(f"MPS is still running, though killed (PID {left})")


def _words(pid: int, name: str) -> list[bytes]:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read(2**16).split(b"\0")
