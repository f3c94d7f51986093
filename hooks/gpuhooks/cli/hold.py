"""gpuhooks hold"""

from __future__ import annotations

import argparse
import contextlib
import glob
import os
import re
import select
import signal
import socket
import subprocess
import time
import zlib
from collections.abc import Iterator

from gpuhooks.admin.ps.live import user_name
from gpuhooks.cli import common
from gpuhooks.hardware.vendors import open_reserver, simulation_in, start_simulator
from gpuhooks.node.control import public
from gpuhooks.node.hold import holds
from gpuhooks.node.hold.holds import Holder, Terms
from gpuhooks.node.hold.process import READY
from gpuhooks.policy.purpose import Purpose
from gpuhooks.policy.values import parse_duration, parse_size, quoted
from gpuhooks.system import spawn
from gpuhooks.system.child import Child
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.proc import is_running, send_signal
from gpuhooks.system.text import printable, table

HELP = "keep some of a shared workstation's GPU memory for a while"
EXAMPLE = """\
gpuhooks hold --gpu 3 --memory 30G --for 2h
gpuhooks hold --list
gpuhooks hold --release && python train.py"""

MIB = 2**20
_PATIENCE_S = 60  # without persistence mode, the driver takes seconds to wake each GPU
_LONGEST_S = 365 * 86400
_AGAIN = "first run `gpuhooks hold --release`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", metavar="GPU", help="its number in nvidia-smi, or its UUID")
    parser.add_argument("--memory", metavar="SIZE", help="such as 30G or 512M")
    parser.add_argument(
        "--for", dest="duration", metavar="TIME", help="such as 90m or 2h (default: 1h)"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="show everyone's holds")
    action.add_argument("--release", action="store_true", help="end your hold")
    parser.add_argument("--json", action="store_true", help="a list of the holds concerned")


def run(args: argparse.Namespace) -> int:
    if args.list or args.release:
        if args.memory or args.duration:
            raise InputError("--memory and --for make a hold: leave out --list and --release")
    elif not (args.gpu and args.memory):
        raise InputError("say what to hold, as in: gpuhooks hold --gpu 3 --memory 30G --for 2h")
    simulator = _simulator(args)
    action = _list if args.list else _release if args.release else _take
    concerned, lines = action(args, simulator)
    if simulator:
        common.warn("these GPUs are simulated")
    if args.json:
        common.print_json([_row(holder) for holder in concerned])
    else:
        common.print_lines(lines)
    return 0


def _simulator(args: argparse.Namespace) -> str | None:
    if inherited := os.environ.get("GPUHOOKS_SIMULATOR"):
        return inherited
    if not (simulate := common.config(args, Purpose.CARRYING_ON).simulate):
        return None
    from gpuhooks.hardware.device import Simulation

    folder = common.layout(args).simulator
    if not simulation_in(folder):
        start_simulator(Simulation(folder, args.node, simulate.gpus, simulate.minors))
    return folder


def _list(args: argparse.Namespace, simulator: str | None) -> tuple[list[Holder], list[str]]:
    found = [holder for holder in holds.holders(simulator) if _is_on(holder.terms, args.gpu)]
    rows = [
        (h.terms.nvml_index, user_name(h.uid), h.terms.memory_mib, _when(h.terms.until), h.pid)
        for h in found
    ]
    lines = table([("GPU", "User", "MiB", "Until", "PID"), *rows], right=[0, 2, 4])
    return found, lines if found else ["No holds."]


def _release(args: argparse.Namespace, simulator: str | None) -> tuple[list[Holder], list[str]]:
    with _own_turn(simulator):
        own = [holder for holder in _own(simulator) if _is_on(holder.terms, args.gpu)]
        for holder in own:
            send_signal(holder.pid, holder.start_ticks, signal.SIGKILL)
        # The next command may want the memory at once.
        if not Deadline(_PATIENCE_S).poll(
            lambda: not any(is_running(holder.pid, holder.start_ticks) for holder in own)
        ):
            raise Failure(f"PID {own[0].pid} was killed, but the driver has not let it end")
    nothing = f"You have no hold{' on that GPU' * bool(args.gpu)}."
    return own, [f"Released {_amount(holder.terms)}." for holder in own] or [nothing]


