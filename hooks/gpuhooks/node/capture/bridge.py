"""A child of the sampler's that reads its GPUs for the moment in which it has no driver."""

from __future__ import annotations

import contextlib
import pickle
import socket
import subprocess
import threading
from typing import Any

from gpuhooks.hardware.backend import Backend
from gpuhooks.hardware.device import Simulation
from gpuhooks.hardware.readings import Reading
from gpuhooks.hardware.vendors import open_backend
from gpuhooks.node.capture.reader import Needs, Reader, Source
from gpuhooks.system import schema, spawn
from gpuhooks.system.data import dataclass
from gpuhooks.system.errors import Failure, report_crash
from gpuhooks.system.layout import Layout


@dataclass
class _Slice:
    """Without the driver's handle, which is of no use to another process."""

    uuid: str
    gpu_instance_id: int
    memory_total_mib: int | None


class Bridge:
    """Its process starts when it is first asked something, and ends with our end of the socket."""

    def __init__(self, layout: Layout, simulation: Simulation | None) -> None:
        self._arguments = layout.root, layout.node, schema.dumps(simulation) if simulation else ""
        self._starting = threading.Lock()
        self._socket, self._theirs = socket.socketpair()
        self._process: subprocess.Popen[bytes] | None = None

    def reader(self, uuid: str, index: int | None) -> Source:
        return _Remote(self, uuid, index)

    def connect(self) -> socket.socket:
        """Each GPU has a socket of its own, as it has a thread on each side."""
        with self._starting:
            if self._process is None:
                command = [*spawn.python_command(), "bridge", *self._arguments]
                self._process = subprocess.Popen(command, stdin=self._theirs.fileno())
                self._theirs.close()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._socket, [b"."], [theirs.fileno()])
            return ours

    def close(self) -> None:
        self._socket.close()
        self._theirs.close()
        if self._process:
            self._process.wait()


class _Remote:
    def __init__(self, bridge: Bridge, uuid: str, index: int | None) -> None:
        self._bridge, self._gpu = bridge, (uuid, index)
        self._pipe: Any = None

    def _ask(self, method: str, *arguments: object) -> Any:
        try:
            if self._pipe is None:
                with self._bridge.connect() as connection:
                    self._pipe = connection.makefile("rwb")
            pickle.dump((self._gpu, method, arguments), self._pipe)
            self._pipe.flush()
            answer = pickle.load(self._pipe)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise Failure(f"the sampler's bridge did not answer: {error}") from None
        if isinstance(answer, Failure):
            raise answer
        return answer

    def prepare(self, now: float, needs: Needs) -> None:
        self._ask("prepare", now, needs)

    def read(self, now: float, needs: Needs) -> Reading:
        reading: Reading = self._ask("read", now, needs)
        return reading

    def news(self, now: float, cut: bool) -> Reading:
        reading: Reading = self._ask("news", now, cut) if cut or self._pipe else Reading({})
        return reading

    def close(self) -> None:
        if self._pipe:
            with contextlib.suppress(OSError):  # it has ended
                self._pipe.close()


def serve(simulation: str) -> None:
    backend = open_backend(schema.loads(Simulation, simulation) if simulation else None)
    with socket.socket(fileno=0) as sampler:
        while fds := socket.recv_fds(sampler, 1, 1)[1]:
            threading.Thread(target=_serve_gpu, args=(backend, fds[0]), daemon=True).start()


def _serve_gpu(backend: Backend, fd: int) -> None:
    reader = None
    ended = contextlib.suppress(EOFError, ConnectionError)
    with ended, socket.socket(fileno=fd) as connection, connection.makefile("rwb") as pipe:
        while True:
            (uuid, index), method, arguments = pickle.load(pipe)
            reader = reader or Reader(backend, uuid, index)
            try:
                answer = getattr(reader, method)(*arguments)
            except Failure as error:
                answer = error
            except Exception as error:
                answer = report_crash(error)
            if isinstance(answer, Reading):
                answer.slices = [
                    (_Slice(part.uuid, part.gpu_instance_id, part.memory_total_mib), its)
                    for part, its in answer.slices
                ]
            pickle.dump(answer, pipe)
            pipe.flush()
