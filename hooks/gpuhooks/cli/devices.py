"""`gpuhooks devices`: this node's GPUs, or those that a filter or a mig-parted config selects."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from gpuhooks.cli import common
from gpuhooks.hardware.device import Gpu
from gpuhooks.policy import migparted
from gpuhooks.policy.filters import ALL, Filter
from gpuhooks.policy.purpose import Purpose
from gpuhooks.policy.values import quoted, suggestion
from gpuhooks.system import schema
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable, table

HELP = "list this node's GPUs, or those that a mig-parted file or a filter selects"
EXAMPLE = """\
gpuhooks devices --clocks
gpuhooks devices -f /etc/nvidia-mig-manager/config.yaml -c all-1g.5gb --assert"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", help="a mig-parted file, or - for standard input")
    parser.add_argument(
        "-c", "--selected-config", metavar="NAME", help="which of the file's configs, if several"
    )
    parser.add_argument("--filter", metavar="NAME", help="a filter from gpuhooks.yaml")
    parser.add_argument(
        "--assert",
        dest="check_layout",
        action="store_true",
        help="exit 1 unless the node's MIG layout is that of the config",
    )
    parser.add_argument("--clocks", action="store_true", help="add valid clocks and power limits")
    parser.add_argument("--json", action="store_true", help="print JSON, which explain can read")
    common.add_simulate_option(parser)


def run(args: argparse.Namespace) -> int:
    mig = _mig_config(args)
    wanted = _site_filter(args)
    inventory = common.read_inventory(args)
    gpus = [gpu for gpu in inventory.gpus if wanted.matches(gpu)]
    selected = [gpu for gpu in gpus if mig is None or mig.filter.matches(gpu)]

    if args.json:
        sys.stdout.write(schema.dumps(selected))
    elif selected:
        print("\n".join(_table(selected) + (_clocks(selected) if args.clocks else [])))
    else:
        common.warn(f"none of this node's {len(inventory.gpus)} GPUs is selected")

    problems = [f"GPU {index} can't be read: {why}" for index, why in inventory.unreadable.items()]
    if mig and args.check_layout:
        for gpu in gpus:
            if why := mig.mismatch(gpu):
                problems.append(f"GPU {gpu.nvml_index} ({gpu.name}) is not as {mig.name}: {why}")
        if not gpus:
            problems.append("there is no GPU to check")
        if not problems and not args.json:
            print(f"\nThe MIG layout matches {printable(mig.name)}.")
    sys.stdout.flush()
    for problem in problems:
        common.warn(printable(problem))
    return 1 if problems else 0


def _mig_config(args: argparse.Namespace) -> migparted.MigConfig | None:
    if args.file is not None:
        return migparted.choose(migparted.load(args.file), args.selected_config, args.file)
    if args.selected_config is not None or args.check_layout:
        raise InputError("-c and --assert need a mig-parted file: add -f FILE")
    return None


def _site_filter(args: argparse.Namespace) -> Filter:
    if args.filter is None:
        return ALL
    filters = common.config(args, Purpose.READING).filters
    if args.filter.lower() not in filters:
        hint = suggestion(args.filter, filters)
        raise InputError(f"no filter is named {quoted(args.filter)}: {hint}")
    return filters[args.filter.lower()]


def _table(gpus: Sequence[Gpu]) -> list[str]:
    rows = [["NVML", "MINOR", "PCI", "DEVICE:SUBSYSTEM", "MEMORY", "MIG", "UUID", "NAME"]]
    for gpu in gpus:
        rows.append(
            [
                str(gpu.nvml_index),
                "-" if gpu.minor is None else str(gpu.minor),
                gpu.pci_bus_id or "-",
                gpu.device_id + (f":{gpu.subsystem_id}" if gpu.subsystem_id else ""),
                _mib(gpu.memory_mib),
                {None: "-", False: "off", True: "on"}[gpu.mig_enabled],
                gpu.uuid,
                gpu.name + (" (simulated)" if gpu.simulated else ""),
            ]
        )
        for mig in gpu.mig_devices:
            instance = f"GPU instance {mig.gpu_instance_id}, compute {mig.compute_instance_id}"
            rows.append(["", "", "", "", _mib(mig.memory_mib), mig.profile, mig.uuid, instance])
    return table(rows)


def _mib(size: int | None) -> str:
    return "-" if size is None else f"{size} MiB"


def _clocks(gpus: Sequence[Gpu]) -> list[str]:
    alike: dict[tuple[str, ...], list[str]] = {}
    for gpu in gpus:
        facts = (
            gpu.name,
            f"  clock      {_steps(gpu.sm_clocks_mhz)}",
            f"  mem_clock  {_steps(gpu.mem_clocks_mhz)}",
            f"  power      {_power(gpu)}",
        )
        alike.setdefault(facts, []).append(str(gpu.nvml_index))
    lines = []
    for (name, *settings), indices in alike.items():
        lines += ["", f"GPU {', '.join(indices)}: {name}", *settings]
    return lines


def _steps(clocks: Sequence[int]) -> str:
    steps = {high - low for low, high in zip(clocks, clocks[1:])}
    if len(clocks) > 3 and len(steps) == 1:
        return f"{clocks[0]}-{clocks[-1]} MHz in steps of {steps.pop()}"
    return f"{', '.join(map(str, clocks))} MHz" if clocks else "unknown"


def _power(gpu: Gpu) -> str:
    if gpu.power_min_w is None or gpu.power_max_w is None:
        return "unknown"
    default = "" if gpu.power_default_w is None else f", default {gpu.power_default_w:g} W"
    return f"{gpu.power_min_w:g}-{gpu.power_max_w:g} W{default}"
