"""gpuhooks doctor"""

from __future__ import annotations

import argparse
import os

from gpuhooks.admin.doctor import node, setters
from gpuhooks.admin.doctor.result import FAIL, OK, WARN
from gpuhooks.cli import common
from gpuhooks.cli.confirm import ask
from gpuhooks.policy.purpose import Purpose
from gpuhooks.system.text import paint, printable

HELP = "check this node's set-up, and give the fix for each fault"
EXAMPLE = """\
gpuhooks doctor
gpuhooks doctor --test-settings 0"""

_COLOURS = {OK: "green", WARN: "yellow", FAIL: "red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--test-settings",
        metavar="GPU",
        help="change each setting of one idle GPU (index or UUID) and put it back; asks first",
    )
    parser.add_argument("--yes", action="store_true", help="don't ask")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    if args.test_settings is None:
        slurm_conf = common.slurm_conf()
        config = common.named_config(args)
        results = node.check_node(common.layout(args), slurm_conf, config)
    else:
        os.umask(0o022)  # this may make the node's state folders, which tasks must enter
        layout, config_in_use = common.need_node_owner(args), common.config(args, Purpose.DECIDING)
        results = setters.prove(layout, config_in_use, args.test_settings, lambda q: ask(args, q))
    if args.json:
        common.print_json(results)
    for result in [] if args.json else results:
        level = paint(f"{result.level.upper():5}", _COLOURS[result.level])
        print(level, printable(f"{result.check}: {result.message}"))
        if result.fix:
            print(printable(f"      fix: {result.fix}"))
    return int(any(result.level == FAIL for result in results))
