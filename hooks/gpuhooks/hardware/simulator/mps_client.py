"""What CUDA does at its start in a process on simulated GPUs: it joins MPS if it can."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from dataclasses import dataclass

from gpuhooks.hardware.simulator import mps_control, mps_daemon
from gpuhooks.system.errors import Failure


@dataclass
class Client:
    """It is the server's client for as long as `connection` is open."""

    connection: socket.socket
    server: int  # its PID
    uuids: list[str]  # the GPUs that it sees
    percentage: int

    def sm_count(self, whole: int) -> int:
        """SMs are handed out in pairs."""
        return max(2, whole * self.percentage // 200 * 2)


def connect(env: Mapping[str, str]) -> Client | None:
    """Waits while the server is another user's. With no daemon it runs on without a word."""
    folder = env.get("CUDA_MPS_PIPE_DIRECTORY")
    if not folder or (connection := mps_control.connect(folder)) is None:
        return None
    connection.sendall(b"client\n")
    if not (answer := connection.recv(2**16).decode().split()):
        connection.close()
        raise Failure("the MPS daemon would not start a server for this process")
    if answer[2] != mps_daemon.shm():
        connection.close()
        raise Failure("this process can't reach its MPS server, which has another /dev/shm")
    uuids = served = answer[1].split(",")
    if (names := env.get("CUDA_VISIBLE_DEVICES")) is not None:
        # A number counts the daemon's GPUs, not the node's.
        known = {**dict(zip(served, served)), **{str(n): uuid for n, uuid in enumerate(served)}}
        if not set(names.split(",")) <= set(known):
            connection.close()
            raise Failure(f"the MPS daemon has no GPU {names}")
        uuids = [known[name] for name in names.split(",")]
    share = env.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "")
    return Client(connection, int(answer[0]), uuids, int(share) if share.isdecimal() else 100)
