"""Stands in for nvidia-cuda-mps-control, as a script: SIMULATOR_FOLDER [-d | -f].

Its files, messages and statuses follow a recording on an H100. That one user is served at a time
follows NVIDIA's guide. Faults for the call "mps": error (it exits at once), missing (nobody can
reach it), ignore (it won't quit).
"""

from __future__ import annotations

import contextlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
else:
    import _socket as socket  # a command is over before `socket` would be imported


def connect(folder: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        fd = os.open(folder, os.O_PATH)
        try:
            connection.connect(f"/proc/self/fd/{fd}/control")
            return connection
        finally:
            os.close(fd)
    connection.close()
    return None


def _command(folder: str) -> int:
    lines = sys.stdin.buffer.read().splitlines()
    for line in lines or [b""]:
        if (connection := connect(folder)) is None:
            print("Cannot find MPS control daemon process", file=sys.stderr)
            return 1
        with contextlib.suppress(ConnectionError):
            connection.sendall(line + b"\n")
            while answer := connection.recv(2**16):
                sys.stdout.buffer.write(answer)
    return 0


def main(simulator: str, option: str = "", *arguments: str) -> int:
    with open("/proc/self/comm", "w") as name:
        name.write("nvidia-cuda-mps-control")
    folder = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    if not option:
        return _command(folder)
    if option != "--server" and connect(folder):
        print("An instance of this daemon is already running")
        return 1
    sys.path.append(os.path.abspath(f"{__file__}/../../../.."))  # -I leaves it out
    from gpuhooks.hardware.simulator import mps_daemon

    if option == "--server":
        return mps_daemon.be_server(simulator, *map(int, arguments))
    return mps_daemon.be_daemon(simulator, folder, detach=option == "-d")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
