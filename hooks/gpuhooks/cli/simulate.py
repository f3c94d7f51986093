"""gpuhooks simulate"""

from __future__ import annotations

import argparse
import os
from dataclasses import astuple

from gpuhooks.cli import common
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.overview import overview
from gpuhooks.hardware.simulator.physics import WORK
from gpuhooks.hardware.simulator.workload import Workload, carry_out, tasks_gpus
from gpuhooks.hardware.vendors import has_simulator, open_backend
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import table

HELP = "inside a job on simulated GPUs: put a load on them, or show the node's"
EXAMPLE = """\
gpuhooks run --simulate 4xh100 -- gpuhooks simulate load --seconds 5
gpuhooks run --simulate a100 --gpu-clock 705 -- gpuhooks simulate load --amount 2
gpuhooks run --simulate 4xh100 -- gpuhooks simulate show"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("load", "show"), help="what to do")
    parser.add_argument("--work", choices=WORK, default="matmul", help="default: matmul")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=2, help="at any clock (default: 2)")
    length.add_argument(
        "--amount",
        type=float,
        metavar="SECONDS",
        help="a fixed amount of work, which takes this long at the top clock and longer below it",
    )
    parser.add_argument("--memory", type=int, default=5190, metavar="MIB", help="default: 5190")
    parser.add_argument("--gpu", type=int, metavar="N", help="the task's Nth GPU (default: all)")
    parser.add_argument("--json", action="store_true", help="for show")


def run(args: argparse.Namespace) -> int:
    folder = os.environ.get("GPUHOOKS_SIMULATOR") or common.layout(args).simulator
    if not has_simulator(folder):
        raise InputError("no simulated GPUs here: use it under `gpuhooks run --simulate 4xh100`")
    if args.action == "load":
        _load(Node.at(folder), args)
    else:
        _show(Node.at(folder), args.json)
    return 0


def _load(node: Node, args: argparse.Namespace) -> None:
    gpus = tasks_gpus(node, os.environ, args.gpu)
    seconds = args.seconds if args.amount is None else args.amount
    if not seconds >= 0 or args.memory < 0:
        raise InputError("--seconds, --amount and --memory can't be negative")
    carry_out(node, gpus, Workload(args.work, args.memory, seconds, args.amount is not None))


def _show(node: Node, as_json: bool) -> None:
    rows = overview(open_backend(node.simulation))
    if as_json:
        common.print_json(rows)
    else:
        heading = ("Index", "Minor", "Simulated GPU", "SM MHz", "Memory MHz", "W", "Limit W")
        common.print_lines(table([heading, *map(astuple, rows)]))
