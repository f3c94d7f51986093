"""Takes and releases the caller's hold."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import socket
import subprocess
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpuhooks.admin.hold.holds import Hold, amount_of, end_of, names_gpu, own_holds
from gpuhooks.admin.processes import all_end, signal_all
from gpuhooks.hardware import vendors
from gpuhooks.node.control import public
from gpuhooks.node.hold.process import READY
from gpuhooks.node.hold.terms import ROLE, Terms
from gpuhooks.policy.config import Config
from gpuhooks.policy.values import quoted
from gpuhooks.system import spawn
from gpuhooks.system.child import Child
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.layout import Layout
from gpuhooks.system.text import printable

RELEASE_FIRST = "first run `gpuhooks hold --release`"
_PATIENCE_S = 60  # without persistence mode, the driver takes seconds to wake each GPU


@dataclass(frozen=True)
class Taken:
    terms: Terms
    holds: list[Hold]  # empty if a very short one has ended already
    is_new: bool


def simulator_in_use(layout: Layout, load_config: Callable[[], Config]) -> str | None:
    """The folder of the simulated GPUs, which is made if need be. None: the GPUs are real."""
    if inherited := os.environ.get("GPUHOOKS_SIMULATOR"):
        return inherited
    if not (simulate := load_config().simulate):
        return None
    if not vendors.has_simulator(layout.simulator):
        vendors.start_simulator(simulate.at(layout.simulator, layout.node))
    return layout.simulator


def take(layout: Layout, simulator: str | None, gpu: str, mib: int, seconds: float) -> Taken:
    """To ask again for the hold that one has changes nothing."""
    if vendors.vendor_of(vendors.simulation_in(simulator) if simulator else None) == "amd":
        raise Failure("this node's GPUs are AMD's, and only the memory of NVIDIA's can be held")
    with _own_turn(simulator):
        if holds := own_holds(simulator):
            _check_is_the_same(holds[0], gpu, mib)
            return Taken(holds[0].terms, holds[:1], is_new=False)
        index, uuid = _find_gpu(gpu, mib, simulator)
        _check_unclaimed(layout, index, uuid)
        terms = Terms(index, uuid, mib, time.time() + seconds, simulator)
        _start(terms)
        return Taken(terms, own_holds(simulator), is_new=True)


def release(simulator: str | None, gpu: str | None) -> list[Hold]:
    """Return only once the memory is free, since the next command may want it at once."""
    with _own_turn(simulator):
        holds = own_holds(simulator, gpu)
        processes = [hold.process for hold in holds]
        signal_all(processes, signal.SIGKILL)
        if not all_end(processes, Deadline(_PATIENCE_S)):
            raise Failure(f"PID {processes[0].pid} was killed, but the driver has not let it end")
    return holds


@contextlib.contextmanager
def _own_turn(simulator: str | None) -> Iterator[None]:
    """One of a user's commands at a time. An abstract socket's name is a lock with no file."""
    name = f"\0gpuhooks-hold-{os.getuid()}-{zlib.crc32(os.fsencode(simulator or ''))}"

    def taken() -> bool:
        try:
            lock.bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        return True

    with socket.socket(socket.AF_UNIX) as lock:
        if not Deadline(2 * _PATIENCE_S).poll(taken, every=0.05):
            raise Failure(
                "another `gpuhooks hold` of yours has not finished: end it, and try again"
            )
        yield


def _check_is_the_same(hold: Hold, gpu: str, mib: int) -> None:
    held = f"{amount_of(hold.terms)} until {end_of(hold.terms)}"
    if not hold.is_on(gpu):
        raise Failure(f"you hold {held}, and each user may hold one GPU: {RELEASE_FIRST}")
    if hold.terms.memory_mib != mib:
        raise Failure(f"you hold {held}: for another amount, {RELEASE_FIRST}")


def _find_gpu(gpu: str, mib: int, simulator: str | None) -> tuple[int, str]:
    gpus = Child(lambda: vendors.open_reserver(simulator).gpus()).result(Deadline(_PATIENCE_S))
    for index, (uuid, name, total_mib) in enumerate(gpus):
        if names_gpu(gpu, index, uuid):
            if mib > total_mib:
                raise Failure(f"GPU {index} ({name}) has only {total_mib:,} MiB: ask for less")
            return index, uuid
    numbers = ", ".join(map(str, range(len(gpus))))
    raise InputError(f"there is no GPU {quoted(gpu)} here: give a UUID, or one of {numbers}")


def _check_unclaimed(layout: Layout, index: int, uuid: str) -> None:
    for job_id, claim in public.read(layout).items():
        if uuid in claim.claimed and claim.uid != os.getuid():
            raise Failure(f"GPU {index} is claimed by another user's job, {job_id}: choose another")


def _start(terms: Terms) -> None:
    process = subprocess.Popen(
        [*spawn.python_command(), ROLE, *terms.arguments()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd="/",
        start_new_session=True,
    )
    assert process.stdout and process.stderr
    said = "the driver did not answer in time"
    with process.stdout, process.stderr:
        try:
            if select.select([process.stdout], [], [], _PATIENCE_S)[0]:
                said = os.fsdecode(process.stdout.readline()).strip()
        finally:
            if said != READY:
                process.kill()
                Deadline(5).poll(lambda: process.poll() is not None)
        if said == READY:
            return
        if not said and process.returncode == 1:  # a bug of ours, and not a signal
            raise RuntimeError(f"the hold's process crashed:\n{os.fsdecode(process.stderr.read())}")
    raise Failure(f"can't hold {amount_of(terms)}: {printable(said) or 'its process crashed'}")
