"""gpuhooks simulate"""

from __future__ import annotations

import argparse
import os
import time

from gpuhooks.cli import common
from gpuhooks.deadline import Deadline
from gpuhooks.errors import InputError
from gpuhooks.gpu.driver import Driver
from gpuhooks.gpu.sim.node import Node
from gpuhooks.gpu.sim.physics import WORK, Load
from gpuhooks.text import table

HELP = "inside a job on simulated GPUs: put a load on them, or show the node's"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("load", "show"))
    parser.add_argument("--work", choices=WORK, default="matmul", help="default: matmul")
    parser.add_argument("--seconds", type=float, default=2, help="default: 2")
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
    indices = {index for uuid in uuids if (index := node.index_of(uuid)) is not None}
    if not indices:
        raise InputError("this task has no such simulated GPU")
    load = Load(os.getpid(), args.work, args.memory, time.monotonic())
    end = Deadline(args.seconds)
    try:
        while end.left():
            for index in indices:
                node.save_load(index, load)
            time.sleep(min(0.25, end.left()))
    finally:
        load.end = time.monotonic()
        for index in indices:
            node.save_load(index, load)


def _show(node: Node, args: argparse.Namespace) -> None:
    driver, rows = Driver(node.simulation), []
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