def _take(args: argparse.Namespace, simulator: str | None) -> tuple[list[Holder], list[str]]:
    mib, seconds = -(-parse_size(args.memory) // MIB), parse_duration(args.duration or "1h")
    if parse_size(args.memory) < MIB:
        raise InputError(f"--memory {args.memory} is under 1 MiB: give a unit, as in 30G")
    if not 1 <= seconds <= _LONGEST_S:
        raise InputError("--for must be from 1s to 365d")
    with _own_turn(simulator):
        for holder in _own(simulator):
            held = f"{_amount(holder.terms)} until {_when(holder.terms.until)}"
            if not _is_on(holder.terms, args.gpu):
                raise Failure(f"you hold {held}, and each user may hold one GPU: {_AGAIN}")
            if holder.terms.memory_mib != mib:
                raise Failure(f"you hold {held}: for another amount, {_AGAIN}")
            return [holder], [f"You already hold {held}. Nothing was changed."]
        index, uuid = _find_gpu(args.gpu, mib, simulator)
        _check_unclaimed(args, index, uuid)
        terms = Terms(index, uuid, mib, time.time() + seconds, simulator)
        _start(terms)
        made = _own(simulator)
    if _logout_kills():
        common.warn(
            "systemd ends your processes at logout here (KillUserProcesses): to keep the hold, run "
            "`loginctl enable-linger`, and make it under `systemd-run --user --scope`"
        )
    line = f"Holding {_amount(terms)} until {_when(terms.until)}."
    return made, [f"{line} To use the memory, {_AGAIN}."]


def _own(simulator: str | None) -> list[Holder]:
    return [holder for holder in holds.holders(simulator) if holder.uid == os.getuid()]


def _is_on(terms: Terms, gpu: str | None) -> bool:
    return gpu is None or _names(gpu, terms.nvml_index, terms.uuid)


def _names(gpu: str, index: int, uuid: str) -> bool:
    return gpu.lower() in (str(index), uuid.lower())


@contextlib.contextmanager
def _own_turn(simulator: str | None) -> Iterator[None]:
    """One of a user's commands at a time. An abstract socket's name is a lock with no file."""
    name = f"\0gpuhooks-hold-{os.getuid()}-{zlib.crc32(os.fsencode(simulator or ''))}"

    def taken() -> bool:
        with contextlib.suppress(OSError):
            lock.bind(name)
            return True
        return False

    with socket.socket(socket.AF_UNIX) as lock:
        if not Deadline(2 * _PATIENCE_S).poll(taken, every=0.05):
            raise Failure(
                "another `gpuhooks hold` of yours has not finished: end it, and try again"
            )
        yield


def _find_gpu(gpu: str, mib: int, simulator: str | None) -> tuple[int, str]:
    gpus = Child(lambda: open_reserver(simulator).gpus()).result(Deadline(_PATIENCE_S))
    for index, (uuid, name, total_mib) in enumerate(gpus):
        if _names(gpu, index, uuid):
            if mib > total_mib:
                raise Failure(f"GPU {index} ({name}) has only {total_mib:,} MiB: ask for less")
            return index, uuid
    numbers = ", ".join(map(str, range(len(gpus))))
    raise InputError(f"there is no GPU {quoted(gpu)} here: give a UUID, or one of {numbers}")


def _check_unclaimed(args: argparse.Namespace, index: int, uuid: str) -> None:
    for job_id, claim in public.read(common.layout(args)).items():
        if uuid in claim.claimed and claim.uid != os.getuid():
            raise Failure(f"GPU {index} is claimed by another user's job, {job_id}: choose another")


def _start(terms: Terms) -> None:
    holder = subprocess.Popen(
        [*spawn.python_command(), holds.ROLE, *terms.arguments()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    assert holder.stdout
    said = "the driver did not answer in time"
    try:
        if select.select([holder.stdout], [], [], _PATIENCE_S)[0]:
            said = os.fsdecode(holder.stdout.readline()).strip() or "its process crashed"
    finally:
        holder.stdout.close()
        if said != READY:
            holder.kill()
            Deadline(5).poll(lambda: holder.poll() is not None)
    if said != READY:
        raise Failure(f"can't hold {_amount(terms)}: {printable(said)}")


def _logout_kills() -> bool:
    answer = "no"
    for path in [
        "/etc/systemd/logind.conf",
        *sorted(glob.glob("/etc/systemd/logind.conf.d/*.conf")),
    ]:
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            *_, answer = answer, *re.findall(r"(?m)^\s*KillUserProcesses\s*=\s*(\w+)", file.read())
    return answer.lower() in ("yes", "true", "on", "1")


def _amount(terms: Terms) -> str:
    return f"{terms.memory_mib:,} MiB of GPU {terms.nvml_index}"


def _when(until: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(until))


def _row(holder: Holder) -> dict[str, object]:
    terms = holder.terms
    return {
        "nvml_index": terms.nvml_index,
        "uuid": printable(terms.uuid),
        "user": user_name(holder.uid),
        "memory_mib": terms.memory_mib,
        "until": terms.until,
        "pid": holder.pid,
        "simulated": terms.simulator is not None,
    }
