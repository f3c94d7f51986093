"""Stands in for nvidia-cuda-mps-control, as a script: SIMULATOR_FOLDER [-d]."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys


def _serve(listener: socket.socket, ignores_quit: bool) -> None:
    while True:
        client, _ = listener.accept()
        with client, contextlib.suppress(ConnectionError):
            if client.recv(100).strip() == b"quit" and not ignores_quit:
                os.unlink("control")
                return
            client.send(b"\n")


def main(simulator: str, *options: str) -> int:
    with open(f"{simulator}/faults.json") as file:
        effects = [fault["effect"] for fault in json.load(file)["faults"] if fault["call"] == "mps"]
    os.chdir(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex("control") == 0:
            connection.send(b"\n" if options else sys.stdin.buffer.read())
            connection.recv(1)
            return 1 if options else 0
    if not options:
        print("Cannot find MPS control daemon process", file=sys.stderr)
        return 1
    if "error" in effects:  # a daemon that exits at once
        return 0
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("control")
    os.chmod("control", 0o666)
    listener.listen()
    if "missing" in effects:  # a daemon that runs, and that nobody can reach
        os.unlink("control")
    if pid := os.fork():
        with open("nvidia-cuda-mps-control.pid", "w") as file:
            file.write(str(pid))
        os.chmod("nvidia-cuda-mps-control.pid", 0o666)
    else:
        _serve(listener, ignores_quit="ignore" in effects)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
