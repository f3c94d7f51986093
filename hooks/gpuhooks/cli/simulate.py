"""gpuhooks simulate"""

from __future__ import annotations

import argparse
import os
from dataclasses import astuple

from gpuhooks.cli import common
from gpuhooks.hardware.simulator.ills import CURES, ILLS, OF_AMD, parse_ill
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.overview import overview
from gpuhooks.hardware.simulator.physics import WORK
from gpuhooks.hardware.simulator.playing import play
from gpuhooks.hardware.simulator.programs import Course, phases_of, read_table
from gpuhooks.hardware.simulator.workload import Workload, carry_out, tasks_gpus
from gpuhooks.hardware.vendors import has_simulator, open_backend
from gpuhooks.policy.purpose import Purpose
from gpuhooks.system.errors import Failure, InputError
from gpuhooks.system.text import table

HELP = "on simulated GPUs: put a load on a job's, show the node's, or make one sick and cure it"
EXAMPLE = """\
gpuhooks run --simulate 4xh100 -- gpuhooks simulate load --seconds 5
gpuhooks run --simulate a100 --gpu-clock 705 -- gpuhooks simulate load --amount 2
gpuhooks run --simulate 4xh100 -- gpuhooks simulate show
gpuhooks simulate sicken xid=95 --gpu 2
gpuhooks simulate reset --gpu 2"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("load", "show", "sicken", *CURES), help="what to do")
    parser.add_argument(
        "ills", nargs="*", metavar="ILL[=N]", help="for sicken, which lists them if given none"
    )
    parser.add_argument("--work", choices=WORK, default="matmul", help="default: matmul")
    parser.add_argument(
        "--table", metavar="CSV", help="for load: play a program of this table, in place of --work"
    )
    parser.add_argument(
        "--phases",
        metavar="NAME[:SECONDS],...",
        help="the table's programs to play in turn, over and over; `checkpoint` is a wait",
    )
    parser.add_argument(
        "--noise", type=float, default=0, metavar="PCT", help="of each second's speed (default: 0)"
    )
    parser.add_argument(
        "--sync", metavar="DIR", help="loads that name this folder all wait for the slowest"
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=2, help="at any clock (default: 2)")
    length.add_argument(
        "--amount",
        type=float,
        metavar="SECONDS",
        help="a fixed amount of work, which takes this long at the top clock and longer below it",
    )
    parser.add_argument("--memory", type=int, default=5190, metavar="MIB", help="default: 5190")
    parser.add_argument(
        "--gpu",
        type=int,
        metavar="N",
        help="for load, the task's Nth GPU (default: all); else the index that show gives",
    )
    parser.add_argument("--json", action="store_true", help="for show")


def run(args: argparse.Namespace) -> int:
    folder = os.environ.get("GPUHOOKS_SIMULATOR") or common.layout(args).simulator
    if args.action == "sicken" and not args.ills:
        names = OF_AMD if has_simulator(folder) and Node.at(folder).is_amd else ILLS
        rows = [(f"{n}={ILLS[n].typical}", ILLS[n].cure, ILLS[n].meaning) for n in names]
        common.print_lines(table([("Ill", "Cured by", "Meaning"), *rows]))
        return 0
    if args.ills and args.action != "sicken":
        raise InputError(f"{args.action} takes no '{args.ills[0][:80]}': name a GPU with --gpu")
    if args.action not in ("load", "show") and not has_simulator(folder):
        _start_configured(args)
    if not has_simulator(folder):
        raise InputError("no simulated GPUs here: use it under `gpuhooks run --simulate 4xh100`")
    if args.action == "load":
        _load(Node.at(folder), args)
    elif args.action == "show":
        _show(Node.at(folder), args.json)
    else:
        _change_health(Node.at(folder), args)
    return 0


def _start_configured(args: argparse.Namespace) -> None:
    """A test cluster's node has no simulator until its first job."""
    layout = common.need_node_owner(args)
    if simulate := common.config(args, Purpose.CARRYING_ON).simulate:
        layout.create()
        Node(simulate.at(layout.simulator, layout.node))


def _change_health(node: Node, args: argparse.Namespace) -> None:
    if not node.privileged:
        raise Failure(f"only the owner of {node.folder} can do that")
    if args.action == "reboot":
        node.reboot()
    elif args.gpu not in range(len(node.cards)):
        raise InputError(f"{args.action} needs --gpu N, from 0 to {len(node.cards) - 1}")
    elif args.action == "sicken":
        for ill, value in list(map(parse_ill, args.ills)):
            node.sicken(args.gpu, ill, value)
    else:
        node.cure(args.gpu, args.action)


def _load(node: Node, args: argparse.Namespace) -> None:
    gpus = tasks_gpus(node, os.environ, args.gpu)
    seconds = args.seconds if args.amount is None else args.amount
    if not seconds >= 0 or args.memory < 0:
        raise InputError("--seconds, --amount and --memory can't be negative")
    workload = Workload(args.work, args.memory, seconds, args.amount is not None)
    if not 0 <= args.noise <= 50:
        raise InputError("--noise must be from 0 to 50")
    if args.table:
        course = Course(phases_of(read_table(args.table), args.phases), args.noise / 100, seed=0)
        play(node, gpus, workload, course, args.sync)
    elif args.phases or args.noise or args.sync:
        raise InputError("--phases, --noise and --sync need --table")
    else:
        carry_out(node, gpus, workload)


def _show(node: Node, as_json: bool) -> None:
    rows = overview(open_backend(node.simulation))
    if as_json:
        common.print_json(rows)
    else:
        clock = "GPU MHz" if node.is_amd else "SM MHz"
        heading = ("Index", "Minor", "Simulated GPU", clock, "Memory MHz", "W", "Limit W")
        common.print_lines(table([heading, *map(astuple, rows)]))
