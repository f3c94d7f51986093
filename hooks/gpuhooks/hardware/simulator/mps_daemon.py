"""The simulated MPS control daemon, and the server that it starts for a user's first client."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import struct
import sys
import time

_SCRIPT = os.path.join(os.path.dirname(__file__), "mps_control.py")
_PID_FILE = "nvidia-cuda-mps-control.pid"
_SERVER_MIB = 66
_FILES = {"control": 0o666, "control_privileged": 0o755, "control_lock": 0o666, "log": 0o777}
_PS = "{:<10}{:<10}{:<15}{:<26}{:<15}{:<15}\n"


def _devices() -> list[str]:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")


def shm() -> str:
    """A real client maps files that its server has made in /dev/shm."""
    status = os.stat("/dev/shm")
    return f"{status.st_dev}:{status.st_ino}"


def be_daemon(simulator: str, folder: str, detach: bool) -> int:
    with open(f"{simulator}/faults.json") as file:
        effects = [fault["effect"] for fault in json.load(file)["faults"] if fault["call"] == "mps"]
    if "error" in effects:
        return 0
    os.chdir(folder)
    _remove_files()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("control")
    listener.listen(256)
    with socket.socket(socket.AF_UNIX) as privileged:
        privileged.bind("control_privileged")
    os.mkfifo("log")
    open("control_lock", "w").close()
    for name, mode in _FILES.items():
        os.chmod(name, mode)
    if "missing" in effects:
        os.unlink("control")
    child = os.fork() if detach else 0
    if child or not detach:
        with open(_PID_FILE, "w") as file:
            file.write(str(child or os.getpid()))
        os.chmod(_PID_FILE, 0o666)
    if not child:
        if detach:
            os.setsid()
        _Daemon(simulator, listener, ignores_quit="ignore" in effects).run()
    return 0


def _remove_files() -> None:
    for name in (*_FILES, _PID_FILE):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name)


class _Daemon:
    def __init__(self, simulator: str, listener: socket.socket, ignores_quit: bool) -> None:
        self._simulator, self._listener, self._ignores_quit = simulator, listener, ignores_quit
        self._server: tuple[int, int] | None = None  # its PID and uid
        self._clients: dict[socket.socket, int] = {}  # their PIDs, oldest first
        self._queue: list[socket.socket] = []
        self._quitting = False

    def run(self) -> None:
        unread: list[socket.socket] = []
        while self._clients or not self._quitting:  # `quit` waits for the clients
            for ready in select.select([self._listener, *unread, *self._clients], [], [])[0]:
                if ready is self._listener:
                    unread.append(ready.accept()[0])
                elif ready in unread:
                    unread.remove(ready)
                    with contextlib.suppress(ConnectionError):
                        self._hear(ready, ready.recv(200).decode(errors="replace").split())
                else:
                    del self._clients[ready]
                    ready.close()
            self._admit()
        self._end_server()
        _remove_files()

    def _hear(self, connection: socket.socket, words: list[str]) -> None:
        if words == ["client"]:
            self._queue.append(connection)
            return
        with connection:
            connection.sendall(self._answer(words[0] if words else "").encode())

    def _answer(self, command: str) -> str:
        server = self._server[0] if self._server else None
        numbered = list(enumerate(reversed(self._clients.values()), 1))
        if command == "quit":
            self._quitting = not self._ignores_quit
        elif command == "get_server_list":
            return f"{server}\n" if server else ""
        elif command == "get_client_list":
            return "".join(f"{pid}\n" for _, pid in numbered)
        elif command == "ps":
            space = os.stat("/proc/self/ns/pid").st_ino
            rows = [
                (pid, n, server, _devices()[0][:22], space, _program(pid)) for n, pid in numbered
            ]
            heading = ("PID", "ID", "SERVER", "DEVICE", "NAMESPACE", "COMMAND")
            return "".join(_PS.format(*row) for row in (heading, *rows))
        elif command:
            return "Invalid command\n"
        return ""

    def _admit(self) -> None:
        """In the order of arrival: another user's client waits until the server has none."""
        while self._queue and not self._quitting:
            connection = self._queue[0]
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            pid, uid, gid = struct.unpack("3i", peer)
            if os.geteuid() not in (0, uid):  # only root can start another user's server
                self._queue.pop(0).close()
                continue
            if self._server and self._server[1] != uid:
                if self._clients:
                    return
                self._end_server()
            self._server = self._server or (self._start_server(uid, gid), uid)
            self._clients[self._queue.pop(0)] = pid
            with contextlib.suppress(ConnectionError):
                answer = f"{self._server[0]} {','.join(_devices())} {shm()}\n"
                connection.sendall(answer.encode())

    def _start_server(self, uid: int, gid: int) -> int:
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            os.dup2(writing, 1)
            script = [_SCRIPT, self._simulator, "--server", str(uid), str(gid)]
            os.execv(sys.executable, [sys.executable, "-IS", *script])
        os.close(writing)
        os.read(reading, 1)  # it is on the GPUs, or has failed
        os.close(reading)
        return pid

    def _end_server(self) -> None:
        if self._server:
            os.kill(self._server[0], signal.SIGTERM)
            os.waitpid(self._server[0], 0)
            self._server = None


def _program(pid: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/exe")
    return "?"


def be_server(simulator: str, uid: int, gid: int) -> int:
    """It holds its memory on the daemon's GPUs until it is ended, with clients or without."""
    from gpuhooks.hardware.simulator.node import Node
    from gpuhooks.hardware.simulator.physics import Load

    node = Node.at(simulator)
    if uid != os.geteuid():
        os.setgroups([])
        os.setgid(gid)
        os.setuid(uid)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    indices = {index for uuid in _devices() if (index := node.index_of(uuid)) is not None}
    load = Load(os.getpid(), "hold", _SERVER_MIB, time.monotonic())
    for index in indices:
        node.save_load(index, load)
    os.write(1, b"\n")
    signal.sigwait([signal.SIGTERM])
    load.end = time.monotonic()
    for index in indices:
        node.save_load(index, load)
    return 0
