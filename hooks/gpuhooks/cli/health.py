"""gpuhooks health"""

from __future__ import annotations

import argparse
import os
import time

from gpuhooks.admin import health
from gpuhooks.cli import common
from gpuhooks.node.health.register import HEALTHY
from gpuhooks.policy.health import DEGRADED, SICK
from gpuhooks.system.text import paint, printable

HELP = "whether this node's GPUs are healthy, degraded, sick or unknown; exits 1 if one is sick"
EXAMPLE = """\
gpuhooks health
gpuhooks health --json
gpuhooks health --clear 2"""
_COLOURS = {SICK: "red", DEGRADED: "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--clear",
        action="append",
        default=[],
        metavar="GPU",
        help="take this GPU to be well until something new happens: an index, a UUID or all",
    )


def run(args: argparse.Namespace) -> int:
    layout = common.need_node_owner(args)
    os.umask(0o022)
    names = [name.strip() for given in args.clear for name in given.split(",")]
    found = health.check(layout, common.slurm_conf(), common.named_config(args), names)
    for problem in found.problems:
        common.warn(printable(problem))
    if args.json:
        common.print_json(found)
    else:
        _print(found)
    return int(found.state == SICK)


def _print(node: health.NodeHealth) -> None:
    """NHC takes the first line for its reason."""
    worst = next((gpu for gpu in node.gpus if gpu.state == node.state and gpu.reasons), None)
    why = f" ({worst.name}: {worst.reasons[0].cause})" if worst else ""
    print(printable(f"Node {node.node}{' (simulated)' * node.simulated}: {node.state}{why}"))
    for gpu in node.gpus:
        state = paint(gpu.state, _COLOURS[gpu.state]) if gpu.state in _COLOURS else gpu.state
        about = ", ".join(filter(None, (gpu.uuid, gpu.pci)))
        print(f"{printable(gpu.name)}: {state}" + printable(f" ({about})" if about else ""))
        lines = [gpu.problem] if gpu.problem and gpu.state != HEALTHY else []
        for reason in gpu.reasons:
            since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(reason.since))
            job = f", in job {reason.job_id}" if reason.job_id else ""
            lines += [f"{reason.cause} (since {since}{job})", f"  cure: {reason.cure}"]
        lines += [f"cleared by an admin: {reason.cause}" for reason in gpu.cleared]
        common.print_lines(printable(f"  {line}") for line in lines)
