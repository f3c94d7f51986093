"""gpuhooks recover"""

from __future__ import annotations

import argparse
import os

from gpuhooks.cli import common
from gpuhooks.node.lifecycle import recover
from gpuhooks.system.text import printable

HELP = "drop dead claims, put GPUs back and restart the sampler; safe at any time"
EXAMPLE = """\
gpuhooks recover"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    layout = common.need_node_owner(args)
    os.umask(0o022)
    os.environ.setdefault("PATH", "/usr/local/bin:/usr/bin:/bin")  # a HealthCheckProgram has none
    config = common.named_config(args)
    result = recover.run(layout, common.slurm_conf(), config)
    repaired = result.done and not result.failed
    if args.json:
        common.print_json({"node": layout.node, "ok": repaired, "messages": result.said})
    else:
        common.print_lines(map(printable, result.said))
    return int(not repaired)
