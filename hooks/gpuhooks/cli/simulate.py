"""gpuhooks simulate"""

from __future__ import annotations

import argparse
import os
import time

from gpuhooks.cli import common
from gpuhooks.hardware.simulator import mps_client
from gpuhooks.hardware.simulator.node import Node
from gpuhooks.hardware.simulator.physics import WORK, Load, readings
from gpuhooks.hardware.vendors import open_backend
from gpuhooks.system.deadline import Deadline
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import table

HELP = "inside a job on simulated GPUs: put a load on them, or show the node's"
EXAMPLE = """\
gpuhooks run --simulate 4xh100 -- gpuhooks simulate load --seconds 5
gpuhooks run --simulate a100 --gpu-clock 705 -- gpuhooks simulate load --amount 2
gpuhooks run --simulate 4xh100 -- gpuhooks simulate show"""
_STEP_S = 0.25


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
    if not os.path.exists(f"{folder}/node.json"):
        raise InputError("no simulated GPUs here: use it under `gpuhooks run --simulate 4xh100`")
    (_load if args.action == "load" else _show)(Node.at(folder), args)
    return 0


def _load(node: Node, args: argparse.Namespace) -> None:
    uuids = [uuid for uuid in os.environ.get("GPUHOOKS_GPUS", "").split(",") if uuid]
    if args.gpu is not None:
        uuids = uuids[args.gpu : args.gpu + 1]
    indices = {index: uuid for uuid in uuids if (index := node.index_of(uuid)) is not None}
    if not indices:
        raise InputError("this task has no such simulated GPU")
    amount = args.seconds if args.amount is None else args.amount
    if not amount >= 0 or args.memory < 0:
        raise InputError("--seconds, --amount and --memory can't be negative")
    client = mps_client.connect(os.environ)  # it is one for as long as this is kept
    start = time.monotonic()
    loads = {index: Load(os.getpid(), args.work, args.memory, start) for index in indices}
    for index, load in loads.items():
        load.mig = node.mig_of(indices[index])
        load.mps_server = client.server if client else None
    left = dict.fromkeys(indices, amount)
    try:
        while left:
            for index in left:
                node.save_load(index, loads[index])
            speeds = {i: 1 if args.amount is None else _speed(node, i, args.work) for i in left}
            step = min(_STEP_S, *(left[index] / speeds[index] for index in left))
            time.sleep(max(0, start + step - time.monotonic()))
            before, start = start, time.monotonic()
            for index, speed in speeds.items():
                left[index] -= (start - before) * speed
                if left[index] <= 0:
                    del left[index]
                    _end(node, index, loads[index])
    finally:
        for index in left:
            _end(node, index, loads[index])


def _speed(node: Node, index: int, work: str) -> float:
    """As a part of that at the top clock. Work that waits for memory does not follow the SMs."""
    if work in ("hold", "membw"):
        return 1
    model = node.cards[index].model
    return readings(model, node.state(index), node.running(index))["sm_mhz"] / model.sm_clocks[-1]


def _end(node: Node, index: int, load: Load) -> None:
    load.end = time.monotonic()
    node.save_load(index, load)


def _show(node: Node, args: argparse.Namespace) -> None:
    driver, rows = open_backend(node.simulation), []
    for gpu in driver.inventory(Deadline(10)).gpus:
        device = driver.device(gpu.uuid)
        mem_mhz, sm_mhz = device.clocks()
        rows.append({
            "nvml_index": gpu.nvml_index, "minor": gpu.minor, "uuid": gpu.uuid,
            "sm_clock_mhz": sm_mhz, "mem_clock_mhz": mem_mhz,
            "power_w": device.power_w(), "power_limit_w": device.power_limit_w(),
        })  # fmt: skip
    if args.json:
        common.print_json(rows)
    else:
        heading = ("Index", "Minor", "Simulated GPU", "SM MHz", "Memory MHz", "W", "Limit W")
        common.print_lines(table([heading, *([*row.values()] for row in rows)]))
