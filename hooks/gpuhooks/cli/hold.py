"""gpuhooks hold"""

from __future__ import annotations

import argparse

from gpuhooks.admin.hold import actions, logind
from gpuhooks.admin.hold.holds import Hold, all_holds, amount_of, end_of
from gpuhooks.cli import common
from gpuhooks.policy.purpose import Purpose
from gpuhooks.policy.values import parse_duration, parse_size
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import table

HELP = "keep some of a shared workstation's GPU memory for a while"
EXAMPLE = """\
gpuhooks hold --gpu 3 --memory 30G --for 2h
gpuhooks hold --list
gpuhooks hold --release && python train.py"""

_MIB = 2**20
_LONGEST_S = 365 * 86400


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
    simulator = actions.simulator_in_use(
        common.layout(args), lambda: common.config(args, Purpose.CARRYING_ON)
    )
    action = _list if args.list else _release if args.release else _take
    concerned, lines = action(args, simulator)
    if simulator:
        common.warn("these GPUs are simulated")
    if args.json:
        common.print_json([hold.to_dict() for hold in concerned])
    else:
        common.print_lines(lines)
    return 0


def _list(args: argparse.Namespace, simulator: str | None) -> tuple[list[Hold], list[str]]:
    holds = all_holds(simulator, args.gpu)
    rows = [
        (h.terms.nvml_index, h.user, h.terms.memory_mib, end_of(h.terms), h.process.pid)
        for h in holds
    ]
    lines = table([("GPU", "User", "MiB", "Until", "PID"), *rows], right=[0, 2, 4])
    return holds, lines if holds else ["No holds."]


def _release(args: argparse.Namespace, simulator: str | None) -> tuple[list[Hold], list[str]]:
    holds = actions.release(simulator, args.gpu)
    nothing = "You have no hold on that GPU." if args.gpu else "You have no hold."
    return holds, [f"Released {amount_of(hold.terms)}." for hold in holds] or [nothing]


def _take(args: argparse.Namespace, simulator: str | None) -> tuple[list[Hold], list[str]]:
    size, seconds = parse_size(args.memory), parse_duration(args.duration or "1h")
    if size < _MIB:
        raise InputError(f"--memory {args.memory} is under 1 MiB: give a unit, as in 30G")
    if not 1 <= seconds <= _LONGEST_S:
        raise InputError("--for must be from 1s to 365d")
    taken = actions.take(common.layout(args), simulator, args.gpu, -(-size // _MIB), seconds)
    held = f"{amount_of(taken.terms)} until {end_of(taken.terms)}"
    if not taken.is_new:
        return taken.holds, [f"You already hold {held}. Nothing was changed."]
    if logind.kills_at_logout():
        common.warn(
            "systemd ends your processes at logout here (KillUserProcesses): to keep the hold, run "
            "`loginctl enable-linger`, and make it under `systemd-run --user --scope`"
        )
    return taken.holds, [f"Holding {held}. To use the memory, {actions.RELEASE_FIRST}."]
