"""gpuhooks cap"""

from __future__ import annotations

import argparse
import os
import time

from gpuhooks.admin.ceilings import Ceilings, ceilings_of, describe
from gpuhooks.admin.withdraw import nodes_under
from gpuhooks.cli import common
from gpuhooks.node.control.claims import Claims
from gpuhooks.node.control.orders import Ceiling
from gpuhooks.node.lifecycle import capping, node_config
from gpuhooks.policy import values
from gpuhooks.system.errors import InputError
from gpuhooks.system.text import printable, table
from gpuhooks.system.watchdog import Result

HELP = "lower the power limit of this node's GPUs at once, running jobs included"
EXAMPLE = """\
gpuhooks cap 80% --for 2h
gpuhooks cap 560W --gpus 0,3
gpuhooks cap --lift"""

_LONGEST_S = 366 * 86400
_WHOSE = {"job": "its job", "hand": "hand", "baseline": "the baseline", "ceiling": "the ceiling"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "limit",
        nargs="?",
        metavar="LIMIT",
        help="watts, or a percentage of each GPU's default limit (default: show the ceiling)",
    )
    parser.add_argument(
        "--for",
        dest="lasts",
        metavar="TIME",
        help="such as 30m or 2h (default: until it is lifted)",
    )
    parser.add_argument("--gpus", metavar="LIST", help="indices or UUIDs (default: all)")
    parser.add_argument("--lift", action="store_true", help="end the cap now")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    cap, names = _cap(args), _names(args)
    layout, config_path = common.need_node_owner(args), common.named_config(args)
    claims, result = Claims(layout), Result(done=True)
    if cap or args.lift:
        os.umask(0o022)
        names_here = [each.node for each in nodes_under(layout.root)]
        if names_here and layout.node not in names_here:  # no Prolog would find the cap
            common.warn(f"the hooks have run here as {', '.join(names_here)}: see --node")
        result = capping.run(layout, common.slurm_conf(), config_path, cap, names)
        if result.status:
            raise InputError(result.said[-1])
    loaded = node_config.load(claims, common.slurm_conf(), config_path, keep=False)
    found = ceilings_of(claims, loaded.config)
    ok = result.done and not result.failed and found.is_well
    if args.json:
        common.print_json({"node": layout.node, "ok": ok, **vars(found), "messages": result.said})
    else:
        common.print_lines(_lines(found))
        for message in result.said:
            common.warn(printable(message))
    return int(not ok)


def _cap(args: argparse.Namespace) -> Ceiling | None:
    if args.limit is None:
        if args.lasts is not None:
            raise InputError("--for needs a limit, as in: gpuhooks cap 80% --for 2h")
        return None
    if args.lift:
        raise InputError("give a limit or --lift, not both")
    power, now = values.parse_ceiling(args.limit), round(time.time(), 3)
    until = None if args.lasts is None else now + _seconds(args.lasts)
    return Ceiling(power.amount, power.percent, now, until)


def _seconds(text: str) -> float:
    seconds = values.parse_duration(text)
    if text[-1].isdigit():  # hours or minutes read as seconds would end the cap at once
        raise InputError(f"--for {values.quoted(text)} needs a unit, as in 30m or 2h")
    if not 1 <= seconds <= _LONGEST_S:
        raise InputError(
            "--for must be from 1s to 366d; without it, a cap lasts until it is lifted"
        )
    return seconds


def _names(args: argparse.Namespace) -> list[str]:
    if args.gpus is None:
        return []
    if args.limit is None and not args.lift:
        raise InputError("--gpus needs a limit or --lift")
    names = [name.strip() for name in args.gpus.split(",")]
    if not all(names):
        raise InputError("--gpus takes indices or UUIDs between commas, such as 0,3")
    return names


def _lines(found: Ceilings) -> list[str]:
    """With no UUIDs, so that `clush -b` can fold the nodes that are alike."""
    alike: dict[tuple[str, str | None, str | None], list[str]] = {}
    for gpu in found.gpus:
        ceiling, limit = (watts and f"{watts:g} W" for watts in (gpu.ceiling_w, gpu.power_w))
        key = (ceiling or "none", limit or None, _WHOSE.get(gpu.source or ""))
        alike.setdefault(key, []).append(str(gpu.nvml_index))
    rows = [(",".join(indices), *key) for key, indices in alike.items()]
    lines = [*map(printable, describe(found))] or ["No ceiling"]
    return lines + (table([("GPU", "Ceiling", "Limit", "Set by"), *rows]) if rows else [])
